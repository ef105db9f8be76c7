"""Whether admission rejects a write that a deletion needs.

Only a dry run proves it. Where the user may make none, a webhook counts only if it fails closed and
has nobody to answer it, or if a controller has reported its refusal.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Literal

from finis import kinds, names
from finis._base.objects import Object, Ref
from finis._base.resource import Unseen
from finis._diagnosis.result import Blocker
from finis._diagnosis.rules import conversion, remedies
from finis._diagnosis.rules.admission_config import Gate, all_gates, matching, outage
from finis._diagnosis.rules.reports import said
from finis._diagnosis.rules.step import Refusal, Step
from finis._graph import protection
from finis._graph.fields import condition, dig, entries, is_a
from finis._graph.inquiry import DryRun, Get, Inquiry, Listing

_REFUSAL = re.compile(
    r'failed calling webhook "(?P<dead>[^"]+)"'
    r'|admission webhook "(?P<denier>[^"]+)" denied'
    r"|(?:ValidatingAdmissionPolicy|policy) '(?P<policy>[^']+)'(?: with binding '[^']+')? denied"
)


def refused_by(message: str) -> tuple[str, bool] | None:
    """The webhook or policy that an error names, and whether it could not even be called."""
    match = _REFUSAL.search(message)
    return match and (match["dead"] or match["denier"] or match["policy"], bool(match["dead"]))


def is_forbidden(message: str) -> bool:
    """Whether RBAC refused, so that admission was never asked."""
    return ' is forbidden: User "' in message and not _REFUSAL.search(message)


def is_invalid(message: str) -> bool:
    """Whether validation refused the object as admission left it."""
    return '" is invalid: ' in message and not _REFUSAL.search(message)


def refusals(
    inquiry: Inquiry,
    obj: Object,
    write: Literal["release", "disown", "delete", "finalize"],
    finalizer: str | None = None,
    *,
    insist: bool = False,
) -> Step:
    """`insist` makes the dry run even where no webhook or policy would see it."""
    operation = "DELETE" if write == "delete" else "UPDATE"
    gates = matching(inquiry, obj, operation, "finalize" if write == "finalize" else "")
    gates = [gate for gate in gates if _may_refuse(inquiry, gate, obj)]
    complete = inquiry.once(all_gates)[1]
    if complete and not (gates or insist):
        return Step()
    keys = tuple(gate.key for gate in gates)
    uniform = complete and all(gate.is_always_called for gate in gates)
    answer = inquiry.peek(DryRun(obj, obj.uid, write, finalizer, keys, uniform))
    failure = answer.failure
    if conversion.is_conversion_failure(failure):
        return conversion.blocked(inquiry, obj.kind, failure)
    mutating = [g for g in gates if g.config.kind.kind.startswith("Mutating")]
    if is_invalid(failure):
        return _invalid(obj, operation, finalizer, failure, mutating)
    if not failure:
        if write == "release" and answer.one and finalizer in answer.one.finalizers:
            # Its answer does not say which of several did it.
            detail = "a mutating webhook puts the finalizer back when it is removed"
            if len(mutating) != 1:
                return Step(notes=(f"On {obj}, {detail}.",))
            return Step(refusals=(_refusal(mutating[0], obj, operation, finalizer, detail, False),))
        # The dry run was made as the user, and a gate may refuse only the controller.
        if obj.deleting or write == "delete":
            failure = _reported(inquiry, obj, [g for g in gates if _may_deny(inquiry, g)])
        if (refused_by(failure) or ("", True))[1]:
            return Step()

    tested = refused_by(failure) is not None
    if not tested:
        name = inquiry.evidence.versions(obj.kind)[0].name
        why = "you may not make this write" if is_forbidden(failure) else failure
        inquiry.note_unseen([Unseen(name, f"no dry run of {operation} tested its webhooks: {why}")])
        failure = _reported(inquiry, obj, gates)
    found = {}
    if match := _REFUSAL.search(failure):
        detail = failure[match.start() :]
        hook, dead = match["dead"] or match["denier"] or "", bool(match["dead"])
        named = [g for g in gates if g.hook == hook and (hook or g.config.name == match["policy"])]
        if dead:
            named = [gate for gate in named if gate.fails_closed]
            named = [gate for gate in named if f"//{gate.server}" in detail] or named
        # The server reports one failure, but all webhooks at an address that is down share it.
        down = {gate.server for gate in named if dead and _is_outage(detail)}
        for gate in gates:
            if gate in named:
                found[gate.key] = _refusal(gate, obj, operation, finalizer, detail, dead)
            elif _is_certain(gate) and gate.server in down:
                text = f'webhook "{gate.hook}" is served by {gate.server}, which does not answer'
                found[gate.key] = _refusal(gate, obj, operation, finalizer, text, True)
        if tested and not named:
            found[""] = _unnamed(match["policy"], hook, obj, operation, finalizer, detail, dead)
    for gate in gates:
        service = dig(gate.spec, "clientConfig", "service")
        if gate.key in found or not (service and _is_certain(gate)):
            continue
        if why := inquiry.once(outage, service["namespace"], service["name"]):
            text = f'webhook "{gate.hook}" cannot be called: {why}'
            found[gate.key] = _refusal(gate, obj, operation, finalizer, text, True)
    return Step(refusals=tuple(_protected(inquiry, refusal) for refusal in found.values()))


def _may_refuse(inquiry: Inquiry, gate: Gate, obj: Object) -> bool:
    """The policy of `finis protect` matches every delete, and its bindings tell which it denies."""
    if gate.hook or gate.config.name != names.PROTECT_POLICY or is_a(obj, kinds.PersistentVolume):
        return True
    unread = inquiry.peek(Listing(protection.BINDING)).unseen
    return bool(unread or inquiry.once(protection.protections).against(obj))


def _protected(inquiry: Inquiry, refusal: Refusal) -> Refusal:
    obj = refusal.subject
    if not protection.is_refusal(refusal.blocker.detail):
        return refusal
    if is_a(obj, kinds.PersistentVolume):
        obj = inquiry.peek(Get(obj.kind, None, obj.name)).one or obj
    if not (found := inquiry.once(protection.protections).against(obj)):
        return refusal
    blocker = replace(
        refusal.blocker,
        detail=f"{obj} cannot be deleted, since {protection.refusal(obj.ref, found)}",
        advice="",
        remedies=tuple(remedies.unprotect(inquiry.evidence, one) for one in found),
    )
    return refusal._replace(blocker=blocker)


def _may_deny(inquiry: Inquiry, gate: Gate) -> bool:
    """A report outlasts its cause: not if the gate has been given an exemption, or unbound."""
    exemptions = entries(gate.spec if gate.hook else dig(gate.config, "spec"), "matchConditions")
    if any(entry["name"].startswith(remedies.EXEMPTION) for entry in exemptions):
        return False
    if gate.hook:
        return True
    bindings = inquiry.peek(Listing(protection.BINDING))
    return gate.config.name != names.PROTECT_POLICY and (
        bool(bindings.unseen)
        or any(
            dig(binding, "spec", "policyName") == gate.config.name
            and "Deny" in (dig(binding, "spec", "validationActions") or ())
            for binding in bindings.objects
        )
    )


def _invalid(
    obj: Object, operation: str, finalizer: str | None, failure: str, mutating: list[Gate]
) -> Step:
    """The server does not say who made the object invalid, so each that could have is named."""
    if not mutating:
        advice = "Correct the field in the same write, or relax the rule in the kind's schema."
        detail = f"no write to it is accepted: {failure}"
        return Step((Blocker(obj.ref, "invalid", finalizer, detail=detail, advice=advice),))
    found = []
    for gate in mutating:
        who = f'"{gate.hook or gate.config.name}"'
        who += " or another mutating webhook" * (len(mutating) > 1)
        detail = f"once {who} has changed the write, the server rejects it: {failure}"
        refusal = _refusal(gate, obj, operation, finalizer, detail, False)
        blocker = replace(refusal.blocker, advice="Have it leave terminating objects unchanged.")
        found.append(refusal._replace(blocker=blocker, binds_all=True))
    return Step(refusals=tuple(found))


def _is_certain(gate: Gate) -> bool:
    return gate.fails_closed and gate.is_always_called


def _is_outage(detail: str) -> bool:
    return any(sign in detail for sign in ("dial tcp", "no endpoints", "not found"))


def _reported(inquiry: Inquiry, obj: Object, gates: list[Gate]) -> str:
    """A refusal that a controller has told of, by a gate that is still in the way."""
    if not gates:
        return ""
    messages = [entry.message for entry in said(inquiry, obj)] if obj.deleting else []
    if obj.namespace and not obj.deleting:
        namespace = inquiry.peek(Get(kinds.Namespace, None, obj.namespace)).one
        failed = condition(namespace, "NamespaceDeletionContentFailure") if namespace else {}
        if namespace and namespace.deleting and failed.get("status") == "True":
            # It joins the errors of all kinds, and a policy's names the kind that it refused.
            errors = re.split(r', (?=[a-z0-9.]+ "|admission webhook )', failed.get("message", ""))
            ours = f'{inquiry.evidence.versions(obj.kind)[0].name} "'
            messages += [e for e in errors if ours in e or '" is forbidden' not in e]
    known = {gate.hook or gate.config.name for gate in gates}
    return next((m for m in messages if (by := refused_by(m)) and by[0] in known), "")


def _refusal(
    gate: Gate, obj: Object, operation: str, finalizer: str | None, detail: str, dead: bool
) -> Refusal:
    advice = "Meet what it asks for, or ask whoever runs it."
    if dead:
        advice = f"Bring back the webhook's server, {gate.server}."
    blocker = Blocker(gate.config.ref, "admission-webhook", finalizer, (), detail, advice=advice)
    return Refusal(blocker, obj, operation, gate.hook, dead, dead)


def _unnamed(
    policy: str | None,
    hook: str,
    obj: Object,
    operation: str,
    finalizer: str | None,
    detail: str,
    dead: bool,
) -> Refusal:
    """The error names the webhook, but not its configuration, which this user may not read."""
    kind = "ValidatingAdmissionPolicy" if policy else "ValidatingWebhookConfiguration"
    ref = Ref("admissionregistration.k8s.io/v1", kind, None, policy or hook)
    advice = f"Ask a cluster administrator to look at the {'policy' if policy else 'webhook'}"
    advice += f' "{ref.name}"; you may not read its configuration, which may have another name.'
    blocker = Blocker(ref, "admission-webhook", finalizer, (), detail, advice=advice)
    return Refusal(blocker, obj, operation, hook, dead, dead)

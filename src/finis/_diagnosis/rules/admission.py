"""Whether admission rejects a write that a deletion needs.

Only a dry run proves it. Where the user may make none, a webhook counts only if it fails closed and
has nobody to answer it, or if a controller has reported its refusal.
"""

from __future__ import annotations

import re
from typing import Literal

from finis import kinds
from finis._base.objects import Object, Ref
from finis._base.resource import Unseen
from finis._diagnosis.result import Blocker
from finis._diagnosis.rules import conversion
from finis._diagnosis.rules.admission_config import Gate, all_gates, matching, outage
from finis._diagnosis.rules.reports import said
from finis._diagnosis.rules.step import Refusal, Step
from finis._graph.fields import condition, dig
from finis._graph.inquiry import DryRun, Get, Inquiry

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


def refusals(
    inquiry: Inquiry,
    obj: Object,
    write: Literal["release", "disown", "delete", "finalize"],
    finalizer: str | None = None,
) -> Step:
    operation = "DELETE" if write == "delete" else "UPDATE"
    gates = matching(inquiry, obj, operation, "finalize" if write == "finalize" else "")
    complete = inquiry.once(all_gates)[1]
    if complete and not gates:
        return Step()
    keys = tuple(gate.key for gate in gates)
    uniform = complete and all(gate.is_always_called for gate in gates)
    answer = inquiry.peek(DryRun(obj, obj.uid, write, finalizer, keys, uniform))
    failure = answer.failure
    if conversion.is_conversion_failure(failure):
        return conversion.blocked(inquiry, obj.kind, failure)
    if not failure:
        mutating = [g for g in gates if g.config.kind.kind.startswith("Mutating")]
        if write == "release" and answer.one and finalizer in answer.one.finalizers:
            # Its answer does not say which of several did it.
            detail = "a mutating webhook puts the finalizer back when it is removed"
            if len(mutating) != 1:
                return Step(notes=(f"On {obj}, {detail}.",))
            return Step(refusals=(_refusal(mutating[0], obj, operation, finalizer, detail, False),))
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
    return Step(refusals=tuple(found.values()))


def _is_certain(gate: Gate) -> bool:
    return gate.fails_closed and gate.is_always_called


def _is_outage(detail: str) -> bool:
    return any(sign in detail for sign in ("dial tcp", "no endpoints", "not found"))


def _reported(inquiry: Inquiry, obj: Object, gates: list[Gate]) -> str:
    """A refusal that a controller has told of, by a gate that is still in the way."""
    if not gates:
        return ""
    messages = [entry.message for entry in said(inquiry, obj)]
    if obj.namespace and not obj.deleting:
        namespace = inquiry.peek(Get(kinds.Namespace, None, obj.namespace)).one
        failed = condition(namespace, "NamespaceDeletionContentFailure") if namespace else {}
        messages.append(failed.get("message", ""))
    names = {gate.hook or gate.config.name for gate in gates}
    return next((m for m in messages if (by := refused_by(m)) and by[0] in names), "")


def _refusal(
    gate: Gate, obj: Object, operation: str, finalizer: str | None, detail: str, dead: bool
) -> Refusal:
    advice = "Meet what it asks for, or ask whoever runs it."
    if dead:
        advice = f"Bring back the webhook's server, {gate.server}."
    blocker = Blocker(gate.config.ref, "admission-webhook", finalizer, (), detail, advice=advice)
    return Refusal(blocker, obj, operation, gate.hook, dead)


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
    return Refusal(blocker, obj, operation, hook, dead)

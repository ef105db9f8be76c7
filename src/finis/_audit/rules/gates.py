"""Webhooks and policies that would refuse a deletion now, because they cannot be evaluated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from finis import kinds, names
from finis._audit.result import Finding
from finis._audit.rules.scope import Scope, namespaces
from finis._base.objects import Object, Ref
from finis._base.text import some_of
from finis._diagnosis.result import Blocker
from finis._diagnosis.rules import admission, remedies
from finis._diagnosis.rules.admission_config import Gate, all_gates, matching, outage
from finis._diagnosis.rules.step import Refusal
from finis._graph import protection
from finis._graph.fields import dig, is_a
from finis._graph.inquiry import Inquiry, Listing, each
from finis._protect.rules.cover import beyond_policies

# One object shows whether a server answers. More are for gates that pick among objects by CEL.
_TRIES = 3
_WRITES = {"DELETE": "the delete of", "UPDATE": "the removal of a finalizer from"}


class _Write(NamedTuple):
    """One of the writes that deleting `obj` takes."""

    obj: Object
    write: Literal["delete", "release", "finalize"]
    finalizer: str | None = None


def breakable(inquiry: Inquiry) -> list[Gate]:
    """The gates that refuse whatever they match while their server or their parameter is away."""
    return [
        gate
        for gate in inquiry.once(all_gates)[0]
        if gate.fails_closed or (not gate.hook and _needs_parameter(gate.config))
    ]


def _needs_parameter(policy: Object) -> bool:
    spec = dig(policy, "spec")
    strict = spec.get("failurePolicy") != "Ignore"
    return strict and "paramKind" in spec and policy.name != names.PROTECT_POLICY


def check(inquiry: Inquiry, scope: Scope) -> list[Finding]:
    gates = inquiry.once(breakable)
    if not gates:
        return []
    writes = inquiry.once(_writes_by_gate, scope)
    refused: dict[Ref, list[Refusal]] = {}
    for refusals in each(lambda gate: _try(inquiry, gate, writes.get(gate.key, ())), gates):
        for refusal in refusals:
            refused.setdefault(refusal.blocker.object, []).append(refusal)
    findings = [_finding(inquiry, alike) for alike in refused.values()]
    idle = [gate for gate in gates if gate.config.ref not in refused and gate.key not in writes]
    waiting = each(lambda gate: _in_waiting(inquiry, gate), () if scope.namespace else idle)
    return findings + list({found.objects: found for found in waiting if found}.values())


def _writes_by_gate(inquiry: Inquiry, scope: Scope) -> dict[str, list[_Write]]:
    def passes(obj: Object) -> list[tuple[Gate, _Write]]:
        needed = [("UPDATE", "", _Write(obj, "release", f)) for f in obj.finalizers[:1]]
        # A protected object's delete is refused before any validating webhook is called.
        if not inquiry.once(protection.protections).against(obj):
            needed.append(("DELETE", "", _Write(obj, "delete")))
        if is_a(obj, kinds.Namespace):
            spec = dig(obj, "spec", "finalizers") or ()
            needed += [("UPDATE", "finalize", _Write(obj, "finalize", f)) for f in spec[:1]]
        found = [(g, write) for op, sub, write in needed for g in matching(inquiry, obj, op, sub)]
        # Nothing says that an extension API server honours a dry run.
        return found if found and not beyond_policies(inquiry, obj) else []

    # The server refuses to delete these before it asks any webhook.
    immortal = ("default", "kube-system", "kube-public")
    objects = [
        *(obj for obj in scope.census.subjects.values() if not is_a(obj, kinds.Namespace)),
        *(n for n in namespaces(inquiry, scope.namespace) if n.name not in immortal),
    ]
    writes: dict[str, list[_Write]] = {}
    for pairs in each(passes, (obj for obj in objects if not obj.deleting)):
        for gate, write in pairs:
            writes.setdefault(gate.key, []).append(write)
    return writes


def _try(inquiry: Inquiry, gate: Gate, writes: Sequence[_Write]) -> list[Refusal]:
    if writes and not gate.hook and (unserved := _unserved_parameter(inquiry, gate, writes[0])):
        return [unserved]
    # A Service's endpoints say enough where the user may make no dry run.
    trial = Inquiry(inquiry.evidence) if dig(gate.spec, "clientConfig", "service") else inquiry
    step = max(len(writes) // _TRIES, 1)
    tried = writes[:1] if gate.is_always_called else writes[::step][:_TRIES]
    return [
        refusal
        for answer in each(lambda write: admission.refusals(trial, *write), tried)
        for refusal in answer.refusals
        if refusal.dead or "failed to configure " in refusal.blocker.detail
    ]


def _unserved_parameter(inquiry: Inquiry, gate: Gate, write: _Write) -> Refusal | None:
    """A bound policy whose kind of parameter is not served refuses all that it matches."""
    wanted = dig(gate.config, "spec", "paramKind")
    versions = inquiry.evidence.served.get(
        (wanted["apiVersion"].rpartition("/")[0], wanted["kind"])
    )
    if any(resource.kind.api_version == wanted["apiVersion"] for resource in versions or ()):
        return None
    bindings = inquiry.ask(Listing(protection.BINDING)).objects
    if not any(dig(binding, "spec", "policyName") == gate.config.name for binding in bindings):
        return None
    detail = f"its parameters are of kind {wanted['kind']} ({wanted['apiVersion']}), not served now"
    operation = "DELETE" if write.write == "delete" else "UPDATE"
    blocker = Blocker(gate.config.ref, "admission-webhook", detail=detail)
    return Refusal(blocker, write.obj, operation, "", False)


def _finding(inquiry: Inquiry, refusals: Sequence[Refusal]) -> Finding:
    first = refusals[0]
    what = f"{_WRITES[first.operation]} {first.subject}"
    details = list(dict.fromkeys(refusal.blocker.detail for refusal in refusals))
    advice = first.blocker.advice
    if not first.dead:
        advice = "Bring back the policy's parameters, or delete its bindings."
    return Finding(
        "admission",
        "error",
        (first.blocker.object,),
        f"it refuses every write that it should check, such as {what}: {some_of(details, 1)}",
        # The first way past it exempts just the objects that were tried.
        remedies.get_past(inquiry.evidence, refusals)[1:],
        advice,
    )


def _in_waiting(inquiry: Inquiry, gate: Gate) -> Finding | None:
    """A webhook for deletes that is down, and that no object matches yet."""
    service = dig(gate.spec, "clientConfig", "service")
    operations = {name for rule in gate.spec.get("rules") or () for name in rule["operations"]}
    if not (service and operations & {"DELETE", "*"}):
        return None
    if not (why := inquiry.once(outage, service["namespace"], service["name"])):
        return None
    detail = f'webhook "{gate.hook}" would refuse the delete of any object that it matches: {why}'
    advice = f"Bring back the webhook's server, {gate.server}, or delete its configuration."
    return Finding("admission", "warning", (gate.config.ref,), detail, advice=advice)

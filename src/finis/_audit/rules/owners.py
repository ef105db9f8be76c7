"""Owner references that the garbage collector cannot follow, or follows to the wrong place."""

from __future__ import annotations

from typing import NamedTuple

from finis._audit.result import Finding
from finis._audit.rules.census import Census
from finis._audit.rules.scope import Scope
from finis._base.objects import OwnerReference, Ref
from finis._base.resource import Resource
from finis._diagnosis.rules import ownership
from finis._graph.inquiry import Get, Inquiry, each

_IGNORED = "the garbage collector will never delete these with their owner"
_MISREAD = (
    "the garbage collector takes the owner for gone, and deletes these once they have no other"
)


class _Fault(NamedTuple):
    effect: str
    why: str
    advice: str


def check(inquiry: Inquiry, scope: Scope) -> list[Finding]:
    census = scope.census
    faults = each(lambda pair: _fault(inquiry, census, *pair), census.dependents)
    groups: dict[_Fault, dict[Ref, None]] = {}
    examples: dict[_Fault, OwnerReference] = {}
    for ((_, owner), refs), fault in zip(census.dependents.items(), faults, strict=True):
        if fault:
            groups.setdefault(fault, {}).update(dict.fromkeys(refs))
            examples.setdefault(fault, owner)
    return [
        Finding(
            "owner-reference",
            "error",
            tuple(refs),
            f"{fault.effect}: {fault.why}",
            advice=fault.advice,
            evidence=(f"example: {next(iter(refs))} names {_named(examples[fault])}",),
        )
        for fault, refs in groups.items()
    ]


def _named(owner: OwnerReference) -> str:
    return f"{owner.kind} {owner.name} ({owner.api_version}), UID {owner.uid}"


def _fault(
    inquiry: Inquiry, census: Census, namespace: str | None, owner: OwnerReference
) -> _Fault | None:
    resource = ownership.resolve(inquiry, namespace, owner)
    if not isinstance(resource, Resource):
        return _Fault(_IGNORED, *resource) if resource else None
    kind = resource.kind.kind
    place = namespace if resource.namespaced else None
    actual = census.by_uid.get(owner.uid)
    if actual is None:
        # An owner that is simply gone is no fault: the collector is about to act on that.
        namesake = inquiry.ask(Get(resource.kind, place, owner.name)).one
        if namesake is None or namesake.uid == owner.uid:
            return None
        why = f"the {kind} of that name has another UID, as after a restore from a backup"
        return _Fault(_MISREAD, why, "Put the owner's present UID in the reference.")
    if (actual.kind, actual.name) != (kind, owner.name):
        # One object can be served as two kinds, as a Namespace is also OpenShift's Project.
        twin = inquiry.ask(Get(resource.kind, place, owner.name)).one
        if twin and twin.uid == owner.uid:
            return None
        why = f"the UID in the reference to a {kind} is that of another object"
        return _Fault(_MISREAD, why, "Make the reference's kind, name and UID those of one object.")
    if actual.namespace != place:
        return _Fault(_MISREAD, f"the {kind} is in another namespace", ownership.USE_A_FINALIZER)
    return None

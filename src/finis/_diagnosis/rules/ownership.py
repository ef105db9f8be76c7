"""Owner references that the garbage collector cannot follow.

One is enough: it then neither deletes the dependent nor releases it, whatever its other owners do.
"""

from __future__ import annotations

from typing import NamedTuple

from finis._base.objects import Object, OwnerReference
from finis._base.resource import Resource
from finis._graph.inquiry import Inquiry

USE_A_FINALIZER = "Remove the reference, and have a finalizer on the owner delete them instead."


class Unfollowed(NamedTuple):
    why: str
    advice: str


def resolve(
    inquiry: Inquiry, namespace: str | None, owner: OwnerReference
) -> Resource | Unfollowed | None:
    """Where the collector looks for the owner of an object here. None while that API is down."""
    group = owner.api_version.rpartition("/")[0]
    # The collector's mapper also knows each kind in lower case.
    kind = inquiry.once(_spellings).get((group, owner.kind), owner.kind)
    versions = inquiry.evidence.served.get((group, kind), ())
    resource = next((r for r in versions if r.kind.api_version == owner.api_version), None)
    if resource is None:
        if any(entry.resource.split("/")[0] == group for entry in inquiry.evidence.broken):
            return None
        advice = "Correct the reference, or delete the objects if their owner is gone for good."
        if versions:
            advice = f"Change the reference's apiVersion to {versions[0].kind.api_version}."
        return Unfollowed(f"{owner.kind} ({owner.api_version}) is not served", advice)
    if resource.namespaced and namespace is None:
        return Unfollowed(f"a {kind} can own nothing that is cluster-scoped", USE_A_FINALIZER)
    return resource


def unfollowed(inquiry: Inquiry, obj: Object) -> Unfollowed | None:
    """Why the collector will never touch this object, if that is so."""
    for owner in obj.owners:
        if isinstance(found := resolve(inquiry, obj.namespace, owner), Unfollowed):
            why = f"the garbage collector ignores it for its reference to {owner.name}: {found.why}"
            return found._replace(why=why)
    return None


def _spellings(inquiry: Inquiry) -> dict[tuple[str, str], str]:
    return {(group, kind.lower()): kind for group, kind in inquiry.evidence.served}

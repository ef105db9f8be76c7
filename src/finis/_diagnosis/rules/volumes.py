"""The volumes whose data is destroyed once a deletion goes on."""

from __future__ import annotations

from finis import kinds
from finis._base.builtin import ORPHAN
from finis._base.groups import is_custom
from finis._base.objects import Object
from finis._diagnosis.rules.step import Step
from finis._graph.fields import dig, entries, is_a
from finis._graph.inquiry import Get, Inquiry, Listing, each
from finis._graph.owners import get_owner

# A cluster owns a database, which owns a StatefulSet, which owns a claim.
_GENERATIONS = 4


def at_stake(inquiry: Inquiry, obj: Object) -> Step:
    """Of a volume that is still bound, itself; of anything else, those of the claims it holds."""
    names = [obj.name]
    if not is_a(obj, kinds.PersistentVolume):
        names = [dig(claim, "spec", "volumeName") for claim in _claims(inquiry, obj)]
    questions = [Get(kinds.PersistentVolume, None, name) for name in names if name]
    return Step(
        volumes=tuple(
            volume
            for answer in each(inquiry.peek, questions)
            for volume in answer.objects
            if dig(volume, "status", "phase") == "Bound"
            and dig(volume, "spec", "persistentVolumeReclaimPolicy") != "Retain"
        )
    )


def _claims(inquiry: Inquiry, obj: Object) -> list[Object]:
    """A claim itself; or those that go once it has gone, as its dependents or as a Pod's."""
    if is_a(obj, kinds.PersistentVolumeClaim):
        return list(inquiry.peek(Get(obj.kind, obj.namespace, obj.name)).objects)
    if not (obj.deleting and (obj.namespace or is_custom(obj.kind))):
        return []
    owned, deleted = inquiry.once(_index, obj.namespace)
    found = [] if ORPHAN in obj.finalizers else owned.get(obj.uid, [])
    if deleted and is_a(obj, kinds.Pod):
        pod = inquiry.peek(Get(obj.kind, obj.namespace, obj.name)).one
        mounts = (
            dig(v, "persistentVolumeClaim", "claimName") for v in entries(pod, "spec", "volumes")
        )
        return found + [deleted[name] for name in mounts if name in deleted]
    return found


def _index(
    inquiry: Inquiry, namespace: str | None
) -> tuple[dict[str, list[Object]], dict[str, Object]]:
    """The claims under each of their owners' UIDs at any depth, and the terminating ones by name.

    It walks up from the claims, since the way down takes a scan of every kind.
    """
    claims = inquiry.peek(Listing(kinds.PersistentVolumeClaim, namespace)).objects
    owned: dict[str, list[Object]] = {}
    for claim, uids in zip(claims, each(lambda c: _above(inquiry, c), claims), strict=True):
        for uid in uids:
            owned.setdefault(uid, []).append(claim)
    return owned, {claim.name: claim for claim in claims if claim.deleting}


def _above(inquiry: Inquiry, claim: Object) -> set[str]:
    found: set[str] = set()
    level = [claim]
    for _ in range(_GENERATIONS):
        found.update(owner.uid for obj in level for owner in obj.owners)
        places = (get_owner(inquiry.evidence, o, owner) for o in level for owner in o.owners)
        answers = each(inquiry.peek, filter(None, places))
        level = [o for a in answers for o in a.objects if o.uid in found]
    return found

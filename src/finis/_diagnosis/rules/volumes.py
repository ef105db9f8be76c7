"""The volumes whose data is destroyed once a deletion goes on."""

from __future__ import annotations

from collections.abc import Hashable

from finis import kinds
from finis._base.builtin import ORPHAN, foreign_finalizers
from finis._base.groups import is_custom
from finis._base.objects import Object
from finis._diagnosis.rules.cleanups import deploys_afar
from finis._diagnosis.rules.step import Step
from finis._graph.fields import dig, entries, is_a
from finis._graph.inquiry import Get, Inquiry, Listing, each
from finis._graph.inventory import inventory, spares, tags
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
    """A claim itself; or those that go once it has gone, as dependents, a Pod's or pruned."""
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
    return found + _pruned(inquiry, obj)


def _pruned(inquiry: Inquiry, obj: Object) -> list[Object]:
    """The claims that a deployer's cleanup deletes, or whose owner or namespace it deletes."""
    if not (is_custom(obj.kind) and foreign_finalizers(obj)):
        return []
    body = (inquiry.peek(Get(obj.kind, obj.namespace, obj.name)).one or obj).to_dict()
    # A suspended one prunes nothing, but one of the remedies is to resume it.
    if dig(body, "spec", "suspend"):
        del body["spec"]["suspend"]
    deployed = inventory(Object.from_dict(body, obj.kind))
    if not deployed or deployed.remote or not deployed.prunes:
        return []
    index = inquiry.once(_applied, None if deploys_afar(obj, deployed) else obj.namespace)
    keys = [*deployed.tags, *((i.group, i.kind, i.namespace, i.name) for i in deployed.items)]
    return [claim for key in keys for top, claim in index.get(key, ()) if not spares(obj, top)]


def _applied(
    inquiry: Inquiry, namespace: str | None
) -> dict[Hashable, list[tuple[Object, Object]]]:
    """Each claim with what takes it along, under all that an inventory may know that by."""

    def takers(claim: Object) -> tuple[Object, ...]:
        home = inquiry.peek(Get(kinds.Namespace, None, claim.namespace or "")).objects
        return claim, *home, *_above(inquiry, claim)[1]

    index: dict[Hashable, list[tuple[Object, Object]]] = {}
    for found in each(
        takers, inquiry.peek(Listing(kinds.PersistentVolumeClaim, namespace)).objects
    ):
        for top in found:
            for key in (*tags(top), (top.kind.group, top.kind.kind, top.namespace, top.name)):
                index.setdefault(key, []).append((top, found[0]))
    return index


def _index(
    inquiry: Inquiry, namespace: str | None
) -> tuple[dict[str, list[Object]], dict[str, Object]]:
    """The claims under each of their owners' UIDs at any depth, and the terminating ones by name.

    It walks up from the claims, since the way down takes a scan of every kind.
    """
    claims = inquiry.peek(Listing(kinds.PersistentVolumeClaim, namespace)).objects
    owned: dict[str, list[Object]] = {}
    for claim, (uids, _) in zip(claims, each(lambda c: _above(inquiry, c), claims), strict=True):
        for uid in uids:
            owned.setdefault(uid, []).append(claim)
    return owned, {claim.name: claim for claim in claims if claim.deleting}


def _above(inquiry: Inquiry, claim: Object) -> tuple[set[str], list[Object]]:
    """The UIDs of its owners at any depth, and those of them that can be read."""
    found: set[str] = set()
    read: list[Object] = []
    level = [claim]
    for _ in range(_GENERATIONS):
        found.update(owner.uid for obj in level for owner in obj.owners)
        places = (get_owner(inquiry.evidence, o, owner) for o in level for owner in o.owners)
        answers = each(inquiry.peek, filter(None, places))
        level = [o for a in answers for o in a.objects if o.uid in found]
        read += level
    return found, read

"""Who owns whom, and what the garbage collector takes when owners go."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from finis._base.builtin import ORPHAN
from finis._base.objects import Object, OwnerReference
from finis._graph.inquiry import Evidence, Get


def by_owner(objects: Iterable[Object]) -> dict[str, list[Object]]:
    """The direct dependents of each owner's UID."""
    index: dict[str, list[Object]] = {}
    for obj in objects:
        for uid in dict.fromkeys(owner.uid for owner in obj.owners):
            index.setdefault(uid, []).append(obj)
    return index


def dependents(uids: Iterable[str], index: Mapping[str, Sequence[Object]]) -> list[Object]:
    """What goes once these UIDs are gone, at any depth, owners first. `index` is from `by_owner`.

    The garbage collector spares an object while any of its owners remains, and nothing below an
    owner that is being deleted with `orphan` goes. An owner outside `uids` counts as remaining.
    """
    frontier = list(dict.fromkeys(uids))
    gone = set(frontier)
    found: list[Object] = []
    for uid in frontier:
        for obj in index.get(uid, ()):
            if obj.uid not in gone and all(owner.uid in gone for owner in obj.owners):
                found.append(obj)
                if ORPHAN not in obj.finalizers:
                    gone.add(obj.uid)
                    frontier.append(obj.uid)
    return list({obj.uid: obj for obj in found}.values())


def get_owner(evidence: Evidence, obj: Object, owner: OwnerReference) -> Get | None:
    """Where the owner would be. None if it is not served, or cannot be this object's owner."""
    versions = evidence.served.get((owner.api_version.rpartition("/")[0], owner.kind))
    if not versions or (versions[0].namespaced and not obj.namespace):
        return None
    return Get(versions[0].kind, obj.namespace if versions[0].namespaced else None, owner.name)

"""Finding what the garbage collector will take, with scans that concurrent deletes share."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from itertools import product

from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._base.resource import Unseen
from finis._deletion.tracking import MANY_NAMESPACES
from finis._graph.owners import by_owner, dependents
from finis._kube.api import Api
from finis._kube.concurrency import Batched, shared
from finis._kube.scan import scan, scannable


async def _owned(api: Api, namespace: str | None) -> tuple[dict[str, list[Object]], list[Unseen]]:
    """Everything in one namespace, or in the cluster, that has an owner, by that owner's UID."""
    resources, down = await scannable(api, namespaced_only=bool(namespace), insist=True)
    # The collector ignores Events, and kinds that it cannot watch.
    collected = [r for r in resources if "watch" in r.verbs and r.name != "events"]
    owned, unseen = await scan(
        api, collected, namespace, keep=lambda o: bool(o.owners), insist=True
    )
    return by_owner(owned), down + unseen


class Finder:
    """One call's share in the scans of its connection. Closing `stack` gives that share up."""

    def __init__(self, api: Api, stack: AsyncExitStack) -> None:
        self._api, self._stack = api, stack
        self.unseen: set[Unseen] = set()

    async def former_owners(self, absent: Sequence[Ref]) -> list[Object]:
        """Stand-ins for the objects that have gone and left dependents that are still going."""
        wanted = {
            _identity(ref.api_version, ref.kind, ref.namespace, ref.name): ref for ref in absent
        }
        found = {}
        for index in await self._scans({ref.namespace for ref in absent}):
            for obj in (obj for owned in index.values() for obj in owned):
                for owner, namespace in product(obj.owners, (obj.namespace, None)):
                    ref = wanted.get(
                        _identity(owner.api_version, owner.kind, namespace, owner.name)
                    )
                    # By name alone, the owner of a live object may be a namesake made just now.
                    if ref and (ref.uid == owner.uid or (not ref.uid and obj.deleting)):
                        metadata = {"name": ref.name, "namespace": namespace, "uid": owner.uid}
                        kind = Kind(ref.api_version, ref.kind)
                        found[owner.uid] = Object.from_dict({"metadata": metadata}, kind)
        return list(found.values())

    async def dependents(self, owners: Sequence[Object]) -> list[Object]:
        """What exists now and goes with these owners, some of which may have gone already."""
        found: list[Object] = []
        for index in await self._scans({owner.namespace for owner in owners}):
            found += dependents((owner.uid for owner in owners), index)
        # A cluster-scoped object that names a namespaced owner is never collected.
        namespaced = {obj.uid for obj in (*owners, *found) if obj.namespace}
        valid = (o for o in found if o.namespace or namespaced.isdisjoint(r.uid for r in o.owners))
        return dependents((owner.uid for owner in owners), by_owner(valid))

    async def _scans(self, namespaces: Collection[str | None]) -> list[dict[str, list[Object]]]:
        if None in namespaces or len(namespaces) > MANY_NAMESPACES:
            namespaces = [None]
        indexes = []
        for namespace in namespaces:
            make = partial(Batched, partial(_owned, self._api, namespace))
            scanner = self._stack.enter_context(shared(self._api, ("scan", namespace), make))
            index, unseen = await scanner()
            self.unseen.update(unseen)
            indexes.append(index)
        return indexes


def _identity(api_version: str, kind: str, namespace: str | None, name: str) -> Hashable:
    return api_version.rpartition("/")[0], kind, namespace, name

"""Finding what the garbage collector will take, with scans that concurrent deletes share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import AsyncExitStack
from functools import cache, partial
from itertools import product
from typing import NamedTuple

from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._base.resource import Unseen
from finis._deletion.tracking import MANY_NAMESPACES
from finis._graph.graph import slim
from finis._graph.inventory import INSTANCE, tags
from finis._graph.owners import by_owner, dependents
from finis._kube.api import Api
from finis._kube.concurrency import Batched, shared
from finis._kube.scan import scan, scannable

#: What a scan puts before the UID of an owner that the garbage collector cannot look up.
UNRESOLVED = "unresolved "


class Scope(NamedTuple):
    """What one scan reads. It keeps what has an owner, a finalizer or a deployer's tag.

    It also keeps all that is in the `emptied` namespaces, and all that `selector` matches.
    """

    namespace: str | None
    emptied: frozenset[str] = frozenset()
    selector: str = ""
    custom_only: bool = False


async def _scan(api: Api, scope: Scope) -> tuple[list[Object], list[Unseen]]:
    resources, down = await scannable(api, namespaced_only=bool(scope.namespace), insist=True)
    # Events cost nothing to lose, and the collector ignores them.
    resources = [
        resource
        for resource in resources
        if resource.name != "events" and (is_custom(resource.kind) or not scope.custom_only)
    ]
    found: dict[str, Object] = {}
    lacks = cache(api.discovery.lacks)

    def take(obj: Object) -> bool:
        linked = obj.owners or obj.finalizers or any(tag.tool != INSTANCE for tag in tags(obj))
        if linked or scope.selector or obj.namespace in scope.emptied:
            found[obj.uid] = slim(_as_collected(obj, lacks))
        return False

    place, selector = scope.namespace, scope.selector
    _, unseen = await scan(api, resources, place, selector=selector, keep=take, insist=True)
    # Kinds are read side by side, and a plan should not depend on which answered first.
    return sorted(found.values(), key=str), down + unseen


def _as_collected(obj: Object, lacks: Callable[[str, str], bool]) -> Object:
    """The collector never resolves an owner in a version that is not served, so that one stays."""
    if obj.deleting or not any(lacks(owner.api_version, owner.kind) for owner in obj.owners):
        return obj
    body = obj.to_dict()
    for owner in body["metadata"]["ownerReferences"]:
        owner["uid"] = UNRESOLVED * lacks(owner["apiVersion"], owner["kind"]) + owner["uid"]
    return Object.from_dict(body, obj.kind)


class Finder:
    """One call's share in the scans of its connection. Closing `stack` gives that share up."""

    def __init__(self, api: Api, stack: AsyncExitStack) -> None:
        self._api, self._stack = api, stack
        self.unseen: set[Unseen] = set()
        #: For each emptied namespace, the kinds that could not be listed in it.
        self.unlisted: dict[str, list[Unseen]] = {}

    async def scan(self, scope: Scope) -> tuple[list[Object], list[Unseen]]:
        make = partial(Batched, partial(_scan, self._api, scope))
        found: tuple[list[Object], list[Unseen]]
        found = await self._stack.enter_context(shared(self._api, scope, make))()
        return found

    async def around(
        self, namespaces: Collection[str | None], emptied: frozenset[str] = frozenset()
    ) -> list[Object]:
        """A scan of these namespaces. None among them stands for the whole cluster."""
        found: list[Object] = []
        places = {*filter(None, namespaces), *emptied}
        if is_wide(namespaces):
            found, unseen = await self.scan(Scope(None, emptied))
            self.unseen.update(unseen)
            self.unlisted |= dict.fromkeys(emptied, unseen)
            # What a user may not list everywhere, they may still list in their own namespaces.
            if not any("forbidden" in entry.reason for entry in unseen):
                return found
        for place in places:
            more, unseen = await self.scan(Scope(place, emptied & {place}))
            found = found + more
            self.unlisted |= dict.fromkeys(emptied & {place}, unseen)
            self.unseen.update(unseen)
        return found

    async def dependents(self, owners: Sequence[Object]) -> list[Object]:
        """What exists now and goes with these owners, some of which may have gone already."""
        index = by_owner(await self.around({owner.namespace for owner in owners}))
        found = dependents((owner.uid for owner in owners), index)
        # A cluster-scoped object that names a namespaced owner is never collected.
        namespaced = {obj.uid for obj in (*owners, *found) if obj.namespace}
        valid = (o for o in found if o.namespace or namespaced.isdisjoint(r.uid for r in o.owners))
        return dependents((owner.uid for owner in owners), by_owner(valid))


def is_wide(namespaces: Collection[str | None]) -> bool:
    return None in namespaces or len(namespaces) > MANY_NAMESPACES


def former_owners(absent: Sequence[Ref], objects: Iterable[Object]) -> list[Object]:
    """Stand-ins for the objects that have gone and left dependents that are still going."""
    wanted = {_identity(ref.api_version, ref.kind, ref.namespace, ref.name): ref for ref in absent}
    found = {}
    for obj in objects if wanted else ():
        for owner, namespace in product(obj.owners, (obj.namespace, None)):
            ref = wanted.get(_identity(owner.api_version, owner.kind, namespace, owner.name))
            # By name alone, the owner of a live object may be a namesake made just now.
            if ref and (ref.uid == owner.uid or (not ref.uid and obj.deleting)):
                metadata = {"name": ref.name, "namespace": namespace, "uid": owner.uid}
                kind = Kind(ref.api_version, ref.kind)
                found[owner.uid] = Object.from_dict({"metadata": metadata}, kind)
    return list(found.values())


def _identity(api_version: str, kind: str, namespace: str | None, name: str) -> Hashable:
    return api_version.rpartition("/")[0], kind, namespace, name

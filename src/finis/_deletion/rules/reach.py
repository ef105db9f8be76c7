"""Everything that goes when the named objects are deleted, and by way of what."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from finis import names
from finis._base.builtin import ORPHAN
from finis._base.objects import Object
from finis._deletion.rules.cascade import Cascade, cleanups, propagation
from finis._graph import storage
from finis._graph.graph import CRDS, NAMESPACES, Graph
from finis._graph.inventory import spares

#: "child" is one that a finis controller deletes in its cleanup, since it can have no owner.
How: TypeAlias = Literal["owner", "namespace", "crd", "volume", "child", "cleanup"]


class Link(NamedTuple):
    """Why an object goes. `outside` is set for all that lies beyond some deployer's cleanup."""

    by: str
    how: How
    outside: bool


class Reach:
    """`doomed` has each object after the one that takes it, and `links` all but the named.

    `gone` are owners that have gone already, and whose dependents are still going.
    """

    def __init__(
        self, graph: Graph, named: Sequence[Object], cascade: Cascade, gone: Sequence[Object] = ()
    ) -> None:
        self.graph, self.gone = graph, gone
        self.named = {obj.uid for obj in named}
        self.doomed = {obj.uid: obj for obj in named}
        self.links: dict[str, Link] = {}
        self._cascade = cascade
        self._cascading = {obj.uid for obj in gone}
        self._queue = deque(named)
        self._crds: deque[Object] = deque()
        self._deployers: deque[Object] = deque()
        for obj in gone:
            self._take_dependents(obj.uid)
        self._spread()
        # These two need consent, so they take only what does not go anyway.
        while self._crds or self._deployers:
            if self._crds:
                crd = self._crds.popleft()
                self._take_all(graph.instances.get(crd.name, ()), crd, "crd")
            else:
                self._prune(self._deployers.popleft())
            self._spread()

    def above(self, uid: str) -> Iterator[str]:
        """The object itself, the one that takes it, and so on up to a named one."""
        yield uid
        while link := self.links.get(uid):
            uid = link.by
            yield uid

    def is_under_way(self, uid: str) -> bool:
        """Whether it goes whatever finis does, since it or what takes it is being deleted."""
        return any(u not in self.doomed or self.doomed[u].deleting for u in self.above(uid))

    def reclaimed(self) -> list[Object]:
        """The volumes that a provisioner is to delete, though it has no finalizer on them."""
        volumes = (self.doomed[uid] for uid, link in self.links.items() if link.how == "volume")
        return [obj for obj in volumes if storage.has_provisioner(obj) and not cleanups(obj)]

    def _spread(self) -> None:
        namespaces: deque[Object] = deque()
        while self._queue or namespaces:
            if not self._queue:
                namespace = namespaces.popleft()
                contents = self.graph.in_namespace.get(namespace.name, ())
                self._take_all(contents, namespace, "namespace")
                continue
            obj = self._queue.popleft()
            self._visit(obj)
            if obj in NAMESPACES:
                namespaces.append(obj)

    def _visit(self, obj: Object) -> None:
        if propagation(obj, self._cascade if obj.uid in self.named else "auto") != "Orphan":
            self._cascading.add(obj.uid)
            self._take_dependents(obj.uid)
        volume = self.graph.volume(obj)
        if volume and storage.policy(self.graph.bodies[volume.uid]) == "Delete":
            self._take(volume, obj.uid, "volume")
        if obj in CRDS:
            self._crds.append(obj)
        if obj.uid in self.graph.inventories:
            self._deployers.append(obj)

    def _take_dependents(self, uid: str) -> None:
        for obj in self.graph.owned.get(uid, ()):
            if all(self._collects(owner.uid, obj) for owner in obj.owners):
                first = (obj.controller or obj.owners[0]).uid
                self._take(obj, first if first in self._cascading else uid, "owner")

    def _collects(self, uid: str, obj: Object) -> bool:
        owner = self.doomed.get(uid) or self.graph.objects.get(uid)
        # The collector never finds a namespaced owner for a cluster-scoped object.
        if owner and owner.namespace and not obj.namespace:
            return False
        if uid in self.doomed or uid in self._cascading:
            return uid in self._cascading
        # Someone else has deleted this one.
        return bool(owner and owner.deleting and ORPHAN not in owner.finalizers)

    def _take_all(self, objects: Iterable[Object], taker: Object, how: How) -> None:
        """Owners come first, so that their dependents are linked to them."""
        found = [obj for obj in objects if obj.uid not in self.doomed]
        uids = {obj.uid for obj in found}
        tops = [obj for obj in found if not any(owner.uid in uids for owner in obj.owners)]
        for group in (tops, found):
            pending, self._queue = self._queue, deque()
            for obj in group:
                self._take(obj, taker.uid, how)
            while self._queue:
                obj = self._queue.popleft()
                if obj in NAMESPACES:
                    pending.append(obj)
                else:
                    self._visit(obj)
            self._queue = pending

    def _prune(self, deployer: Object) -> None:
        if not self.graph.inventories[deployer.uid].prunes:
            return
        applied = [obj for obj in self.graph.applied(deployer) if not spares(deployer, obj)]
        own = [obj for obj in applied if obj.labels.get(names.OWNER_LABEL) == deployer.uid]
        self._take_all(own, deployer, "child")
        self._take_all(applied, deployer, "cleanup")

    def _take(self, obj: Object, by: str, how: How) -> None:
        if obj.uid not in self.doomed:
            link = self.links.get(by)
            self.doomed[obj.uid] = obj
            self.links[obj.uid] = Link(by, how, how == "cleanup" or bool(link and link.outside))
            self._queue.append(obj)

"""Which objects get a DELETE of their own: the named ones, and contents that must go ahead.

A namespace deletes all that is in it at once, the operator with its objects. So an object with a
cleanup is deleted first, by way of what manages it, and after the objects that use it.
"""

from __future__ import annotations

from collections.abc import Iterator

from finis._base.groups import is_custom
from finis._base.objects import Object
from finis._deletion.rules.cascade import cleanups
from finis._deletion.rules.controllers import Controllers
from finis._deletion.rules.reach import Reach
from finis._graph import storage
from finis._graph.graph import CONTAINERS, NAMESPACES, WORKLOADS


class Steps:
    """`objects` are the steps, by UID."""

    def __init__(self, reach: Reach, controllers: Controllers) -> None:
        self._reach, self._graph = reach, reach.graph
        self.objects = {uid: obj for uid, obj in reach.doomed.items() if uid in reach.named}
        self.held = [obj for obj in reach.doomed.values() if cleanups(obj)]
        self._namespaces = {o.name: o.uid for o in reach.doomed.values() if o in NAMESPACES}
        self._takers: dict[str, frozenset[str]] = {}
        ahead = [obj for obj in self.held if self._goes_ahead(obj, controllers)]
        ahead += reach.reclaimed() if controllers.provisioners else ()
        # A named claim waits for its Pods, and must not wait for all that their namespace does.
        stored = [o for o in self.objects.values() if storage.is_claim(o) or storage.is_volume(o)]
        if ahead or stored:
            self._pull_with_users(ahead + stored)
            self._pull_siblings(ahead)

    def trigger(self, uid: str) -> str | None:
        """The step whose DELETE removes this object. None if that has been sent by someone else."""
        return next((other for other in self._reach.above(uid) if other in self.objects), None)

    def takers(self, obj: Object) -> frozenset[str]:
        """Every step whose DELETE would remove it, and so has to wait for what needs it."""
        if obj.uid not in self._takers:
            self._takers[obj.uid] = self.takers_past(obj, None)
        return self._takers[obj.uid]

    def takers_past(self, obj: Object, holder: str | None) -> frozenset[str]:
        """Those that would remove it while `holder` is still there, and so not by way of that."""
        found, todo = set(), [obj.uid] * (obj.uid in self._reach.doomed)
        while todo:
            if (uid := todo.pop()) not in found and uid != holder:
                found.add(uid)
                todo += self._parents(self._reach.doomed[uid])
        return frozenset(self.objects.keys() & found)

    def _parents(self, obj: Object) -> Iterator[str]:
        link, doomed = self._reach.links.get(obj.uid), self._reach.doomed
        if link and link.by in doomed:
            yield link.by
        if all(owner.uid in doomed for owner in obj.owners):
            yield from (owner.uid for owner in obj.owners)
        if obj.namespace in self._namespaces:
            yield self._namespaces[obj.namespace]

    def _goes_ahead(self, obj: Object, controllers: Controllers) -> bool:
        link = self._reach.links.get(obj.uid)
        if not (link and link.how == "volume"):
            return True
        # It would take its claim and their Pods along, so only if its provisioner may be going.
        found = (controllers.releasers.get((obj.uid, name)) for name in cleanups(obj))
        return not all(r and r.workload and r.workload.uid not in self._reach.doomed for r in found)

    def _pull_with_users(self, ahead: list[Object]) -> None:
        users: dict[str, list[Object]] = {}
        for obj in self._reach.doomed.values():
            for used in (*self._graph.referred(obj), *filter(None, [self._graph.volume(obj)])):
                users.setdefault(used.uid, []).append(obj)
        todo, seen = list(ahead), {obj.uid for obj in ahead}
        for obj in todo:
            self._pull(obj)
            # A cleanup often waits until nothing uses its object, as a claim does for its Pods.
            if cleanups(obj) or storage.is_claim(obj) or storage.is_volume(obj):
                new = {o.uid: o for o in users.get(obj.uid, ()) if o.uid not in seen}
                seen.update(new)
                todo += new.values()

    def _pull_siblings(self, ahead: list[Object]) -> None:
        """A cleanup may wait for other objects of its product, which need not name it."""
        products = {(obj.namespace, obj.kind.group) for obj in ahead if is_custom(obj.kind)}
        for uid, link in self._reach.links.items():
            obj = self._reach.doomed[uid]
            alike = link.how == "namespace" and (obj.namespace, obj.kind.group) in products
            if alike and not obj.owners:
                self._pull(obj)

    def _pull(self, obj: Object) -> None:
        """Make a step of it, or of what would make it again, if a namespace or a CRD takes that."""
        links, doomed = self._reach.links, self._reach.doomed
        while (link := links.get(obj.uid)) and link.how in ("owner", "volume"):
            owner = doomed.get(link.by)
            if owner is None:
                return
            if owner in CONTAINERS or not (
                link.how == "volume" or obj.controller or owner in WORKLOADS or cleanups(owner)
            ):
                break
            obj = owner
        if not link or link.outside or link.how == "child":
            return
        above = [links[uid] for uid in self._reach.above(obj.uid) if uid in links]
        container = next((one.by for one in above if one.how in ("namespace", "crd")), None)
        # One that is terminating is being emptied already, in an order that is not ours.
        if container is None or self._reach.is_under_way(container):
            return
        self.objects[obj.uid] = obj

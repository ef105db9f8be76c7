"""The order of a teardown: an object is deleted once all that needs it has gone.

An edge runs from the object that needs something to each step whose DELETE would remove that
thing. So a namespace waits for the cleanup that needs a Secret in it, and for nothing else.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator

import msgspec

from finis._base.groups import is_custom
from finis._base.objects import Object
from finis._deletion.rules.cascade import cleanups
from finis._deletion.rules.controllers import Controllers
from finis._deletion.rules.options import Options
from finis._deletion.rules.precedence import Precedence, Strength
from finis._deletion.rules.reach import Reach
from finis._deletion.rules.steps import Steps
from finis._deletion.rules.suspects import Suspects
from finis._graph import storage
from finis._graph.graph import CONTAINERS, HOOKS, NAMESPACES, WORKLOADS


class Order(msgspec.Struct, frozen=True):
    """`steps` are the objects that get a DELETE, by UID, and `waves` the same by level.

    `cycles` are groups that needed each other, and `unreclaimed` the volumes that should go with
    their claims though nothing shows a provisioner.
    """

    steps: dict[str, Object]
    precedence: Precedence
    waves: list[list[Object]]
    cycles: list[list[Object]]
    unreclaimed: set[str]


def order(
    reach: Reach, controllers: Controllers, options: Options, own_rights: Collection[str] = ()
) -> Order:
    """`own_rights` are the UIDs of the RBAC that lets the user delete, which goes last."""
    return _Builder(reach, controllers, options).build(own_rights)


class _Builder:
    def __init__(self, reach: Reach, controllers: Controllers, options: Options) -> None:
        self._reach, self._graph, self._controllers = reach, reach.graph, controllers
        self._options = options
        self._steps = Steps(reach, controllers)
        self._edges = Precedence()
        self._junctions: dict[Hashable, list[str]] = {}
        self._uses: dict[str, list[Object]] = {}
        self._suspects = Suspects(reach, controllers.blind) if controllers.releasers else None
        self._hooks = [
            hook
            for uid, hook in self._graph.bodies.items()
            if hook in HOOKS and uid not in reach.doomed
        ]
        self._unreclaimed = {
            uid
            for uid, link in reach.links.items()
            if link.how == "volume" and not storage.has_provisioner(reach.doomed[uid])
        }

    def build(self, own_rights: Collection[str]) -> Order:
        steps, edges, doomed = self._steps.objects, self._edges, self._reach.doomed
        if len(steps) > 1 or self._steps.held:
            for uid, obj in doomed.items():
                if uid not in self._unreclaimed:
                    self._order_after(obj)
        provisioners = self._once("provisioners", lambda: self._controllers.provisioners)
        for volume in self._reach.reclaimed():
            edges.add(volume.uid, provisioners, Strength.GUESS)
        self._give_head_starts()
        last = edges.junction(steps.keys() & own_rights)
        for uid in (steps.keys() - own_rights) if last else ():
            edges.add(uid, last, Strength.GUESS)
        for uid in (edges.after.keys() & doomed.keys()) - steps.keys():
            if trigger := self._steps.trigger(uid):
                edges.add(trigger, [uid], Strength.FIXED)
        cycles = [
            [doomed[uid] for uid in sorted(members, key=lambda uid: str(doomed[uid]))]
            for strength, members in edges.break_cycles()
            if strength == Strength.CONTROLLER
            or (strength > Strength.GUESS and len(steps.keys() & members) > 1)
        ]
        if not self._options.wait:
            edges.drop(Strength.HEAD_START, Strength.REFERENCE, Strength.STORAGE)
        edges.trim(steps)
        waves: dict[int, list[Object]] = {}
        for uid, level in edges.levels(steps).items():
            waves.setdefault(level, []).append(steps[uid])
        return Order(steps, edges, [waves[n] for n in sorted(waves)], cycles, self._unreclaimed)

    def _order_after(self, obj: Object) -> None:
        """Add the edges to all that has to outlive this object."""
        uid, edges, steps = obj.uid, self._edges, self._steps
        held, is_step = bool(cleanups(obj)), uid in steps.objects
        trigger, doomed = steps.trigger(uid), self._reach.doomed
        for used in self._used_by(obj):
            takers = steps.takers(used)
            if storage.is_volume(used) or (storage.is_claim(used) and obj in WORKLOADS):
                # The Pod that replaces this one would mount the claim, unless that is terminating.
                if used.uid in doomed and not (obj in WORKLOADS and self._is_replaced(obj)):
                    edges.add(uid, (used.uid, *(takers - steps.takers(obj))), Strength.STORAGE)
            elif held or obj in HOOKS:
                edges.add(uid, self._guard(used), Strength.CLEANUP)
            elif is_step or (trigger not in takers and self._options.cascade == "auto"):
                if trigger and not is_step and steps.objects[trigger] in CONTAINERS:
                    # Its namespace may wait for something stuck, which has no need of this.
                    edges.add(uid, self._briefly(takers), Strength.HEAD_START)
                else:
                    edges.add(uid, takers, Strength.REFERENCE)
        if held:
            self._order_after_cleanup(obj)
        if not is_step and self._options.cascade == "auto":
            # The collector cannot see that an owner has gone once its kind is no longer served.
            owners = (doomed[owner.uid] for owner in obj.owners if owner.uid in doomed)
            for crd in filter(None, map(self._graph.crd_of, owners)):
                edges.add(uid, self._briefly(steps.takers(crd) - {trigger}), Strength.HEAD_START)
        if is_step:
            edges.add(uid, self._gates(obj, "DELETE"), Strength.CLEANUP)
            # Deleted before its controller, it would be made again.
            if obj.controller and (owner := self._reach.doomed.get(obj.controller.uid)):
                edges.add(owner.uid, [uid] * (owner not in NAMESPACES), Strength.REFERENCE)

    def _order_after_cleanup(self, obj: Object) -> None:
        uid, edges = obj.uid, self._edges
        if obj not in NAMESPACES:
            trigger = self._steps.trigger(uid)
            for child in (*self._descendants(obj), *self._graph.applied(obj)):
                edges.add(uid, self._steps.takers_past(child, uid) - {trigger}, Strength.CLEANUP)
        edges.add(uid, self._gates(obj, "UPDATE"), Strength.CLEANUP)
        for finalizer in cleanups(obj):
            found = self._controllers.releasers.get((uid, finalizer))
            if not (found and self._suspects):
                continue
            if found.workload:
                edges.add(uid, self._guard(found.workload), Strength.CONTROLLER)
                continue
            for workload in found.candidates:
                edges.add(uid, self._guard(workload), Strength.GUESS)
            product = obj.kind.group if is_custom(obj.kind) else None
            for key in self._suspects.groups(obj, finalizer, found.manager):
                edges.add(uid, self._guess(self._suspects, key, product), Strength.GUESS)

    def _give_head_starts(self) -> None:
        """A cleanup may use its namespace in ways that nothing shows: it may start a Job there."""
        steps, reach = self._steps.objects, self._reach
        later = {obj.name: [uid] for uid, obj in steps.items() if obj in NAMESPACES}
        for uid, obj in steps.items():
            if obj.namespace in later and uid not in reach.named and not cleanups(obj):
                later[obj.namespace].append(uid)
        junctions = {name: self._edges.junction(uids, timed=True) for name, uids in later.items()}
        first = [obj for obj in steps.values() if obj.uid in reach.named] + self._steps.held
        for obj in first:
            if obj.namespace in junctions:
                self._edges.add(obj.uid, junctions[obj.namespace], Strength.HEAD_START)

    def _is_replaced(self, obj: Object) -> bool:
        """Whether a controller above it stays."""
        doomed, seen = self._reach.doomed, set()
        while (owner := obj.controller) and owner.uid in doomed and owner.uid not in seen:
            seen.add(owner.uid)
            obj = doomed[owner.uid]
        return owner is not None and owner.uid not in doomed

    def _used_by(self, obj: Object) -> list[Object]:
        if obj.uid not in self._uses:
            self._uses[obj.uid] = self._graph.uses(obj)
        return self._uses[obj.uid]

    def _descendants(self, obj: Object) -> Iterator[Object]:
        todo, seen = [obj], {obj.uid}
        for parent in todo:
            for child in self._graph.owned.get(parent.uid, ()):
                if child.uid not in seen:
                    seen.add(child.uid)
                    todo.append(child)
                    yield child

    def _gates(self, obj: Object, operation: str) -> list[str]:
        """The webhooks that stay while their server goes would refuse what comes after."""
        kind = obj.kind
        return self._once(
            (kind, operation), lambda: self._graph.gates(self._hooks, kind, operation)
        )

    def _guard(self, obj: Object) -> list[str]:
        """A junction before every step that would remove this object, or something it needs."""
        return self._once(obj.uid, lambda: [obj])

    def _briefly(self, takers: frozenset[str]) -> list[str]:
        if takers not in self._junctions:
            self._junctions[takers] = self._edges.junction(takers, timed=True)
        return self._junctions[takers]

    def _guess(self, suspects: Suspects, key: Hashable, product: str | None) -> list[str]:
        return self._once((key, product), lambda: suspects.members(key, product))

    def _once(self, key: Hashable, objects: Callable[[], Iterable[Object]]) -> list[str]:
        if key not in self._junctions:
            self._junctions[key] = self._edges.junction(self._closure(objects()))
        return self._junctions[key]

    def _closure(self, objects: Iterable[Object]) -> set[str]:
        todo = list(objects)
        seen, found = {obj.uid for obj in todo}, set[str]()
        for obj in todo:
            found |= self._steps.takers(obj)
            more = [*self._used_by(obj)]
            if obj in WORKLOADS:
                more += self._graph.owned.get(obj.uid, ())
                more += filter(None, map(self._graph.at, self._controllers.needs.get(obj.uid, ())))
            for other in more:
                if other.uid not in seen:
                    seen.add(other.uid)
                    todo.append(other)
        return found

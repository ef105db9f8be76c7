"""Following what goes by way of a deleted object, without a DELETE of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from finis._base.builtin import ORPHAN
from finis._base.objects import Object
from finis._deletion.plan import Plan
from finis._deletion.rules.cascade import propagation
from finis._deletion.rules.reach import How
from finis._deletion.rules.turns import Turns
from finis._deletion.tracking import Tracked
from finis._graph import storage
from finis._graph.graph import CONTAINERS


class Fallout:
    """`awaited` has the objects that are on their way out and that anything waits for.

    The delete is not over until those in `owed` have gone; the others only hold back a step.
    `unwatched` collects the entries that still need a watch.
    """

    def __init__(
        self, plan: Plan, turns: Turns, changed: Callable[[Tracked, Object], None]
    ) -> None:
        self._plan, self._turns, self._changed = plan, turns, changed
        self._objects = dict(plan.doomed)
        self.entries = {uid: Tracked(obj, changed) for uid, obj in plan.order.steps.items()}
        self.awaited: dict[str, Tracked] = {}
        self.owed: set[str] = set()
        self.unwatched: list[Tracked] = []
        # Each object on its way out, and whether its dependents are owed.
        self._going: dict[str, bool] = {}
        self._roots: dict[str, bool] = {}
        self._below: dict[str, list[tuple[str, How]]] = {}
        for uid, link in plan.reach.links.items():
            self._link(uid, link.by, link.how)
            # Only once a deployer has gone does it show what its cleanup has deleted.
            if link.how in ("cleanup", "child"):
                self.entries.setdefault(link.by, Tracked(plan.doomed[link.by], changed))

    def begin(self, uid: str, *, owes: bool) -> None:
        """This object has been deleted. `owes` is whether to wait for its dependents."""
        self._roots[uid] = self._going[uid] = owes
        self._spread(uid)

    def wait_for(self, entry: Tracked, *, owed: bool) -> None:
        if not entry.gone:
            self.awaited[entry.last.uid] = entry
            if owed:
                self.owed.add(entry.last.uid)

    def forget(self, uid: str) -> None:
        self.awaited.pop(uid, None)
        self.owed.discard(uid)
        self._turns.finish(uid)

    def below(self, uid: str) -> Iterator[str]:
        """All that would go by way of this object."""
        todo, seen = [uid], {uid}
        for parent in todo:
            for child, _ in self._below.get(parent, ()):
                if child not in seen:
                    seen.add(child)
                    todo.append(child)
                    yield child

    def pruned_by(self, uid: str) -> list[Object]:
        """What the cleanup of this object was expected to delete."""
        below = self._below.get(uid, ())
        return [self._objects[child] for child, how in below if how in ("cleanup", "child")]

    def owners_to_search(self) -> list[Object]:
        """The deleted objects that may have got dependents since the plan was made."""
        entries = (self.entries.get(uid) for uid, owes in self._going.items() if owes)
        found = [e.last for e in entries if e and e.gone and ORPHAN not in e.last.finalizers]
        # From these it would be a search of the whole cluster, and they run no controller.
        found = [obj for obj in found if obj not in CONTAINERS and not storage.is_volume(obj)]
        return [*self._plan.reach.gone, *found]

    def adopt(self, found: Sequence[Object]) -> list[Object]:
        """Take in dependents that a later search has found. Returns those that are new."""
        new = [obj for obj in found if obj.uid not in self._objects]
        for obj in new:
            self._objects[obj.uid] = obj
            self._link(obj.uid, obj.owners[0].uid, "owner")
        for uid in {owner.uid for obj in new for owner in obj.owners} & self._going.keys():
            self._spread(uid)
        return new

    def review(self) -> None:
        """Wait for just those that will go: one can be orphaned, or gain an owner that stays."""
        before, self._going = self._going, dict(self._roots)
        for uid in self._roots:
            self._spread(uid)
        for uid in before.keys() - self._going.keys():
            self.forget(uid)

    def _link(self, uid: str, by: str, how: How) -> None:
        for parent in {by, *(o.uid for o in self._objects[uid].owners if how == "owner")}:
            self._below.setdefault(parent, []).append((uid, how))

    def _spread(self, uid: str) -> None:
        todo, steps = [uid], self._plan.order.steps
        for parent in todo:
            for child, how in self._below.get(parent, ()):
                if child in self._going or child in steps or not self._goes(child, how):
                    continue
                # A namespace or a CRD is there until its contents have gone.
                inherited = self._going[parent] and how == "owner"
                owed = inherited or (how == "volume" and self._owes_volumes)
                self._going[child] = owed
                todo.append(child)
                if owed or self._turns.is_waited_for(child) or child in self.entries:
                    self._follow(child, owed)

    def _follow(self, uid: str, owed: bool) -> None:
        if uid not in self.awaited:
            entry = self.entries.setdefault(uid, Tracked(self._objects[uid], self._changed))
            self.unwatched.append(entry)
            self.wait_for(entry, owed=owed)

    @property
    def _owes_volumes(self) -> bool:
        return self._plan.options.wait and self._plan.options.cascade == "auto"

    def _goes(self, uid: str, how: How) -> bool:
        if how != "owner":
            return how not in ("cleanup", "child")
        owners = self._state(uid).owners
        return bool(owners) and all(
            owner.uid in self._going and not self._orphans(owner.uid) for owner in owners
        )

    def _orphans(self, uid: str) -> bool:
        return uid in self._objects and propagation(self._state(uid), "auto") == "Orphan"

    def _state(self, uid: str) -> Object:
        return self.entries[uid].last if uid in self.entries else self._objects[uid]

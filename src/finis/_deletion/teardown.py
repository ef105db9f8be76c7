"""Carrying out a plan: delete a wave, wait until it is gone, go on."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress

from finis._base.builtin import ORPHAN
from finis._base.errors import Error, Forbidden, NotServed, Unauthorized
from finis._base.objects import Object, Ref
from finis._base.resource import Unseen
from finis._deletion.dependents import Finder
from finis._deletion.plan import Plan
from finis._deletion.rules.cascade import Cascade, propagation
from finis._deletion.rules.order import CONTAINERS, may_wait_for_later
from finis._deletion.tracking import Tracked, Tracker, reread
from finis._graph.owners import by_owner, dependents
from finis._kube.api import Api
from finis._kube.concurrency import each
from finis._kube.finalizers import until_settled
from finis._kube.lookup import look_up

LAST_LOOK_SECONDS = 5


class Teardown:
    """One teardown. Its state can be read at any time, also after `run` was cancelled.

    `on_change` hears each new state of a named object, whole. `failed` holds the objects whose
    delete was refused, and `skipped` unnamed ones that the user has no right to delete.
    """

    def __init__(
        self,
        api: Api,
        plan: Plan,
        *,
        cascade: Cascade = "auto",
        on_change: Callable[[Object], object] | None = None,
    ) -> None:
        self.plan = plan
        self.wave = 0
        self.timed_out = False
        self.failed: list[tuple[Object, Error]] = []
        self.skipped: list[Object] = []
        self._api, self._cascade, self._on_change = api, cascade, on_change
        self._named = {obj.uid for obj in plan.named}
        self._planned = {o.uid: Tracked(o, self._changed) for wave in plan.waves for o in wave}
        self._dependents: dict[str, Tracked] = {}
        # What has been deleted, or will be by the garbage collector, and is still there.
        self._awaited: dict[str, Tracked] = {}
        # Deleted objects whose dependents go too, and are ours to wait for.
        self._owners: dict[str, Tracked] = {}
        self._rescan = self._reowned = self._is_last = False
        self._wake = asyncio.Event()
        self._fault: Exception | None = None
        self._stack = AsyncExitStack()
        self._finder = Finder(api, self._stack)
        self._tracker = Tracker(api, self._stack, whole=on_change is not None)
        self._child_tracker = Tracker(api, self._stack, whole=False)

    @property
    def deleted(self) -> list[Object]:
        """The objects of the plan that are gone."""
        return [entry.last for entry in self._planned.values() if entry.gone]

    @property
    def awaited(self) -> list[Object]:
        """What is being waited for: objects of the plan, and dependents whose turn has come."""
        return [
            entry.last
            for uid, entry in self._awaited.items()
            if uid in self._owners
            or entry.last.deleting
            or not any(owner.uid in self._awaited for owner in entry.last.owners)
        ]

    @property
    def untouched(self) -> list[Object]:
        """The objects of the plan that no delete has reached."""
        other = {obj.uid for obj in self.skipped} | {obj.uid for obj, _ in self.failed}
        return [
            entry.last
            for uid, entry in self._planned.items()
            if not (entry.gone or uid in self._awaited or uid in other)
        ]

    @property
    def unseen(self) -> list[Unseen]:
        by_resource = {entry.resource: entry for entry in (*self.plan.unseen, *self._finder.unseen)}
        return sorted(by_resource.values())

    async def run(self, timeout: float | None, *, after: Sequence[Ref] = ()) -> bool:
        """Whether it all went. `timeout` counts from when the first wave's deletes are sent.

        `after` names objects that have gone already. What they have left is waited for first.
        """
        deadline = None
        async with self._stack:
            for obj in await self._finder.former_owners(after):
                self._owners[obj.uid], self._rescan = Tracked(obj, self._changed), True
            waves = list(enumerate(self.plan.waves))
            if self._owners:
                waves.insert(0, (0, []))
            for number, objects in waves:
                self.wave, self._is_last = number, objects is waves[-1][1]
                await self._delete_wave([self._planned[obj.uid] for obj in objects])
                if timeout is not None and deadline is None:
                    deadline = asyncio.get_running_loop().time() + timeout
                self.timed_out = not await self._settle(deadline)
                # What could not be deleted may still need all that the later waves hold.
                if self.timed_out or self.failed:
                    return False
        return True

    async def _delete_wave(self, entries: Sequence[Tracked]) -> None:
        entries = [entry for entry in entries if not entry.gone]
        owners = [entry for entry in entries if self._awaits_dependents(entry.last)]
        # Before the delete: once a child has gone, nothing links its own children to the parent.
        found = await self._finder.dependents([entry.last for entry in owners]) if owners else []
        # What goes at once needs no watch.
        lingering = {entry.last.uid: entry for entry in entries if self._will_linger(entry.last)}
        await self._tracker.track(lingering.values())
        await self._adopt(found)
        # Namespaces first: the right to delete one may come from a binding in the same wave.
        await each((entry for entry in entries if entry.last in CONTAINERS), self._delete)
        await each((entry for entry in entries if entry.last not in CONTAINERS), self._delete)
        late = (e for e in entries if e.last.uid in self._awaited and e.last.uid not in lingering)
        await self._tracker.track(late)
        self._reowned = True

    async def _delete(self, entry: Tracked) -> None:
        api, uid = self._api, entry.last.uid

        async def attempt(current: Object) -> Object | None:
            # Decided on each attempt: what a conflict reveals may be a new finalizer.
            if self._awaits_dependents(current):
                self._owners[uid] = entry
            else:
                self._owners.pop(uid, None)
            # A second DELETE would override the propagation policy that the first one chose.
            if current.deleting:
                return current
            resource = await api.resource(current.kind)
            return await api.delete(resource, current, propagation=self._propagation(current))

        try:
            try:
                state = await until_settled(api, entry.last, attempt)
            except NotServed:
                state = (await look_up(api, [entry.last.ref])).get(entry.last.ref)
                state = state and await until_settled(api, state, attempt)
        except Unauthorized:
            raise
        except Error as error:
            self._owners.pop(uid, None)
            # Its namespace or CRD will take it, as it would have without us.
            if uid not in self._named and _lacks_the_right(error):
                self.skipped.append(entry.last)
            else:
                self.failed.append((entry.last, error))
            return
        if state is not None:
            # A cleanup may create children of its own.
            self._rescan |= uid in self._owners
            if not entry.gone:
                self._awaited[uid] = entry
        entry.saw(state)

    async def _settle(self, deadline: float | None) -> bool:
        while await self._wait(deadline):
            if not (self._rescan and self._owners):
                return True
            self._rescan = False
            gone = (entry for entry in self._dependents.values() if _cascades(entry))
            owners = [entry.last for entry in (*self._owners.values(), *gone)]
            await self._adopt(await self._finder.dependents(owners))
        return False

    async def _wait(self, deadline: float | None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while self._is_blocked():
                    self._wake.clear()
                    await self._wake.wait()
        if self._is_blocked():
            # A watch that has died in silence must not turn success into a time-out.
            with suppress(TimeoutError, Error):
                async with asyncio.timeout(LAST_LOOK_SECONDS):
                    whole = self._on_change is not None
                    await reread(self._api, list(self._awaited.values()), whole=whole)
        return not self._is_blocked()

    def _is_blocked(self) -> bool:
        if self._fault:
            raise self._fault
        if self._reowned:
            self._reowned = False
            self._review_dependents()
        if self._is_last:
            return bool(self._awaited)
        return not all(may_wait_for_later(entry.last) for entry in self._awaited.values())

    async def _adopt(self, found: Sequence[Object]) -> None:
        new = [
            self._planned.get(obj.uid) or Tracked(obj, self._changed)
            for obj in found
            if obj.uid not in self._dependents
        ]
        self._dependents.update((entry.last.uid, entry) for entry in new)
        self._rescan |= bool(new)
        self._reowned = True
        await self._child_tracker.track(new)

    def _review_dependents(self) -> None:
        """Wait for just those that will go: one can be orphaned, or gain an owner that stays."""
        owners = [uid for uid, entry in self._owners.items() if ORPHAN not in entry.last.finalizers]
        index = by_owner(entry.last for entry in self._dependents.values())
        doomed = {obj.uid for obj in dependents(owners, index)}
        for uid, entry in self._dependents.items():
            if not entry.gone and uid in doomed:
                self._awaited[uid] = entry
            elif not (uid in self._planned and entry.last.deleting):
                self._awaited.pop(uid, None)

    def _changed(self, entry: Tracked, before: Object) -> None:
        """Runs in the task of a watch that others share, so it must not raise."""
        obj = entry.last
        if entry.gone:
            self._awaited.pop(obj.uid, None)
        if obj.owners != before.owners or ORPHAN in obj.finalizers:
            self._reowned = True
        self._fault = self._fault or entry.error
        if self._on_change and obj is not before and obj.uid in self._named and not self._fault:
            try:
                self._on_change(obj)
            except Exception as error:
                self._fault = error
        self._wake.set()

    def _propagation(self, obj: Object) -> str:
        if obj.uid in self._named:
            return propagation(obj, self._cascade)
        # As the namespace controller, or the CRD's, would delete it.
        return "Orphan" if ORPHAN in obj.finalizers else "Background"

    def _awaits_dependents(self, obj: Object) -> bool:
        chosen = obj.uid in self._named and self._cascade != "auto"
        return not chosen and self._propagation(obj) == "Background"

    def _will_linger(self, obj: Object) -> bool:
        lingers = obj.finalizers or obj.deleting or self._propagation(obj) != "Background"
        return bool(lingers or self._on_change)


def _cascades(entry: Tracked) -> bool:
    return entry.gone and ORPHAN not in entry.last.finalizers


def _lacks_the_right(error: Error) -> bool:
    """Whether RBAC refused. A refusal from admission is about the object, and is not passed by."""
    return isinstance(error, Forbidden) and " cannot delete resource " in error.message

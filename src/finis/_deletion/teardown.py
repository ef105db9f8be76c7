"""Carrying out a plan: delete each object when its turn comes, and wait until all has gone."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress

from finis._base.builtin import ORPHAN
from finis._base.errors import Error, Forbidden, NotServed, Unauthorized
from finis._base.objects import Object
from finis._base.resource import Unseen
from finis._deletion.dependents import Finder
from finis._deletion.fallout import Fallout
from finis._deletion.newcomers import require_no_newcomers
from finis._deletion.outage import Pulse
from finis._deletion.plan import Plan
from finis._deletion.rules.cascade import cleanups, is_due, propagation
from finis._deletion.rules.turns import Turns
from finis._deletion.tracking import Tracked, Tracker, reread
from finis._deletion.webhooks import configurations_of, hasten_the_dead
from finis._graph import storage
from finis._graph.graph import CONTAINERS, CRDS
from finis._kube.api import Api
from finis._kube.concurrency import each
from finis._kube.finalizers import until_settled
from finis._kube.lookup import look_up

LAST_LOOK_SECONDS = 5
# For what nothing proves to be worth waiting for; never more than a quarter of the time-out.
_HEAD_START_SECONDS = 30
_RECLAIM_SECONDS = 10
# The server goes on calling a webhook for a moment after its configuration has gone.
_WEBHOOK_PAUSES = (0.1, 0.4, 1.5)

#: Says why a named object that has changed is now to stay, or None.
Recheck = Callable[[Object], Awaitable[str | None]]


class Teardown:
    """One teardown. Its state can be read at any time, also after `run` was cancelled.

    `on_change` hears each new state of a named object, whole. Without `send`, someone else deletes
    and this only waits. Without `consent`, a CRD is left if it has gained objects since the plan.

    `failed` holds the objects whose delete was refused, `spared` those that `recheck` has saved,
    and `skipped` unnamed ones that the user has no right to delete.
    """

    def __init__(
        self,
        api: Api,
        plan: Plan,
        *,
        on_change: Callable[[Object], object] | None = None,
        recheck: Recheck | None = None,
        send: bool = True,
        consent: bool = False,
    ) -> None:
        self.plan, self.consent = plan, consent
        self.pulse = Pulse(api)
        self.timed_out = False
        self.failed: list[tuple[Object, Error]] = []
        self.spared: list[tuple[Object, str]] = []
        self.skipped: list[Object] = []
        #: Volumes that outlived their claims, and that nothing has undertaken to delete.
        self.unreclaimed: list[Object] = []
        self._api, self._on_change, self._recheck, self._send = api, on_change, recheck, send
        self._named, self._steps = plan.reach.named, plan.order.steps
        self._turns = Turns(plan.order)
        self._fallout = Fallout(plan, self._turns, self._changed)
        self._entries = self._fallout.entries
        # Steps for which a DELETE was accepted or not needed, and those that are not to get one.
        self._sent: set[str] = set()
        self._left: set[str] = set()
        self._pruned: list[Object] = []
        self._search = self._reowned = False
        self._wake = asyncio.Event()
        self._fault: Exception | None = None
        self._stack = AsyncExitStack()
        self._finder = Finder(api, self._stack)
        self._tracker = Tracker(api, self._stack, whole=on_change is not None)
        self._child_tracker = Tracker(api, self._stack, whole=False)

    @property
    def deleted(self) -> list[Object]:
        """The objects of the waves that are gone."""
        return [self._entries[uid].last for uid in self._steps if self._entries[uid].gone]

    @property
    def awaited(self) -> list[Object]:
        """What is being waited for: objects of the waves, and dependents whose turn has come."""
        awaited, links = self._fallout.awaited, self.plan.reach.links
        return [
            obj
            for uid, entry in awaited.items()
            if (obj := entry.last).deleting
            or uid in self._steps
            or awaited.keys().isdisjoint(
                [links[uid].by] if uid in links else (owner.uid for owner in obj.owners)
            )
        ]

    @property
    def unawaited(self) -> list[Object]:
        """The objects of the waves that were still there after a DELETE that is not waited for."""
        entries = (self._entries[uid] for uid in self._sent - self._fallout.awaited.keys())
        return sorted((entry.last for entry in entries if not entry.gone), key=str)

    @property
    def untouched(self) -> list[Object]:
        """The objects of the waves that are still waiting for their turn."""
        entries = (self._entries[uid] for uid in self._steps if uid not in self._sent)
        return [e.last for e in entries if not e.gone and e.last.uid not in self._left]

    @property
    def unseen(self) -> list[Unseen]:
        by_resource = {entry.resource: entry for entry in (*self._finder.unseen, *self.plan.unseen)}
        return sorted(by_resource.values())

    async def run(self, timeout: float | None) -> bool:
        """Whether it all went. `timeout` counts from when the first deletes have been sent.

        Raises `Unreachable` if the API server goes away for as long as one request may take.
        """
        async with self._stack:
            work = asyncio.create_task(self._run(timeout))
            lost = asyncio.create_task(self.pulse.until_lost())
            hooks = asyncio.create_task(self._hasten_dead_webhooks())
            try:
                await asyncio.wait([work, lost], return_when=asyncio.FIRST_COMPLETED)
                if not work.done():
                    lost.result()
                    raise self.pulse.error()
                work.result()
                self.pulse.lost = None
            finally:
                for task in (work, lost, hooks):
                    task.cancel()
                await asyncio.wait([work, lost, hooks])
        return not (self.timed_out or self.failed)

    async def _hasten_dead_webhooks(self) -> None:
        graph, awaited = self.plan.reach.graph, self._fallout.awaited
        if self._send:
            await hasten_the_dead(self._api, graph, self._turns, awaited, self._wake.set)

    async def _run(self, timeout: float | None) -> None:
        clock = asyncio.get_running_loop().time
        for owner in self.plan.reach.gone:
            self._fallout.begin(owner.uid, owes=True)
            self._search = True
        await self._advance()
        limit = math.inf if timeout is None else timeout
        deadline, head_start = clock() + limit, clock() + min(_HEAD_START_SECONDS, limit / 4)
        reclaim, looked = math.inf, False
        while not self._is_over():
            if reclaim == math.inf and self._only_volumes_remain():
                reclaim = min(deadline, clock() + min(_RECLAIM_SECONDS, limit / 4))
            if clock() >= head_start:
                head_start = math.inf
                self._turns.end_head_starts()
            elif clock() >= reclaim:
                reclaim = math.inf
                self._give_up_on_volumes()
            elif clock() < deadline:
                until = min(deadline, head_start, reclaim)
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(None if until == math.inf else until):
                        await self._wake.wait()
            elif looked:
                self.timed_out = True
                return
            else:
                await self._last_look()
                looked = True
            await self._advance()

    def _is_over(self) -> bool:
        if self._turns.pending:
            # What is left then waits for an object whose delete was refused.
            return not self._fallout.awaited and not self._turns.any_timed
        return not self._fallout.owed

    def _only_volumes_remain(self) -> bool:
        owed, volumes = self._fallout.owed, self.plan.order.unreclaimed
        return bool(owed) and owed <= volumes

    def _give_up_on_volumes(self) -> None:
        for uid in self._fallout.owed & self.plan.order.unreclaimed:
            self.unreclaimed.append(self._entries[uid].last)
            self._fallout.forget(uid)

    async def _last_look(self) -> None:
        """A watch that has died in silence must not turn success into a time-out."""
        try:
            async with asyncio.timeout(LAST_LOOK_SECONDS):
                entries = list(self._fallout.awaited.values())
                await reread(self._api, entries, whole=self._on_change is not None)
        except (TimeoutError, Error):
            await self.pulse.check(LAST_LOOK_SECONDS)
            if self.pulse.lost:
                raise self.pulse.error() from None

    async def _advance(self) -> None:
        """Do all that can be done without waiting."""
        fallout, turns = self._fallout, self._turns
        while True:
            self._wake.clear()
            if self._fault:
                raise self._fault
            if self._reowned:
                self._reowned = False
                fallout.review()
            elif fallout.unwatched:
                entries, fallout.unwatched = fallout.unwatched, []
                await self._child_tracker.track(entries)
            elif self._pruned:
                await self._follow_pruned()
            elif self._search and (turns.any_ready or self._is_over()):
                await self._find_late_dependents()
            elif turns.any_ready:
                await self._start([self._entries[uid] for uid in turns.take()])
            elif turns.pending and self._is_over() and not self.failed:
                # They wait for a dependent that is not going after all: it was orphaned in time.
                turns.finish_all_but_steps()
            else:
                return

    async def _find_late_dependents(self) -> None:
        """A cleanup may create children of its own, and their cleanups need the same controller."""
        self._search = False
        owners = self._fallout.owners_to_search()
        for obj in self._fallout.adopt(await self._finder.dependents(owners)) if owners else ():
            if cleanups(obj):
                self._turns.inherit(obj.uid, obj.owners[0].uid)

    async def _follow_pruned(self) -> None:
        """What a cleanup was expected to delete is waited for only if it is being deleted."""
        expected, self._pruned = self._pruned, []
        expected = [obj for obj in expected if self._turns.pending and obj.uid not in self._steps]
        found = {}
        with suppress(Forbidden):
            found = await look_up(self._api, [obj.ref for obj in expected])
        for obj in expected:
            state = found.get(obj.ref)
            if state and not state.deleting:
                self._release(obj.uid)
                continue
            entry = self._entries.setdefault(obj.uid, Tracked(obj, self._changed))
            entry.saw(state)
            self._fallout.wait_for(entry, owed=False)
            self._fallout.unwatched += [entry] * (not entry.gone)
            self._fallout.begin(obj.uid, owes=False)

    async def _start(self, entries: Sequence[Tracked]) -> None:
        await self._recheck_containers(entries)
        entries = [entry for entry in entries if entry.last.uid not in self._left]
        # What goes at once needs no watch.
        watched = {e.last.uid: e for e in entries if not e.gone and self._will_linger(e.last)}
        await self._tracker.track(watched.values())
        # Namespaces first: the right to delete one may come from a binding that goes with them.
        # And claims before their Pods, whose replacements would mount them again.
        first = {e.last.uid for e in entries if e.last in CONTAINERS or storage.is_claim(e.last)}
        await each((entry for entry in entries if entry.last.uid in first), self._delete)
        await each((entry for entry in entries if entry.last.uid not in first), self._delete)
        awaited = self._fallout.awaited
        late = (e for e in entries if e.last.uid in awaited and e.last.uid not in watched)
        await self._tracker.track(late)

    async def _recheck_containers(self, entries: Sequence[Tracked]) -> None:
        """Contents go ahead only of a namespace that is still to be deleted."""
        reach = self.plan.reach
        ahead = (entry.last.uid for entry in entries if entry.last.uid not in self._named)
        tops = {list(reach.above(uid))[-1] for uid in ahead if self._recheck} & self._turns.pending
        await reread(self._api, [self._entries[uid] for uid in tops], whole=False)
        for uid in tops:
            await self._is_spared(self._entries[uid].last)

    async def _is_spared(self, obj: Object) -> bool:
        planned = self._steps[obj.uid]
        # The DELETE is conditional on the resourceVersion, so no change can slip in after this.
        changed = obj.resource_version != planned.resource_version and not obj.deleting
        check = changed and obj.uid in self._named and self._recheck
        if reason := check and await check(obj):
            self.spared.append((obj, reason))
            self._release(obj.uid)
        return obj.uid in self._left

    def _release(self, uid: str) -> None:
        """It stays, and so does what would have gone by way of it. Nothing waits for those."""
        for other in (uid, *self._fallout.below(uid)):
            if other not in self._sent:
                self._left.add(other)
                self._turns.pending.discard(other)
                self._fallout.forget(other)

    async def _delete(self, entry: Tracked) -> None:
        uid, options = entry.last.uid, self.plan.options
        try:
            state = None if entry.gone else await self._past_dead_webhooks(entry.last)
        except Unauthorized:
            raise
        except Error as error:
            self._left.add(uid)
            if uid in self._named or not _lacks_the_right(error):
                self.failed.append((entry.last, error))
                return
            # Its namespace or CRD will take it, as it would have without us.
            self.skipped.append(entry.last)
            for other in (uid, *self._fallout.below(uid)):
                self._turns.finish(other)
            return
        if uid in self._left:
            return
        self._sent.add(uid)
        if options.wait or self._turns.is_waited_for(uid):
            self._fallout.wait_for(entry, owed=options.wait)
        chosen = uid in self._named and options.cascade != "auto"
        self._fallout.begin(uid, owes=options.wait and not chosen)
        entry.saw(state)

    async def _past_dead_webhooks(self, obj: Object) -> Object | None:
        for pause in _WEBHOOK_PAUSES:
            try:
                return await self._send_delete(obj)
            except Error as error:
                named = (self._steps[uid] for uid in self._named if uid not in self._left)
                if not (hooks := await configurations_of(self._api, error, named)):
                    raise
            for hook in hooks:
                if hook.uid not in self._sent:
                    self._turns.pending.discard(hook.uid)
                    await self._delete(self._entries[hook.uid])
            await asyncio.sleep(pause)
        return await self._send_delete(obj)

    async def _send_delete(self, obj: Object) -> Object | None:
        api, options = self._api, self.plan.options
        named = obj.uid in self._named
        grace_period = options.grace_period if named else None
        cascade = options.cascade if named else "auto"

        async def attempt(current: Object) -> Object | None:
            due = is_due(current, cascade) or grace_period is not None
            if not due or await self._is_spared(current):
                return current
            if current in CRDS and not self.consent:
                await require_no_newcomers(api, current, self.plan.doomed, self._left)
            # Decided on each attempt: what a conflict reveals may be a new finalizer.
            policy = propagation(current, cascade)
            resource = await api.resource(current.kind)
            return await api.delete(
                resource, current, propagation=policy, grace_period=grace_period
            )

        if not self._send:
            return obj
        try:
            return await until_settled(api, obj, attempt)
        except NotServed:
            entry = self._entries[obj.uid]
            await reread(api, [entry], whole=False)
            state = None if entry.gone else (await look_up(api, [obj.ref])).get(obj.ref)
            return state and await until_settled(api, state, attempt)

    def _changed(self, entry: Tracked, before: Object) -> None:
        """Runs in the task of a watch that others share, so it must not raise."""
        obj = entry.last
        if entry.gone:
            self._fallout.forget(obj.uid)
            self._pruned += self._fallout.pruned_by(obj.uid)
            # A controller may have made a child between the plan and the end of its parent.
            held = cleanups(before) or cleanups(self.plan.doomed.get(obj.uid, obj))
            self._search |= bool(held or obj.uid in self.plan.reach.graph.owned)
        if obj.owners != before.owners or ORPHAN in obj.finalizers:
            self._reowned = True
        self._fault = self._fault or entry.error
        if self._on_change and obj is not before and obj.uid in self._named and not self._fault:
            try:
                self._on_change(obj)
            except Exception as error:
                self._fault = error
        self._wake.set()

    def _will_linger(self, obj: Object) -> bool:
        options = self.plan.options
        if not (options.wait or self._turns.is_waited_for(obj.uid)):
            return False
        marked = options.cascade in ("foreground", "orphan")
        return bool(obj.finalizers or obj.deleting or marked or self._on_change)


def _lacks_the_right(error: Error) -> bool:
    """Whether RBAC refused. A refusal from admission is about the object, and is not passed by."""
    return isinstance(error, Forbidden) and " cannot delete resource " in error.message

"""One running Loop: its caches, its queue and the workers that call `handle`."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import math
import time
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING

from finis._base import metrics
from finis._base.backoff import backoff
from finis._base.errors import Conflict, Error, InputError, NotServed, Wait
from finis._base.objects import Change
from finis._loop.context import LoopContext
from finis._loop.key import Key
from finis._loop.loop import Loop, Watch
from finis._loop.queue import Queue
from finis._loop.record.ledger import Ledger
from finis._loop.slots import Slots
from finis._loop.sources import listen
from finis._loop.storms import Wrote
from finis._loop.subscriptions import Subscriptions
from finis._loop.writes import RunningPass, State, Unconfirmed, current_pass

if TYPE_CHECKING:
    from finis._loop.runtime import Runtime

_log = logging.getLogger("finis")
# Forgetting an echo that is still to come costs one idle pass, no more.
_ECHOES_REMEMBERED = 1024
_LAST_PASS_SECONDS = 3
_QUIET_SECONDS = 300


class Runner:
    def __init__(self, runtime: Runtime, loop: Loop, root: str) -> None:
        self.runtime = runtime
        self.loop = loop
        # The Loop that the program declared: this one, or the one that started it.
        self.root = root
        self.queue = Queue(loop.name)
        self.passes: dict[Key, RunningPass] = {}
        # Keys with work that no other process knows of. They get last passes on the way out.
        self.owed: set[Key] = set()
        self.subscriptions = Subscriptions(self)
        self.context = LoopContext(self, runtime.client_for(loop.field_manager or loop.name))
        # True once the caches are current and their changes wake keys.
        self.synced = False
        self.stopped = asyncio.Event()
        self._stopping = asyncio.Event()
        self._grace = 0.0
        self._sources: list[asyncio.Task[None]] = []
        self._starting: asyncio.Timeout | None = None
        self._watches = [*self._own_watches(), *loop.watches]
        self._shard = None if loop.sharding == "none" else runtime.settings.shard
        self._failures: dict[Key, int] = {}
        self._unconfirmed: dict[Key, Unconfirmed] = {}
        self._echoes: OrderedDict[State, tuple[Key, bool]] = OrderedDict()
        # When each key's storm, or failure in a storm, was last logged.
        self._told: OrderedDict[tuple[Key, str], float] = OrderedDict()
        self.ledger = loop.cleanup and Ledger(self, loop.cleanup, runtime.records.of(root))
        self.context._recorder = self.ledger.record if self.ledger else None
        self.slots = Slots(runtime.settings.workers, self._add_worker)
        self._workers = asyncio.TaskGroup()
        metrics.declare(loop.name)

    async def run(self) -> None:
        """Work until `stop`, then give running passes a moment to end."""
        if self._stopping.is_set():
            return
        async with AsyncExitStack() as stack:
            stack.callback(self.subscriptions.close)
            stack.callback(self.queue.close)
            try:
                # `stop` makes this expire, since a lifespan may hang on its way in.
                async with asyncio.timeout(None) as self._starting:
                    await self.runtime.learn_scopes(self.loop.kinds)
                    for watch in self._watches:
                        self.subscriptions.add(watch)
                    await self.runtime.active.wait()
                    if self.loop.lifespan:
                        await stack.enter_async_context(self.loop.lifespan(self.context))
            except TimeoutError:
                if self._stopping.is_set():
                    return
                raise
            finally:
                self._starting = None
            async with asyncio.TaskGroup() as tasks:
                work = tasks.create_task(self._work())
                await self._stopping.wait()
                if self.passes:
                    await asyncio.wait([work], timeout=self._grace)
                work.cancel()
            await self._last_passes()
            if self.ledger:
                await self.ledger.close()

    def stop(self, grace: float) -> None:
        if not self._stopping.is_set():
            self._grace = grace
            self._stopping.set()
            self.queue.close()
            for source in self._sources:
                source.cancel()
            if self._starting:
                self._starting.reschedule(0)

    @property
    def stopping(self) -> bool:
        return self._stopping.is_set()

    def unready(self) -> list[str]:
        reasons = []
        for watch in () if self.synced else self._watches:
            cache = self.subscriptions.find(watch)
            if not (cache and cache.ready):
                why = (cache and cache.trouble) or "no answer yet"
                reasons.append(f"{self.loop.name}: {watch.kind} has not been listed: {why}")
        return reasons

    def enqueue(self, key: Key, after: float = 0) -> None:
        running = self.passes.get(key)
        if after <= 0 and running and running is current_pass.get():
            # It may be a storm, which shows only once the pass has ended.
            running.again = True
        elif self.in_shard(key):
            self.queue.add(key, after)

    def is_idle(self, key: Key) -> bool:
        """Whether no pass runs for it, and none has anything to make up for."""
        return not (key in self.passes or key in self.owed or key in self._unconfirmed)

    def in_shard(self, key: Key) -> bool:
        return self._shard is None or self._shard.has(key.namespace, key.name)

    def wake(self, key: Key, change: Change, *, even_own: bool = False) -> None:
        """Ask for a pass because of a change, unless that key's own pass made it."""
        running = self.passes.get(key)
        if running is None:
            self._judge(key, change, even_own)
        elif len(running.woken_by) < _ECHOES_REMEMBERED:
            running.woken_by.append((change, even_own))
        else:
            self.enqueue(key)

    def _judge(self, key: Key, change: Change, even_own: bool) -> None:
        storms, writer, obj = self.runtime.storms, (self.loop.name, key), change.object
        by, alone = self._echoes.get((obj.uid, obj.resource_version), (None, False))
        # A list can fold someone else's change into the state that we wrote.
        own = by == key and not change.listed and change.type != "DELETED"
        if own and alone and not even_own:
            storms.echoed(writer, change)
        else:
            self.enqueue(key, storms.delay(writer, change, time.monotonic(), own_write=own))

    def _own_watches(self) -> list[Watch]:
        loop = self.loop

        def own_key(change: Change, ctx: LoopContext) -> Iterable[Key]:
            if self.ledger:
                self.ledger.saw(change)
            return (Key.of(change.object),) if loop.wakes is None or loop.wakes(change) else ()

        return [
            Watch(
                kind,
                own_key,
                selector=loop.selector,
                metadata_only=loop.metadata_only,
                belongs_to=Key.of if loop.sharding == "cache" else None,
            )
            for kind in loop.kinds
        ]

    async def _work(self) -> None:
        for watch in self._watches:
            if cache := self.subscriptions.find(watch):
                await cache.wait()
        # Not before: on a standby, the keys of objects long gone would pile up.
        self.subscriptions.open()
        self.synced = True
        _log.info("%s: started", self.loop.name)
        async with self._workers as workers:
            for _ in range(self.runtime.settings.workers):
                self._add_worker()
            if self.ledger and not self.stopping:
                self._sources.append(workers.create_task(self.ledger.tend()))
            for source in self.loop.sources:
                self._sources.append(workers.create_task(listen(self, source)))

    def _add_worker(self) -> None:
        if not self.stopping:
            self._workers.create_task(self._worker(), context=contextvars.Context())

    async def _worker(self) -> None:
        election = self.runtime.election
        while key := await self.queue.take():
            await self.slots.take()
            try:
                if (election and not await election.may_act()) or self.stopping:
                    return
                await self._pass(key)
            finally:
                spare = self.slots.give_back()
                self.queue.done(key)
            if spare:
                return
            # A pass that never waits would otherwise keep the watches from being read.
            await asyncio.sleep(0)

    async def _last_passes(self) -> None:
        workers = asyncio.Semaphore(self.runtime.settings.workers)

        async def pay(key: Key) -> None:
            tries = 0
            while key in self.owed:
                # The pass that was cancelled a moment ago may have left a thread at work.
                while self._has_thread(key):
                    await asyncio.sleep(0.02)
                async with workers:
                    await self._pass(key)
                if key in self.owed:
                    tries += 1
                    await asyncio.sleep(backoff(tries, first=0.1, most=1))

        if self._grace:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_PASS_SECONDS), asyncio.TaskGroup() as passes:
                    for key in self.owed:
                        passes.create_task(pay(key))

    async def _pass(self, key: Key) -> None:
        name = self.loop.name
        running = self.passes[key] = RunningPass(name, key, self.runtime, asyncio.current_task())
        token = current_pass.set(running)
        try:
            result, after = await self._attempt(key)
        finally:
            current_pass.reset(token)
            self.runtime.acted(running)
            del self.passes[key]
        metrics.passed(name, result, time.monotonic() - running.began)
        storm = self._settle(running)
        if after is not None:
            metrics.RETRIES.add(name, name)
        if running.again or (after is not None and after <= 0):
            storms, now = self.runtime.storms, time.monotonic()
            self.enqueue(key, storms.delay_of_repeat((name, key), now) if running.changed else 0)
        if after is not None and after > 0:
            self.enqueue(key, after)
        if storm:
            await self._report(key, storm)

    async def _attempt(self, key: Key) -> tuple[str, float | None]:
        """One pass. Returns its result, and the seconds after which the next is due, if one is."""
        if key in self._failures and self._has_thread(key):
            # A pass that ran out of time was cancelled, but its thread goes on.
            return "requeue_after", 1
        limit = asyncio.timeout(self.loop.timeout)
        try:
            async with limit:
                await self._read_unconfirmed(key)
                self.runtime.fence()
                try:
                    handle = self.ledger.handle if self.ledger else self.loop.handle
                    after = await handle(key, self.context)
                except Wait as wait:
                    after = wait.seconds
            if not (after is None or _is_seconds(after)):
                raise InputError(f"handle returned a {type(after).__name__} that is not seconds")
        except asyncio.CancelledError as error:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            # Something that `handle` awaited was cancelled; nobody asked this worker to stop.
            return "error", self._failed(key, error)
        except (Exception, SystemExit) as error:
            if limit.expired():
                metrics.TIMEOUTS.add(self.loop.name)
                late = Error(f"the pass took longer than {self.loop.timeout:g}s")
                return "error", self._failed(key, late)
            return "error", self._failed(key, error)
        self._failures.pop(key, None)
        return "success" if after is None else "requeue_after", after

    def _has_thread(self, key: Key) -> bool:
        return any((p.loop, p.key) == (self.loop.name, key) for p in self.runtime.threads())

    def _failed(self, key: Key, error: BaseException) -> float:
        failures = self._failures[key] = self._failures.get(key, 0) + 1
        metrics.ERRORS.add(self.loop.name)
        first, most = self.loop.backoff
        after = backoff(failures, first=first, most=most)
        # A conflict is an ordinary race until it keeps happening.
        level = logging.DEBUG if isinstance(error, Conflict) and failures < 5 else logging.ERROR
        if self.runtime.storms.is_slowed((self.loop.name, key)) and self._told_lately(key, "error"):
            level = logging.DEBUG
        # Our own errors say all that there is to say; for others the traceback shows where.
        ours = isinstance(error, Error)
        said = str(error) if ours else f"{type(error).__name__}: {error}"
        trace = None if ours else error
        _log.log(level, "%s: %s (next try in %.1fs)", key, said, after, exc_info=trace)
        return after

    async def _read_unconfirmed(self, key: Key) -> None:
        for (_, namespace, name), resource in self._unconfirmed.get(key, {}).items():
            # A kind that has gone has no cache left to correct.
            with suppress(NotServed):
                await self.runtime.informers.reread(resource, namespace, name)
        self._unconfirmed.pop(key, None)

    def _settle(self, ended: RunningPass) -> str | None:
        """Take in what a pass wrote and what changed meanwhile. Returns its storm, if one began."""
        key = ended.key
        if ended.unconfirmed:
            self._unconfirmed.setdefault(key, {}).update(ended.unconfirmed)
        for state, alone in ended.written.items():
            self._echoes[state] = (key, alone)
        for change, _ in ended.woken_by if ended.touched else ():
            obj = change.object
            # The write did change it: the watch was only quicker than the reply.
            if touched := ended.touched.get((obj.uid, obj.resource_version)):
                ended.changed.setdefault(touched, Wrote(obj.uid, deleted=False))
        storm = self.runtime.storms.passed((ended.loop, key), ended.changed, time.monotonic())
        for change, even_own in ended.woken_by:
            self._judge(key, change, even_own)
        while len(self._echoes) > _ECHOES_REMEMBERED:
            self._echoes.popitem(last=False)
        return storm

    async def _report(self, key: Key, storm: str) -> None:
        metrics.STORMS.add(self.loop.name)
        if self._told_lately(key, "storm"):
            return
        _log.warning("%s: %s: %s", self.loop.name, key, storm)
        cache = self.subscriptions.find(key.kind)
        if cache and cache.ready and (obj := cache.get(key.name, namespace=key.namespace)):
            await self.context.kube.event(obj, "SlowedDown", storm, warning=True)

    def _told_lately(self, key: Key, what: str) -> bool:
        """Whether this was logged in the last minutes. If not, it is taken to be logged now."""
        now = time.monotonic()
        while self._told and now - next(iter(self._told.values())) > _QUIET_SECONDS:
            self._told.popitem(last=False)
        return self._told.setdefault((key, what), now) is not now


def _is_seconds(value: object) -> bool:
    # NaN, like False, would mean "at once", and loop for ever.
    return isinstance(value, int | float) and not isinstance(value, bool) and not math.isnan(value)

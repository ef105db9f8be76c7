"""One running Loop: its caches, its queue and the workers that call `handle`."""

from __future__ import annotations

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from finis._base.backoff import backoff
from finis._base.errors import Conflict, Error, Wait
from finis._base.objects import Change
from finis._loop.context import LoopContext
from finis._loop.loop import Key, Loop, Watch
from finis._loop.queue import Queue
from finis._loop.subscriptions import Subscriptions
from finis._loop.writes import Doubts, Pass, State, current_pass

if TYPE_CHECKING:
    from finis._loop.runtime import Runtime

_log = logging.getLogger("finis")
# Forgetting an echo that is still to come costs one idle pass, no more.
_ECHOES_REMEMBERED = 4096


class Runner:
    def __init__(self, runtime: Runtime, loop: Loop) -> None:
        self.runtime = runtime
        self.loop = loop
        self.queue = Queue()
        self.passes: dict[Key, Pass] = {}
        self.subscriptions = Subscriptions(self)
        self.context = LoopContext(self, runtime.client_for(loop.name))
        self.synced = False
        self.stopping = asyncio.Event()
        self.stopped = asyncio.Event()
        self._shard = None if loop.sharding == "none" else runtime.settings.shard
        self._failures: dict[Key, int] = {}
        self._doubts: dict[Key, Doubts] = {}
        self._echoes: OrderedDict[State, Key] = OrderedDict()

    async def run(self) -> None:
        """Work until `stopping` is set, then give running passes a moment to end."""
        try:
            async with AsyncExitStack() as stack:
                stack.callback(self.subscriptions.close)
                stack.callback(self.queue.close)
                watches = [*self._own_watches(), *self.loop.watches]
                for watch in watches:
                    self.subscriptions.add(watch)
                if self.loop.lifespan:
                    await stack.enter_async_context(self.loop.lifespan(self.context))
                async with asyncio.TaskGroup() as tasks:
                    work = tasks.create_task(self._work(watches))
                    await self.stopping.wait()
                    self.queue.close()
                    if self.passes:
                        await asyncio.wait([work], timeout=self.runtime.settings.grace)
                    work.cancel()
        finally:
            self.stopped.set()

    def enqueue(self, key: Key, after: float = 0) -> None:
        if self._shard is None or self._shard.has(key.namespace, key.name):
            self.queue.add(key, after)

    def wake(self, key: Key, change: Change) -> None:
        """Ask for a pass because of a change, unless that key's own pass made it."""
        state = (change.object.uid, change.object.resource_version)
        # A list can fold someone else's change into the state that we wrote.
        if change.listed or change.type == "DELETED":
            self.enqueue(key)
        elif self._echoes.get(state) == key:
            return
        elif running := self.passes.get(key):
            running.woken_by.add(state)
        else:
            self.enqueue(key)

    def _own_watches(self) -> list[Watch]:
        loop = self.loop

        def own_key(change: Change, ctx: LoopContext) -> Iterable[Key]:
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

    async def _work(self, watches: list[Watch]) -> None:
        for watch in watches:
            await self.context.cache(watch).wait()
        self.synced = True
        self.subscriptions.open()
        await self.runtime.active.wait()
        _log.info("%s: started", self.loop.name)
        async with asyncio.TaskGroup() as workers:
            for _ in range(self.runtime.settings.workers):
                workers.create_task(self._worker())

    async def _worker(self) -> None:
        while key := await self.queue.take():
            running = self.passes[key] = Pass(self.loop.name, key)
            token = current_pass.set(running)
            try:
                after = await self._attempt(key)
            finally:
                current_pass.reset(token)
                del self.passes[key]
                self.queue.done(key)
            self._settle(running)
            if after is not None:
                self.enqueue(key, after)
            # A pass that never waits would otherwise keep the watches from being read.
            await asyncio.sleep(0)

    async def _attempt(self, key: Key) -> float | None:
        """One pass. Returns the seconds after which the next is due, if one is."""
        limit = asyncio.timeout(self.loop.timeout)
        try:
            async with limit:
                await self._resolve_doubts(key)
                self.runtime.fence()
                after = await self.loop.handle(key, self.context)
        except Wait as wait:
            after = wait.seconds
        except asyncio.CancelledError as error:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            # Something that `handle` awaited was cancelled; nobody asked this worker to stop.
            return self._failed(key, error)
        except Exception as error:
            if limit.expired():
                return self._failed(key, Error(f"the pass took longer than {self.loop.timeout:g}s"))
            return self._failed(key, error)
        self._failures.pop(key, None)
        return None if after is None else float(after)

    def _failed(self, key: Key, error: BaseException) -> float:
        failures = self._failures[key] = self._failures.get(key, 0) + 1
        after = backoff(failures, first=0.1, most=120)
        # A conflict is an ordinary race until it keeps happening.
        level = logging.DEBUG if isinstance(error, Conflict) and failures < 5 else logging.ERROR
        # Our own errors say all that there is to say; for others the traceback shows where.
        ours = isinstance(error, Error)
        said = str(error) if ours else f"{type(error).__name__}: {error}"
        trace = None if ours else error
        _log.log(level, "%s: %s (next try in %.1fs)", key, said, after, exc_info=trace)
        return after

    async def _resolve_doubts(self, key: Key) -> None:
        for (_, namespace, name), resource in self._doubts.get(key, {}).items():
            await self.runtime.informers.reread(resource, namespace, name)
        self._doubts.pop(key, None)

    def _settle(self, ended: Pass) -> None:
        key = ended.key
        if ended.doubts:
            self._doubts.setdefault(key, {}).update(ended.doubts)
        for state in ended.written - ended.woken_by:
            self._echoes[state] = key
        while len(self._echoes) > _ECHOES_REMEMBERED:
            self._echoes.popitem(last=False)
        if ended.woken_by - ended.written:
            self.enqueue(key)

"""`Controller(task=)`: one long-running function for each live object."""

from __future__ import annotations

import asyncio
import contextvars
import copy
import inspect
import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from finis._base.backoff import backoff
from finis._base.objects import Object, view
from finis._controller.errors import Interrupt, Pause
from finis._controller.reasons import reason_for
from finis._controller.rules.children import same_intent
from finis._loop.key import Key
from finis._loop.threads import handler_thread
from finis._loop.writes import RunningPass, current_pass
from finis.names import PINS_ANNOTATION

if TYPE_CHECKING:
    from finis._client.client import Client
    from finis._client.sync import SyncClient
    from finis._controller.state import State

T = TypeVar("T")

_log = logging.getLogger("finis")
# How long a pass waits for a task to stop before it gives its worker back.
_STOP_SECONDS = 1
# A task that has lasted this long starts its back-off anew.
_STEADY_SECONDS = 60


class TaskContext:
    """What a controller's `task` is given beside its object.

    The task watches and the reconcile acts:

        async def probe(db, ctx):
            while True:
                if not await ctx.lifespan(connect).is_healthy(db.name):
                    ctx.wake()
                await asyncio.sleep(5)
    """

    def __init__(self, state: State, obj: Object) -> None:
        self._state = state
        self._obj = obj
        self._event_loop = asyncio.get_running_loop()
        #: Set when the task has to end. An `async def` task is also cancelled; a `def` task has to
        #: look, as with `while not ctx.stopping.wait(5):`.
        self.stopping = threading.Event()

    @property
    def kube(self) -> Client:
        """The full client, for an `async def` task."""
        return self._state.kube()

    @property
    def sync_kube(self) -> SyncClient:
        """The full client, for a `def` task."""
        return self._state.sync_kube(lambda: None)

    def lifespan(self, opener: Callable[[Client], AbstractAsyncContextManager[T]], /) -> T:
        """What the controller's `lifespan` yielded. Raises `InputError` for another function."""
        return cast("T", self._state.yielded_by(opener))

    def pinned(self, key: str) -> Any:
        """What a handler has pinned for the object so far, or None."""
        return copy.deepcopy(self._state.memos.of(self._obj.uid, PINS_ANNOTATION).get(key))

    def wake(self) -> None:
        """Ask for a reconcile of the object."""
        self._event_loop.call_soon_threadsafe(self._state.wake, Key.of(self._obj))


class _Running(NamedTuple):
    obj: Object
    ctx: TaskContext
    task: asyncio.Task[None]


class Tasks:
    def __init__(self, state: State) -> None:
        self._state = state
        self._running: dict[Key, _Running] = {}

    async def keep_running(self, key: Key, obj: Object) -> None:
        """Start the object's task, or start it again if its spec has changed."""
        function, now = self._state.controller.task, self._running.get(key)
        current = now and now.obj.uid == obj.uid and not now.ctx.stopping.is_set()
        if function is None or (now and current and same_intent(now.obj, obj)):
            return
        await self.stop(key)
        ctx = TaskContext(self._state, obj)
        # A fresh context: it outlives the pass that happened to start it.
        task = asyncio.create_task(
            self._supervise(function, obj, ctx), context=contextvars.Context()
        )
        self._running[key] = _Running(view(obj), ctx, task)

    async def stop(self, key: Key) -> None:
        """Return once the task has ended. Raises `Pause` if it takes its time."""
        if (running := self._running.get(key)) is None:
            return
        first = self._signal(running)
        await asyncio.wait([running.task], timeout=_STOP_SECONDS if first else 0)
        if not running.task.done():
            if first:
                running.task.add_done_callback(lambda _: self._state.wake(key))
            raise Pause("waiting for its task to stop")
        del self._running[key]

    async def stop_all(self) -> None:
        for running in self._running.values():
            self._signal(running)
        if tasks := [running.task for running in self._running.values()]:
            _, slow = await asyncio.wait(tasks, timeout=_STOP_SECONDS)
            for task in slow:
                # Its thread cannot be ended, and counts as a handler that still runs.
                task.cancel()

    def _signal(self, running: _Running) -> bool:
        if running.ctx.stopping.is_set():
            return False
        running.ctx.stopping.set()
        running.task.cancel()
        return True

    async def _supervise(self, function: Callable[..., Any], obj: Object, ctx: TaskContext) -> None:
        failures = 0
        while not ctx.stopping.is_set():
            began = time.monotonic()
            try:
                self._state.ctx._runner.runtime.fence()
                if inspect.iscoroutinefunction(function):
                    await function(view(obj), ctx)
                elif inspect.isawaitable(result := await self._in_thread(function, obj, ctx)):
                    await result
                return
            except (Exception, SystemExit, Interrupt, asyncio.CancelledError) as error:
                if ctx.stopping.is_set() and isinstance(error, asyncio.CancelledError):
                    raise
                failures = 1 if time.monotonic() - began > _STEADY_SECONDS else failures + 1
                pause = backoff(failures, first=0.1, most=120)
                _log.exception("%s: its task failed (next try in %.1fs)", obj, pause)
                if ctx.stopping.is_set():
                    return
                if isinstance(error, Exception):
                    said = reason_for(error).message
                    await self._state.ctx.kube.event(obj, "TaskFailed", said, warning=True)
            await asyncio.sleep(pause)

    async def _in_thread(self, function: Callable[..., Any], obj: Object, ctx: TaskContext) -> Any:
        loop, runtime = asyncio.get_running_loop(), self._state.ctx._runner.runtime
        ended: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

        def finish(outcome: tuple[Any, BaseException | None]) -> None:
            if not ended.done():
                ended.set_result(outcome)

        def work() -> None:
            # So that a process which has lost its Lease knows of this thread.
            current_pass.set(RunningPass(f"{self._state.name} task", Key.of(obj), runtime, None))
            try:
                with handler_thread():
                    current_pass.set(None)
                    outcome: tuple[Any, BaseException | None] = (function(view(obj), ctx), None)
            except BaseException as error:
                outcome = (None, error)
            with suppress(RuntimeError):  # The process is shutting down.
                loop.call_soon_threadsafe(finish, outcome)

        threading.Thread(target=work, name="finis-task", daemon=True).start()
        try:
            result, error = await asyncio.shield(ended)
        except asyncio.CancelledError:
            # It has stopped only once its thread has.
            await ended
            raise
        if error:
            raise error
        return result

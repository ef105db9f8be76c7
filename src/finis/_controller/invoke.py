"""Calling an author's handler, whether it is `async def` or `def`."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable
from typing import Any

from finis._base import metrics
from finis._base.errors import Error
from finis._base.objects import Object
from finis._controller.controller import DONE
from finis._controller.suspend import suspendable
from finis._loop.key import Key
from finis._loop.threads import handler_thread
from finis._loop.writes import current_pass

Handler = Callable[[Object, Any], Any]


class Invoker:
    def __init__(self, name: str, timeout: float | None, wake: Callable[[Key], None]) -> None:
        self._name = name
        self._timeout = timeout
        self._wake = wake
        self._threads: dict[Key, threading.Thread] = {}

    def require_idle(self, key: Key) -> None:
        """A thread cannot be cancelled: while one that timed out runs, its name gets no pass."""
        if key in self._threads:
            raise Error("a handler whose time ran out is still running")

    async def call(self, handler: Handler, obj: Object, ctx: object) -> Any:
        if running := current_pass.get():
            # The process may have been paused since the pass began.
            running.runtime.fence()
        limit = asyncio.timeout(self._timeout)
        try:
            async with limit:
                if inspect.iscoroutinefunction(handler):
                    result = await suspendable(handler(obj, ctx))
                else:
                    result = await self._in_thread(Key.of(obj), lambda: handler(obj, ctx))
                    # A lambda or a callable object can hide a coroutine function.
                    if inspect.isawaitable(result):
                        result = await suspendable(result)
        except TimeoutError:
            if not limit.expired():
                raise
            metrics.TIMEOUTS.add(self._name)
            raise Error(f"the handler took longer than {self._timeout:g}s") from None
        except SystemExit as exit_:
            # As argparse does for a bad value. One object's spec must not end the operator.
            raise RuntimeError("the handler called sys.exit") from exit_
        except BaseExceptionGroup as group:
            # The author's own TaskGroup wraps what a Context method raised in one of its tasks.
            leaves = _leaves(group)
            if ends := [leaf for leaf in leaves if not isinstance(leaf, Exception)]:
                raise ends[0] from None
            if all(isinstance(leaf, Error) for leaf in leaves):
                raise leaves[0] from None
            raise
        if running:
            # What is left of the pass are writes to the cluster, and those are fenced.
            running.runtime.acted(running)
            running.making = None
        return result

    async def _in_thread(self, key: Key, call: Callable[[], Any]) -> Any:
        event_loop = asyncio.get_running_loop()
        ended: asyncio.Future[tuple[Any, BaseException | None]] = event_loop.create_future()

        def finish(result: Any, error: BaseException | None) -> None:
            del self._threads[key]
            if ended.cancelled():
                self._wake(key)
            else:
                ended.set_result((result, error))

        def work() -> None:
            try:
                with handler_thread():
                    outcome: tuple[Any, BaseException | None] = (call(), None)
            except BaseException as error:
                outcome = (None, error)
            with contextlib.suppress(RuntimeError):  # The process is shutting down.
                event_loop.call_soon_threadsafe(finish, *outcome)

        # A daemon of its own, not a pool's: a handler that hangs must not keep the process alive.
        thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True)
        thread.start()
        self._threads[key] = thread
        result, error = await ended
        if isinstance(error, concurrent.futures.CancelledError):
            raise Error("a call that the handler waited for was cancelled")
        if error is not None:
            raise error
        return result


def require_complete(result: object, cleanup: str | None) -> None:
    """Raise unless a handler's result says that it ran to its end. `cleanup` is the finalizer."""
    if cleanup and result is not DONE:
        said = "None" if result is None else f"a {type(result).__name__}"
        raise Error(f"the cleanup of {cleanup} returned {said}; only finis.DONE lets go")
    if isinstance(result, Exception):
        # Taken for a complete pass, this early exit would prune what it has not declared.
        raise Error(f"the handler returned a {type(result).__name__}; raise it instead")


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error]

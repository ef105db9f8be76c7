"""How a `ctx` method waits for the server though it is not awaited.

In a thread it blocks. On the event loop it suspends its task through greenback, which runs the
task inside a greenlet. Tasks that a handler starts need the same, and get it from a task factory.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from typing import Any, TypeVar

import greenback

from finis._base.errors import InputError

T = TypeVar("T")

_in_handler = ContextVar("finis_in_handler", default=False)


class _Factory:
    """Stands in front of the host program's task factory while any handler runs."""

    def __init__(self, host: Callable[..., asyncio.Future[Any]] | None) -> None:
        self.host = host
        self.handlers = 0

    def __call__(
        self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any
    ) -> asyncio.Future[Any]:
        context, inner = options.get("context"), coroutine
        if _in_handler.get() if context is None else context.get(_in_handler):
            coroutine = greenback.with_portal_run(lambda: _without_exit(inner))
        if self.host:
            task = self.host(loop, coroutine, **options)
        else:
            task = asyncio.Task(coroutine, loop=loop, **options)
        if coroutine is not inner:
            # Cancelled before its first step, it would be reported as never awaited.
            task.add_done_callback(lambda _: inner.close())
        return task


async def _without_exit(work: Awaitable[T]) -> T:
    """Out of a task, asyncio lets `SystemExit` end the event loop."""
    try:
        return await work
    except SystemExit as exit_:
        raise RuntimeError("a handler's task called sys.exit") from exit_


async def suspendable(handler: Awaitable[T]) -> T:
    """Await a handler so that it, and every task that it starts, may call `wait`."""
    loop = asyncio.get_running_loop()
    found = loop.get_task_factory()
    factory = found if isinstance(found, _Factory) else _Factory(found)
    loop.set_task_factory(factory)
    factory.handlers += 1
    token = _in_handler.set(True)
    try:
        return await greenback.with_portal_run(lambda: handler)
    finally:
        _in_handler.reset(token)
        factory.handlers -= 1
        if not factory.handlers and loop.get_task_factory() is factory:
            loop.set_task_factory(factory.host)


def wait(loop: asyncio.AbstractEventLoop, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run a coroutine on `loop` and return its result, from a handler's task or from a thread."""
    if asyncio._get_running_loop() is not loop:
        return asyncio.run_coroutine_threadsafe(start(), loop).result()
    if not greenback.has_portal():
        raise InputError(
            "ctx cannot wait for the server here: call it from the handler, or from a task or "
            "thread that the handler started"
        )
    return greenback.await_(start())

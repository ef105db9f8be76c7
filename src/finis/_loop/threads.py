"""The handlers that run in threads. Cancelling a pass does not stop one, so others ask here."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from finis._loop.writes import RunningPass, current_pass

P = ParamSpec("P")
T = TypeVar("T")

_busy: dict[object, RunningPass] = {}


def busy() -> list[RunningPass]:
    """The passes, running or ended, that have a thread at work."""
    return list(_busy.values())


@contextmanager
def handler_thread() -> Iterator[None]:
    """Enter this in the thread, around the author's function."""
    token = object()
    if running := current_pass.get():
        _busy[token] = running
    try:
        if running:
            # The process may have been paused since the pass began.
            running.runtime.fence()
        yield
    finally:
        _ended(token)


class Executor(ThreadPoolExecutor):
    """As an event loop's default, it counts a pass's `asyncio.to_thread` calls too."""

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future = super().submit(fn, *args, **kwargs)
        if running := current_pass.get():
            _busy[future] = running
            future.add_done_callback(_ended)
        return future


def _ended(work: object) -> None:
    if running := _busy.get(work):
        running.runtime.acted(running)
        del _busy[work]

"""Wait on a condition. It holds once it returns a true value; a failed `assert` is "not yet"."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from finis._base.errors import InputError

T = TypeVar("T")


def eventually(
    condition: Callable[[], T | None], what: str | None = None, *, timeout: float = 90
) -> T:
    """Block until `condition()` holds, and return its value. Raises `AssertionError` in the end."""
    __tracebackhide__ = True
    last: object = None
    for pause in _pauses(timeout):
        try:
            last = value = condition()
            if inspect.isawaitable(value):
                raise InputError("the condition is async: use `await until(...)`")
            if value:
                return value
        except AssertionError as error:
            last = error
        time.sleep(pause)
    raise _timed_out(what or condition, timeout, last)


async def until(
    condition: Callable[[], Awaitable[T | None] | T | None],
    what: str | None = None,
    *,
    timeout: float = 90,
) -> T:
    """`eventually` for async tests: the event loop keeps running, and `condition` may be async."""
    __tracebackhide__ = True
    last: object = None
    for pause in _pauses(timeout):
        try:
            called = condition()
            last = value = await called if isinstance(called, Awaitable) else called
            if value:
                return value
        except AssertionError as error:
            last = error
        await asyncio.sleep(pause)
    raise _timed_out(what or condition, timeout, last)


def _pauses(timeout: float) -> Iterator[float]:
    deadline = time.monotonic() + timeout
    pause = 0.02
    while time.monotonic() < deadline:
        yield pause
        pause = min(pause * 1.4, 0.4)
    yield 0


def _timed_out(what: object, timeout: float, last: object) -> AssertionError:
    return AssertionError(f"waited {timeout:g} s for {what}; last seen: {last!r}")

"""Wait on a condition. It holds once it returns a true value; a failed `assert` is "not yet"."""

import asyncio
import inspect
import time

LIMIT = 90


def eventually(condition, what=None, *, timeout=LIMIT):
    """Block until `condition()` holds, and return its value."""
    last = None
    for pause in _pauses(timeout):
        try:
            if last := condition():
                assert not inspect.isawaitable(last), "use `await until(...)` for this condition"
                return last
        except AssertionError as error:
            if inspect.isawaitable(last):
                raise
            last = error
        time.sleep(pause)
    raise _timed_out(condition, what, timeout, last)


async def until(condition, what=None, *, timeout=LIMIT):
    """The same for async tests: the event loop keeps running, and `condition` may be async."""
    last = None
    for pause in _pauses(timeout):
        try:
            last = condition()
            if inspect.isawaitable(last):
                last = await last
            if last:
                return last
        except AssertionError as error:
            last = error
        await asyncio.sleep(pause)
    raise _timed_out(condition, what, timeout, last)


def _pauses(timeout):
    deadline = time.monotonic() + timeout
    pause = 0.02
    while time.monotonic() < deadline:
        yield pause
        pause = min(pause * 1.4, 0.4)


def _timed_out(condition, what, timeout, last):
    return AssertionError(f"waited {timeout} s for {what or condition}; last seen: {last!r}")

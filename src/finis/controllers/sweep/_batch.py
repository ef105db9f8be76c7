"""One slow step, shared by all who need it at the same time."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Batched(Generic[T]):
    """Each caller gets the result of a run of `work` that began after its call.

    A run that was under way already will not do: it may have missed the caller's line in the
    journal, or the target that was made just before the caller's object was read.
    """

    _result: T

    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self._work = work
        self._lock = asyncio.Lock()
        self._begun = self._finished = 0

    async def __call__(self) -> T:
        needed = self._begun + 1
        async with self._lock:
            if self._finished < needed:
                self._begun += 1
                self._result = await self._work()
                self._finished = self._begun
            return self._result

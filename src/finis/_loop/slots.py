"""How many passes of one Loop work at once. One that only waits lets another have its place."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from finis._loop.writes import current_pass


class Slots:
    def __init__(self, count: int, add_worker: Callable[[], None]) -> None:
        self._free = asyncio.Semaphore(count)
        self._add_worker = add_worker
        # For each worker that is in a pass: a list that is empty while it has lent its slot.
        self._working: dict[object, list[bool]] = {}
        self._spare = 0

    async def take(self) -> None:
        await self._free.acquire()
        self._working[asyncio.current_task()] = [True]

    def give_back(self) -> bool:
        """Returns whether this worker is one too many, now that a slot was lent and returned."""
        if self._working.pop(asyncio.current_task()):
            self._free.release()
        spare = self._spare > 0
        self._spare -= spare
        return spare

    @asynccontextmanager
    async def lent(self) -> AsyncIterator[None]:
        """Around a wait in a pass, which may be in a task or on behalf of a thread of its own."""
        running = current_pass.get()
        worker = running and running.task
        if not (held := self._working.get(worker)):
            yield
            return
        held.clear()
        self._free.release()
        if self._spare:
            self._spare -= 1
        else:
            self._add_worker()
        try:
            yield
        finally:
            self._spare += 1
            if not ((task := asyncio.current_task()) and task.cancelling()):
                await self._free.acquire()
                if self._working.get(worker) is held:
                    held.append(True)
                else:
                    self._free.release()

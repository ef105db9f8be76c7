"""Keys waiting for a pass: each at most once, and never while its own pass runs."""

from __future__ import annotations

import asyncio
import contextvars
import time
from collections import deque

from finis._base import metrics
from finis._loop.key import Key


class Queue:
    def __init__(self, name: str) -> None:
        self._labels = (name, name)
        self._order: deque[Key] = deque()
        # Since when each has been due.
        self._due: dict[Key, float] = {}
        self._running: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._idle: deque[asyncio.Future[None]] = deque()
        self._closed = False

    def __len__(self) -> int:
        return len(self._due)

    def add(self, key: Key, after: float = 0) -> None:
        """Ask for a pass. Of several delays the shortest counts, and any pass satisfies them."""
        if key in self._due or self._closed:
            return
        timer = self._timers.get(key)
        if after > 0:
            clock = asyncio.get_running_loop()
            if timer is None or clock.time() + after < timer.when():
                self._drop_timer(key)
                # A fresh context, or the timer would keep the pass that set it in memory.
                context = contextvars.Context()
                self._timers[key] = clock.call_later(after, self.add, key, context=context)
            return
        self._drop_timer(key)
        self._due[key] = time.monotonic()
        metrics.ADDS.add(*self._labels)
        if key not in self._running:
            self._offer(key)

    async def take(self) -> Key | None:
        """The next key, to be handed back with `done`; None once the queue is closed."""
        while not (self._order or self._closed):
            self._idle.append(asyncio.get_running_loop().create_future())
            await self._idle[-1]
        if self._closed:
            return None
        key = self._order.popleft()
        metrics.QUEUE_TIME.observe(time.monotonic() - self._due.pop(key), *self._labels)
        self._running.add(key)
        return key

    def done(self, key: Key) -> None:
        self._running.remove(key)
        if key in self._due:
            self._offer(key)

    def close(self) -> None:
        self._closed = True
        for key in list(self._timers):
            self._drop_timer(key)
        while self._idle:
            self._wake_one()

    def _offer(self, key: Key) -> None:
        self._order.append(key)
        self._wake_one()

    def _wake_one(self) -> None:
        while self._idle:
            worker = self._idle.popleft()
            if not worker.done():
                worker.set_result(None)
                return

    def _drop_timer(self, key: Key) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()

"""A client-side rate limit, like client-go's."""

import asyncio
import time


class Throttle:
    """A bucket of `burst` tokens that fills at `qps` a second. Callers are served in turn."""

    def __init__(self, qps: float, burst: int) -> None:
        self._qps = qps
        self._burst = burst
        self._tokens = float(burst)
        self._counted = time.monotonic()
        self._turn = asyncio.Lock()

    async def take(self) -> None:
        async with self._turn:
            now = time.monotonic()
            self._tokens = min(self._burst, self._tokens + (now - self._counted) * self._qps)
            self._counted = now
            if self._tokens < 1:
                await asyncio.sleep((1 - self._tokens) / self._qps)
            self._tokens -= 1

"""Events, within a budget for each object."""

from __future__ import annotations

import time

import finis

_REMEMBERED = 4096


class Recorder:
    """An object gets `burst` Events at once, and then `per_second`."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._per_second = per_second
        self._burst = burst
        self._budgets: dict[str, tuple[float, float]] = {}

    async def record(
        self, kube: finis.Client, obj: finis.Object, reason: str, message: str, *, warning: bool
    ) -> bool:
        """Returns whether it was news: neither a repeat nor over the budget."""
        now = time.monotonic()
        left, then = self._budgets.get(obj.uid, (self._burst, now))
        left = min(self._burst, left + (now - then) * self._per_second)
        if left < 1 or not await kube.event(obj, reason, message, warning=warning):
            return False
        self._budgets.pop(obj.uid, None)
        self._budgets[obj.uid] = left - 1, now
        if len(self._budgets) > _REMEMBERED:
            del self._budgets[next(iter(self._budgets))]
        return True

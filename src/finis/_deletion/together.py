"""Many requests at once, and state that the concurrent calls on one connection share."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from finis._kube.api import Api

T = TypeVar("T")

# The transport has its own limit on requests; this one bounds the tasks that queue for it.
_WORKERS = 64
_shared: dict[Hashable, list[Any]] = {}


async def each(
    items: Iterable[T], work: Callable[[T], Awaitable[None]], *, workers: int = _WORKERS
) -> None:
    """Run `work` on every item. The first failure cancels the rest, and is raised as itself."""
    items = list(items)
    waiting = iter(items)

    async def worker() -> None:
        for item in waiting:
            await work(item)

    if len(items) <= 1:
        return await worker()
    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(workers, len(items))):
                tasks.create_task(worker())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


@contextmanager
def shared(api: Api, key: Hashable, make: Callable[[], T]) -> Iterator[T]:
    """The value that all who are using `key` on this connection have. It ends with the last."""
    key = (api.transport, key)
    if key not in _shared:
        _shared[key] = [make(), 0]
    entry = _shared[key]
    entry[1] += 1
    try:
        yield entry[0]
    finally:
        entry[1] -= 1
        if not entry[1]:
            del _shared[key]

"""Many requests at once, and state that the concurrent calls on one connection share."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from finis._kube.api import Api

T = TypeVar("T")
Item = TypeVar("Item")

# The transport has its own limit on requests; this one bounds the tasks that queue for it.
_WORKERS = 64
_shared: dict[Hashable, list[Any]] = {}


async def each(
    items: Iterable[Item], work: Callable[[Item], Awaitable[T]], *, workers: int = _WORKERS
) -> list[T]:
    """What `work` gives for each item. The first failure cancels the rest, and is raised itself."""
    items = list(items)
    waiting = enumerate(items)
    results: dict[int, T] = {}

    async def worker() -> None:
        for index, item in waiting:
            results[index] = await work(item)

    if len(items) <= 1:
        await worker()
    else:
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(min(workers, len(items))):
                    tasks.create_task(worker())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
    return [results[index] for index in range(len(items))]


class Batched(Generic[T]):
    """Each caller gets the result of a run of `work` that began after its call.

    All who arrive during one run share the next.
    """

    _result: T

    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self._work = work
        self._turn = asyncio.Lock()
        self._begun = self._finished = 0

    async def __call__(self) -> T:
        earlier = self._begun
        async with self._turn:
            if self._finished <= earlier:
                self._begun += 1
                self._result = await self._work()
                self._finished = self._begun
            return self._result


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

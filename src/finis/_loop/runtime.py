"""The loops of one process, on one connection and one set of informers."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from finis._base.errors import InputError
from finis._cache.informers import Informers
from finis._client.client import Client
from finis._loop.loop import Loop
from finis._loop.runner import Runner
from finis._loop.shards import Shard
from finis._loop.writes import Writes


@dataclass(frozen=True, slots=True)
class Settings:
    namespace: str | None = None
    workers: int = 16
    # How long running passes get to end when their loop stops.
    grace: float = 10
    shard: Shard | None = None

    def __post_init__(self) -> None:
        if self.workers < 1:
            raise InputError(f"workers is {self.workers}; it must be at least 1")


class Runtime:
    def __init__(self, kube: Client, settings: Settings, tasks: asyncio.TaskGroup) -> None:
        self.settings = settings
        self.informers = Informers(kube._api, tasks)
        self.runners: dict[str, Runner] = {}
        # Set once this process may act. Caches fill before that.
        self.active = asyncio.Event()
        self._kube = kube
        self._tasks = tasks
        self._writes = Writes(self.informers, self.fence)
        self._closing = False

    def fence(self) -> None:
        """Called before each pass and each write. Raises once this process may no longer act."""

    def client_for(self, name: str) -> Client:
        api = replace(self._kube._api, field_manager=name, observer=self._writes)
        return Client(api, self.settings.namespace or self._kube.namespace)

    def start(self, loop: Loop) -> None:
        if loop.name in self.runners:
            raise InputError(f"two loops or controllers are named {loop.name!r}")
        if not self._closing:
            runner = self.runners[loop.name] = Runner(self, loop)
            self._tasks.create_task(self._run(runner), context=contextvars.Context())

    async def stop(self, loop: Loop) -> None:
        runner = self.runners.get(loop.name)
        if runner and runner.loop is loop:
            runner.stopping.set()
            await runner.stopped.wait()

    async def close(self) -> None:
        self._closing = True
        runners = list(self.runners.values())
        for runner in runners:
            runner.stopping.set()
        for runner in runners:
            await runner.stopped.wait()

    async def _run(self, runner: Runner) -> None:
        try:
            await runner.run()
        finally:
            del self.runners[runner.loop.name]


@asynccontextmanager
async def running(kube: Client, settings: Settings) -> AsyncIterator[Runtime]:
    """A runtime that stops its loops in good order on the way out, on cancellation too."""
    try:
        async with asyncio.TaskGroup() as tasks:
            runtime = Runtime(kube, settings, tasks)
            runtime.active.set()
            try:
                yield runtime
            finally:
                await runtime.close()
    except BaseExceptionGroup as group:
        # One cause, such as a failed lifespan, is raised as itself so that callers can catch it.
        cause: BaseException = group
        while isinstance(cause, BaseExceptionGroup) and len(cause.exceptions) == 1:
            cause = cause.exceptions[0]
        raise cause from cause.__cause__

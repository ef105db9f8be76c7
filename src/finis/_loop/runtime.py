"""The loops of one process, on one connection and one set of informers."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

from finis._base.errors import Error, InputError
from finis._base.kind import Kind
from finis._cache.informers import Informers
from finis._client.client import Client
from finis._loop import threads
from finis._loop.election import Election
from finis._loop.loop import Loop
from finis._loop.record.entries import Making
from finis._loop.record.late import Latecomers
from finis._loop.record.records import Records
from finis._loop.runner import Runner
from finis._loop.shards import Shard
from finis._loop.storms import Storms
from finis._loop.writes import RunningPass, Writes, current_pass

# How long running passes get to end when their loop stops.
GRACE = 10.0
# The same when a standby is waiting to repeat them.
_HAND_OVER_GRACE = 1.0
_GATHER_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Settings:
    # Empty for all of them.
    namespaces: tuple[str, ...] = ()
    workers: int = 16
    shard: Shard | None = None
    listen: Sequence[tuple[str | None, int]] = ()
    # Where the process keeps what is its own: its Lease and its records.
    home: str = "default"
    # `namespace/name` of the Lease, if one was asked for.
    lease: str | None = None

    def __post_init__(self) -> None:
        if self.workers < 1:
            raise InputError(f"workers is {self.workers}; it must be at least 1")
        if "" in self.namespaces:
            raise InputError("the namespace is empty: name one, or pass None for all of them")


class Runtime:
    def __init__(self, kube: Client, settings: Settings, election: Election | None = None) -> None:
        self.api = kube._api
        self.settings = settings
        self.election = election
        self._tasks = asyncio.TaskGroup()
        self.informers = Informers(self.api, self._tasks, self._pace)
        self.runners: dict[str, Runner] = {}
        # Set once this process may act. Caches fill before that.
        self.active = asyncio.Event()
        self._namespace = (
            settings.namespaces[0] if len(settings.namespaces) == 1 else kube.namespace
        )
        self.storms = Storms()
        self.records = Records(self)
        self._latecomers = Latecomers(election)
        self._writes = Writes(self.informers, self.fence, self.records.before_release)
        self._closing = False
        self._namespaced: dict[Kind, bool] = {}

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Loops run inside this. On the way out they stop in good order, on cancellation too."""
        async with self._tasks:
            try:
                yield
            finally:
                self._closing = True
                grace = GRACE
                if self.election and not self.election.leading:
                    grace = 0
                elif self.settings.lease:
                    grace = _HAND_OVER_GRACE
                runners = list(self.runners.values())
                for runner in runners:
                    runner.stop(grace)
                for runner in runners:
                    await runner.stopped.wait()

    def fence(self) -> None:
        """Called before each pass and each write. Raises once this process may no longer act."""
        if self.election:
            self.election.fence()

    def acted(self, running: RunningPass) -> None:
        self._latecomers.note(running)

    def late(self) -> list[Making]:
        """The objects for which a handler may have made something after another replica began."""
        return self._latecomers.among([*self.passes(), *self.threads()])

    def _pace(self) -> float:
        """Events are cheaper in bunches, and behind a long queue none is served sooner for less."""
        waiting = sum(len(runner.queue) for runner in self.runners.values())
        return _GATHER_SECONDS if waiting > self.settings.workers else 0

    async def learn_scopes(self, kinds: Sequence[Kind]) -> None:
        """A shard needs a kind's scope to pick its children, which may be listed before it is."""
        for kind in kinds if self.settings.shard else ():
            with suppress(Error):
                self._namespaced[kind] = (await self.api.resource(kind)).namespaced

    def is_namespaced(self, kind: Kind) -> bool | None:
        if kind not in self._namespaced:
            for informer in self.informers:
                if informer.resource and informer.source.kind == kind:
                    self._namespaced[kind] = informer.resource.namespaced
        return self._namespaced.get(kind)

    def passes(self) -> list[RunningPass]:
        # Copied first, since the watchdog's thread asks too.
        runners = list(self.runners.values())
        return [running for runner in runners for running in list(runner.passes.values())]

    def threads(self) -> list[RunningPass]:
        """The passes of this runtime that have a thread at work."""
        return [running for running in threads.busy() if running.runtime is self]

    def client_for(self, name: str) -> Client:
        return Client(replace(self.api, field_manager=name, observer=self._writes), self._namespace)

    def start(self, loop: Loop, starter: Runner | None = None) -> None:
        if loop.name in self.runners:
            raise InputError(f"two loops or controllers are named {loop.name!r}")
        if self._closing:
            return
        runner = Runner(self, loop, starter.root if starter else loop.name)
        task = self._tasks.create_task(runner.run(), context=contextvars.Context())
        self.runners[loop.name] = runner

        # Not a `finally`: a task that is cancelled before its first step runs none.
        def ended(_: object) -> None:
            del self.runners[loop.name]
            runner.stopped.set()

        task.add_done_callback(ended)

    async def stop(self, loop: Loop) -> None:
        runner, asking = self.runners.get(loop.name), current_pass.get()
        if runner and runner.loop is loop:
            runner.stop(GRACE)
            # A Loop that stops itself cannot wait for its own pass to end.
            if not (asking and asking.loop == loop.name):
                await runner.stopped.wait()

    def unready(self, loop: Loop) -> list[str]:
        """Why the Loop could not work now if it held the Lease; nothing if it could."""
        if self._closing:
            return [f"{loop.name}: stopping"]
        if self.election and self.election.trouble:
            return [f"{loop.name}: {self.election.trouble}"]
        runner = self.runners.get(loop.name)
        if runner is None:
            return [] if self.active.is_set() else [f"{loop.name}: starting"]
        return runner.unready()

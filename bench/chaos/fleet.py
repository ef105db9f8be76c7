"""A target's replicas: processes behind fault proxies, restarted as a kubelet would."""

import asyncio
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bench.chaos.record import Record
from bench.chaos.targets import Target
from finis.testing import ControlPlane, FaultProxy, Request
from finis.testing._processes import ProcessGroup

ROOT = Path(__file__).parents[2]


class Pass(NamedTuple):
    time: float
    replica: str
    key: str
    uid: str


@dataclass(eq=False)
class Replica:
    """One process."""

    name: str
    log: Path
    process: subprocess.Popen[bytes]

    def passes(self) -> list[Pass]:
        lines = (line.split() for line in self.log.read_text().split("\n")[:-1])
        return [Pass(float(w[1]), self.name, *w[2:]) for w in lines if w[:1] == ["pass"]]


class Proxy(FaultProxy):
    """On the campaign's own event loop: a dozen threads would mostly wait for each other."""

    async def start(self, folder: Path, tasks: asyncio.TaskGroup) -> None:
        ready: Future[None] = Future()
        folder.mkdir()
        tasks.create_task(self._serve(folder, ready))
        await asyncio.wrap_future(ready)

    def _call(self, function):
        return function()


class Slot:
    """The place of one replica after another, as a StatefulSet's ordinal is."""

    replica: Replica

    def __init__(self, proxy: FaultProxy, plural: str, on_write: Callable[[Request], None]) -> None:
        self.proxy = proxy
        self._plural, self._on_write = plural, on_write
        # A fault that never strikes is how the proxy shows each request as it arrives.
        proxy.fail(500, times=None, where=self._see)

    def _see(self, request: Request) -> bool:
        if request.resource == self._plural and request.verb in ("patch", "update"):
            self._on_write(request)
        return False


class Fleet:
    def __init__(self, plane: ControlPlane, target: Target, lease_seconds: int) -> None:
        self.target, self.lease_seconds = target, lease_seconds
        self.shards = target.shards
        self.replicas: list[Replica] = []
        self.slots: list[Slot] = []
        self._plane = plane

    @asynccontextmanager
    async def running(self, on_write: Callable[[Request], None]) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as tasks:
            with ProcessGroup() as self._group:
                for number in range(self.target.replicas):
                    proxy = Proxy(self._plane.kubeconfig)
                    await proxy.start(self.target.folder / f"proxy-{number}", tasks)
                    self.slots.append(Slot(proxy, self.target.plural, on_write))
                    self._spawn(number)
                supervising = tasks.create_task(self._supervise())
                yield
                supervising.cancel()
            for slot in self.slots:
                slot.proxy._stop()

    async def _supervise(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            for number, slot in enumerate(self.slots):
                slot.proxy.forget()
                if slot.replica.process.poll() is not None:
                    self._spawn(number)

    def leaders(self, record: Record) -> list[Slot]:
        holders = {renewals[-1].holder for renewals in record.leases.values()}
        return [slot for slot in self.slots if slot.replica.name in holders]

    async def clean_up_orphans(self) -> None:
        """As a person would, beside the replicas. What that leaves shows in the record."""
        target = self.target
        arguments = ["orphans", target.program, "--clean-up", "--yes", "--timeout", "30s"]
        arguments += ["--kubeconfig", str(self._plane.kubeconfig)]
        process = self._start(arguments, target.folder / "orphans.log", "")
        await asyncio.to_thread(process.wait)

    def _start(self, arguments: list[str], log: Path, name: str) -> subprocess.Popen[bytes]:
        # Nothing is inherited, so that no replica finds another cluster or cloud credentials.
        environment = {"HOME": str(self.target.folder), "CHAOS_REPLICA": name}
        environment |= {"CHAOS_PART": self.target.name, **self.target.environment()}
        # Below the proxies: were those starved, every replica would lose its Lease and start again.
        command = ["nice", "-n", "4", sys.executable, "-m", "bench.chaos.replica", *arguments]
        return self._group.spawn(command, log, env=environment, cwd=ROOT)

    def _spawn(self, number: int) -> None:
        target, slot = self.target, self.slots[number]
        name = f"{target.name}-{len(self.replicas)}"
        arguments = [*target.arguments(), "--kubeconfig", str(slot.proxy.kubeconfig)]
        arguments += ["--lease", f"default/{target.name}"]
        arguments += ["--lease-duration", f"{self.lease_seconds}s"]
        if self.shards > 1:
            arguments += ["--shard", f"{number % self.shards}/{self.shards}"]
        log = target.folder / f"{name}.log"
        slot.replica = Replica(name, log, self._start(arguments, log, name))
        self.replicas.append(slot.replica)

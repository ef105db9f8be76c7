"""A campaign: its parts side by side on one control plane, and then the verdict on each."""

import asyncio
import json
import re
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from bench.chaos.admin import Admin
from bench.chaos.checker import Evidence, Finding, check
from bench.chaos.faults import Faults
from bench.chaos.fleet import Fleet
from bench.chaos.hooks import Composite, Decorator, Rolling
from bench.chaos.plan import BURST_SECONDS, OUTAGE, Part
from bench.chaos.record import API_SERVER_FLAGS, History, Record
from bench.chaos.targets import Buckets, Release, Sharded, Sweep
from bench.chaos.topics import Jobs, Topic
from bench.chaos.workload import Workload
from finis.testing import ControlPlane

TARGETS = {
    target.__name__.lower(): target
    for target in (Buckets, Sharded, Sweep, Release, Composite, Decorator, Rolling, Topic, Jobs)
}
# A part that falls behind waits, or its faults would pile up on replicas that never get to work.
_BURSTS_AT_ONCE = 3
_CHAINS_AT_LEAST = 20
_START_SECONDS = 300
# What a namespace has before the first life, and keeps.
_FIXTURES = ("kube-root-ca.crt", "google-cloud-key")


@dataclass(frozen=True)
class Settings:
    seed: int
    # The time over which the lives begin.
    seconds: float
    lease_seconds: int = 8
    # How long an object may take to settle or to go, whatever faults there are meanwhile.
    patience: float = 180
    ends_on_sigterm: bool = False


@dataclass(frozen=True)
class Result:
    part: str
    lives: int
    faults: dict[str, int]
    namespaces: int
    passes: int
    overtaken: int
    orphans: int
    # Those of them that had left something behind.
    needed: int
    findings: list[Finding]


def campaign(
    parts: list[Part], settings: Settings, folder: Path, progress: Callable[[str], None] = print
) -> list[Result]:
    """`folder` gets the logs of the plane, the replicas and the faults, and the record."""
    with ControlPlane(directory=folder / "plane", api_server_flags=API_SERVER_FLAGS) as plane:
        return asyncio.run(_campaign(plane, parts, settings, folder, progress))


async def _campaign(plane, parts, settings, folder, progress) -> list[Result]:
    record, plane_lock = Record(), asyncio.Lock()
    async with Admin(plane) as admin, asyncio.TaskGroup() as tasks:
        following = tasks.create_task(record.follow(plane))
        await record.watching.wait()
        runs = [_Run(part, settings, folder, plane, admin, record, plane_lock) for part in parts]
        async with AsyncExitStack() as stack:
            for run in runs:
                await run.target.open(stack, admin, record)
            crds = {crd["metadata"]["name"]: crd for run in runs for crd in run.target.crds()}
            for crd in crds.values():
                path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
                await admin.send("POST", path, crd)
            for run in runs:
                await run.install()
            # Or the garbage collector would take 30 s to notice the new kinds.
            plane.restart_controller_manager()
            if settings.ends_on_sigterm:
                asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, _end_early, runs)
            reporting = tasks.create_task(_report(runs, progress))
            drained = asyncio.Barrier(len(runs))
            async with asyncio.TaskGroup() as running:
                for run in runs:
                    running.create_task(run.run(drained))
            reporting.cancel()
            # Whatever was written before this is in the record once this is.
            await admin.send("POST", "/api/v1/namespaces", {"metadata": {"name": "end"}})
            await record.until(lambda: "end" in record.namespaces, "", _START_SECONDS)
            following.cancel()
            _save(record, folder / "record.jsonl")
            return [run.result() for run in runs]


class _Run:
    def __init__(self, part, settings, folder, plane, admin, record, plane_lock) -> None:
        self.part, self.target = part, TARGETS[part.target](part, folder)
        patience = part.patience or settings.patience
        self.workload = Workload(self.target, admin, record, patience)
        self.fleet = Fleet(plane, self.target, settings.lease_seconds)
        self.faults = Faults(plane, self.fleet, record, plane_lock)
        self.ending = False
        self._settings, self._admin, self._record = settings, admin, record
        self._plane_lock = plane_lock

    async def install(self) -> None:
        await self._admin.send("GET", self.target.path("default"), None)
        for path, manifest in self.target.installs():
            await self._admin.send("POST", path, manifest)
        await self.workload.new_namespace()

    async def run(self, drained: asyncio.Barrier) -> None:
        async with self.fleet.running(self.workload.on_write):
            if not await self._record.until(self._has_started, "", _START_SECONDS):
                raise RuntimeError(f"no replica has started: see {self.target.folder}")
            await self._bursts()
            await self._drain()
            self._orphans = [obj for obj, states in self._recorded().items() if "orphan" in states]
            self._needed = len(self.target.left_behind(self._orphans))
            # Parts that share a program share its orphans, so each counts its own first.
            await drained.wait()
            if self._orphans:
                async with self._plane_lock:
                    await self._clean_up_orphans(self._orphans)

    def _has_started(self) -> bool:
        return all(
            any(sign in slot.replica.log.read_text() for sign in (": started", "standing by"))
            for slot in self.fleet.slots
        )

    async def _bursts(self) -> None:
        bursts = self.part.bursts(self._settings.seed)
        room = asyncio.Semaphore(max(_CHAINS_AT_LEAST, _BURSTS_AT_ONCE * len(bursts[0].chains)))
        async with asyncio.TaskGroup() as tasks:
            for burst in bursts:
                if self.ending:
                    break
                due = time.monotonic() + self._settings.seconds / len(bursts)
                for chain in burst.chains:
                    await room.acquire()
                    living = tasks.create_task(self.workload.run(chain))
                    living.add_done_callback(lambda _: room.release())
                if burst.fault:
                    tasks.create_task(self.faults.inflict(burst.fault))
                if burst.deletes_namespace:
                    tasks.create_task(self.workload.delete_namespace(BURST_SECONDS))
                await asyncio.sleep(max(BURST_SECONDS, due - time.monotonic()))

    async def _drain(self) -> None:
        """Wait for children to go, holds to end and overtaken objects to be cleaned up."""
        workload = self.workload
        await self._record.until(
            lambda: not (self._remains() or self._unsettled()), "", workload.patience
        )
        workload.overdue += [(obj, "remains at the end") for obj in self._remains()]
        never = "is gone, and was neither cleaned up nor kept as an orphan"
        workload.overdue += [(obj, never) for obj in self._unsettled()]

    def _recorded(self) -> dict[History, set[str]]:
        states = defaultdict(set)
        for entry in self._record.entries():
            obj = self._record.objects[entry["uid"]]
            if obj.namespace in self.workload.namespaces:
                states[obj].add(entry["state"])
        return states

    def _unsettled(self) -> list[History]:
        """Those that `finis orphans` would clean up, though the controller has to by itself."""
        return [obj for obj, states in self._recorded().items() if obj.gone and states - {"orphan"}]

    async def _clean_up_orphans(self, orphans: list[History]) -> None:
        for namespace in {obj.namespace for obj in orphans}:
            # A cleanup may need a key that went with its namespace.
            await self.workload.furnish(namespace)
        await self.fleet.clean_up_orphans()
        await self._record.until(lambda: self._recorded().keys().isdisjoint(orphans), "", 10)
        stays = "is still an orphan after `finis orphans --clean-up`"
        self.workload.overdue += [(obj, stays) for obj in orphans if obj in self._recorded()]

    def _remains(self) -> list[History]:
        known = {obj for obj, _ in self.workload.overdue}
        return [
            obj
            for obj in self._record.objects.values()
            if not obj.gone
            and obj.namespace in self.workload.namespaces
            and (obj.name not in _FIXTURES or obj.last.finalizers)
            and known.isdisjoint([obj, *map(self._record.objects.get, obj.owners)])
        ]

    def _evidence(self) -> Evidence:
        workload, replicas = self.workload, self.fleet.replicas
        return Evidence(
            self._record,
            self.target.finalizer,
            workload.objects,
            self.target.left_behind(workload.objects),
            workload.parents,
            workload.released,
            workload.dropped,
            workload.overdue,
            sorted(began for replica in replicas for began in replica.passes()),
            self.target.place_of,
        )

    def result(self) -> Result:
        evidence = self._evidence()
        findings = check(evidence)
        for log in sorted(self.target.folder.glob("*.log")):
            # A handler's own exception is logged with one, and an outage causes those.
            text = log.read_text()
            expected = re.findall(rf"(?m)^\s*OSError: {OUTAGE}", text)
            if text.count("Traceback (most recent call last)") > len(expected):
                findings.append(Finding("traceback", f"in {log}"))
        return Result(
            self.part.name,
            sum(bool(obj.gone) for obj in evidence.objects),
            dict(self.faults.struck),
            len(self.workload.namespaces) - 1,
            len(evidence.passes),
            sum(obj.overtook(evidence.finalizer) for obj in evidence.objects),
            len(self._orphans),
            self._needed,
            findings,
        )


def _end_early(runs: list[_Run]) -> None:
    """Begin no more bursts. What is under way ends, and is judged."""
    for run in runs:
        run.ending = True


async def _report(runs: list[_Run], progress: Callable[[str], None]) -> None:
    began = time.monotonic()
    while True:
        await asyncio.sleep(30)
        objects = [obj for run in runs for obj in run.workload.objects]
        ended = sum(bool(obj.gone) for obj in objects)
        faults = sum(run.faults.struck.total() for run in runs)
        progress(
            f"{time.monotonic() - began:4.0f} s: {ended} lives ended, "
            f"{len(objects) - ended} under way, {faults} faults"
        )


def _save(record: Record, path: Path) -> None:
    with path.open("w") as file:
        for obj in record.objects.values():
            line = {"object": str(obj), "states": obj.states, "gone": obj.gone, "last": obj.body}
            print(json.dumps(line), file=file)
        for name, renewals in record.leases.items():
            print(json.dumps({"lease": name, "renewals": renewals}), file=file)

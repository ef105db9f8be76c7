"""The life-cycle job: N objects each get a finalizer, a file, a child and a status, then go.

    python -m bench.lifecycle [--objects 1000] [--operators floor finis] [--realistic]
                              [--job life|restart|race|rounds]

`life` deletes once all are ready. `restart` starts the operator anew over ready objects. For these
two the operators run at the same time, since a machine's speed drifts. `race` sends each object a
plain DELETE within moments of its creation and counts the files left. `rounds` lives 20 times in
one process, and prints its memory after each. A `--realistic` object has a spec of 4 KiB, and a
Deployment, a Service and a Secret as children.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import finis
from bench.measured import Measured
from finis.kinds import ConfigMap, Deployment, Secret, Service
from finis.testing import ControlPlane
from tests.support import install_crd, new_namespace, until

Thing = finis.Kind("bench.finis.test/v1", "Thing")
OPERATORS = {
    "floor": ["floor.py"],
    "watching": ["floor.py", "watching"],
    "finis": ["with_finis.py"],
    "kopf": ["with_kopf.py"],
}
LIMIT = 1800
LARGE_SPEC = {"settings": {f"SETTING_{number:02}": f"{number:048}" for number in range(64)}}


class Job:
    def __init__(self, plane, kube, name, store, realistic):
        self.plane, self.kube, self.name, self.store = plane, kube, name, store
        self.realistic = realistic
        self.child_kinds = [Deployment, Service, Secret] if realistic else [ConfigMap]
        self.alive, self.ready, self.held = set(), set(), set()

    def start(self):
        env = {"STORE": self.store, "REALISTIC": "yes" if self.realistic else ""}
        self.operator = Measured(
            self.plane, self.kube.namespace, *OPERATORS[self.name], peer=self.name == "kopf", **env
        )
        return self.operator

    async def observe(self):
        async for change in self.kube.watch(Thing):
            thing = change.object
            if thing.finalizers:
                self.held.add(thing.uid)
            if change.type == "DELETED":
                self.alive.discard(thing.name)
                self.ready.discard(thing.name)
            elif thing.status.get("file"):
                self.ready.add(thing.name)

    async def create(self, name):
        self.alive.add(name)
        head = {"apiVersion": Thing.api_version, "kind": Thing.kind}
        spec = LARGE_SPEC if self.realistic else {"size": 1}
        await self.kube.create({**head, "metadata": {"name": name}, "spec": spec})

    async def delete(self, name):
        """As kubectl does it: with no precondition."""
        path = f"/apis/{Thing.api_version}/namespaces/{self.kube.namespace}/things/{name}"
        await self.kube._api.transport.request("DELETE", path, what="delete", repeatable=False)

    async def converge(self, objects):
        names = [f"t{number}" for number in range(objects)]
        await asyncio.gather(*map(self.create, names))
        await until(lambda: len(self.ready) == objects, timeout=LIMIT)
        assert len(self.files()) == objects
        return names

    async def life(self, objects):
        names = await self.converge(objects)
        await asyncio.gather(*map(self.delete, names))
        await self.all_gone()
        assert not self.files()

    async def race(self, objects):
        chance, names = random.Random(7), iter(range(objects))

        async def one_after_another():
            for number in names:
                await self.create(f"t{number}")
                await asyncio.sleep(chance.random() * 0.1)
                await self.delete(f"t{number}")

        await asyncio.gather(*(one_after_another() for _ in range(8)))
        await self.all_gone()
        # Nothing in the cluster says when an operator is done with an object that is gone.
        await asyncio.sleep(5)

    async def all_gone(self):
        async def no_children():
            lists = [await self.kube.list(kind, metadata_only=True) for kind in self.child_kinds]
            return not any(child.owners for children in lists for child in children)

        await until(lambda: not self.alive, timeout=LIMIT)
        await until(no_children, timeout=LIMIT)

    def files(self):
        return list(self.store.iterdir())


@asynccontextmanager
async def started(plane, name, realistic=False):
    """A job whose operator has seen one object through its life."""
    async with finis.connect(plane.kubeconfig, namespace=new_namespace(plane, name)) as kube:
        with tempfile.TemporaryDirectory() as store:
            job = Job(plane, kube, name, Path(store), realistic)
            with job.start():
                observer = asyncio.create_task(job.observe())
                await job.life(1)
                job.held.clear()
                yield job
                observer.cancel()


def requests_since(plane, position, operator):
    """By position in the file: parsed whole, the log of a long run takes gigabytes."""
    with (plane.directory / "audit.log").open("rb") as lines:
        lines.seek(position)
        mark = f'"username":"{operator.user}"'.encode()
        entries = (json.loads(line) for line in lines if mark in line and line.endswith(b"\n"))
        return [(entry["verb"], entry.get("objectRef", {})) for entry in entries]


def log_position(plane):
    return (plane.directory / "audit.log").stat().st_size


async def together(job, plane, names, objects, realistic=False):
    """`life` or `restart` for several operators at once: each one's figures, by its name."""
    ready = asyncio.Barrier(len(names))
    results = await asyncio.gather(*(job(plane, name, objects, realistic, ready) for name in names))
    return dict(zip(names, results, strict=True))


async def life(plane, name, objects, realistic=False, ready=None):
    async with started(plane, name, realistic) as job:
        if ready:
            await ready.wait()
        operator, skipped = job.operator, log_position(plane)
        at_start, began = operator.cpu_seconds(), time.monotonic()
        await job.life(objects)
        seconds, cpu, peak = time.monotonic() - began, operator.cpu_seconds(), operator.mebibytes()
    verbs = [verb for verb, _ in requests_since(plane, skipped, operator)]
    assert len(verbs) >= objects, "the audit log has lost requests"
    reads = sum(verb in ("get", "list") for verb in verbs)
    return {
        "cpu_s": round(cpu, 2),
        "cpu_ms_per_object": round((cpu - at_start) / objects * 1000, 2),
        "peak_mib": round(peak, 1),
        "writes_per_object": round((len(verbs) - reads - verbs.count("watch")) / objects, 3),
        "reads_per_object": round(reads / objects, 3),
        "wall_s": round(seconds, 1),
    }


async def restart(plane, name, objects, realistic=False, ready=None):
    async with started(plane, name, realistic) as job:
        names = set(await job.converge(objects))
        await asyncio.to_thread(job.operator.terminate)
        if ready:
            await ready.wait()
        skipped = log_position(plane)
        with job.start() as operator:
            # Its pass comes after the list. The rest is done when the CPU time stands still.
            await job.create("last")
            await until(lambda: "last" in job.ready, timeout=LIMIT)
            before = 0
            while (cpu := operator.cpu_seconds()) - before > 0.03:
                before = cpu
                await asyncio.sleep(2)
            peak = operator.mebibytes()
    written = [
        target.get("name")
        for verb, target in requests_since(plane, skipped, operator)
        if verb not in ("get", "list", "watch")
    ]
    assert "last" in written, "the audit log has lost requests"
    return {
        "cpu_s": round(cpu, 2),
        "peak_mib": round(peak, 1),
        "writes_to_them": sum(name in names for name in written),
    }


async def race(plane, name, objects):
    async with started(plane, name) as job:
        await job.race(objects)
        return {"held": len(job.held), "leaked": len(job.files())}


async def rounds(plane, name, objects):
    async with started(plane, name) as job:
        sizes = []
        for _ in range(20):
            await job.life(objects)
            sizes.append(round(job.operator.mebibytes("VmRSS"), 1))
        return {"mib_after_each_round": sizes}


def new_plane():
    """Together the jobs pass the server's limit on requests at once, and the floors never retry."""
    unlimited = ["--max-mutating-requests-inflight=0", "--max-requests-inflight=0"]
    return ControlPlane(audit=True, api_server_flags=unlimited)


def prepare(plane):
    install_crd(plane, Thing.api_version, Thing.kind, collected=True)


def main():
    jobs = {job.__name__: job for job in (life, restart, race, rounds)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=1000)
    parser.add_argument("--operators", nargs="+", choices=OPERATORS)
    parser.add_argument("--realistic", action="store_true")
    parser.add_argument("--job", choices=jobs, default="life")
    options = parser.parse_args()
    job = jobs[options.job]
    # The floors cannot tell an object that they have seen before from a new one.
    names = options.operators or (["finis", "kopf"] if job is restart else list(OPERATORS))
    with new_plane() as plane:
        prepare(plane)
        if job in (life, restart):
            results = asyncio.run(together(job, plane, names, options.objects, options.realistic))
        else:
            results = {name: asyncio.run(job(plane, name, options.objects)) for name in names}
    for name, figures in results.items():
        print(name, figures)


if __name__ == "__main__":
    main()

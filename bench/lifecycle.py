"""The life-cycle job: N objects each get a finalizer, a file, a child and a status, then go.

    python -m bench.lifecycle [--objects 1000] [--operators floor finis] [--job life|race|rounds]

`life` deletes once all are ready. `race` sends each a plain DELETE within moments of its creation
and counts the files left. `rounds` lives 20 times in one process, and prints its memory after each.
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
from finis.kinds import ConfigMap
from finis.testing import ControlPlane
from tests.support import install_crd, new_namespace, until

Thing = finis.Kind("bench.finis.test/v1", "Thing")
OPERATORS = {"floor": "floor.py", "finis": "with_finis.py", "kopf": "with_kopf.py"}
LIMIT = 1800


class Job:
    def __init__(self, kube, operator, store):
        self.kube, self.operator, self.store = kube, operator, store
        self.alive, self.ready, self.held = set(), set(), set()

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
        await self.kube.create({**head, "metadata": {"name": name}, "spec": {"size": 1}})

    async def delete(self, name):
        """As kubectl does it: with no precondition."""
        path = f"/apis/{Thing.api_version}/namespaces/{self.kube.namespace}/things/{name}"
        await self.kube._api.transport.request("DELETE", path, what="delete", repeatable=False)

    async def life(self, objects):
        names = [f"t{number}" for number in range(objects)]
        await asyncio.gather(*map(self.create, names))
        await until(lambda: len(self.ready) == objects, timeout=LIMIT)
        assert len(self.files()) == objects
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
            return len(await self.kube.list(ConfigMap, metadata_only=True)) == 1

        await until(lambda: not self.alive, timeout=LIMIT)
        await until(no_children, timeout=LIMIT)

    def files(self):
        return list(self.store.iterdir())


@asynccontextmanager
async def started(plane, name):
    """A job whose operator has seen one object through its life."""
    namespace = new_namespace(plane, name)
    async with finis.connect(plane.kubeconfig, namespace=namespace) as kube:
        with (
            tempfile.TemporaryDirectory() as store,
            Measured(
                plane, namespace, OPERATORS[name], peer=name == "kopf", STORE=store
            ) as process,
        ):
            job = Job(kube, process, Path(store))
            observer = asyncio.create_task(job.observe())
            await job.life(1)
            job.held.clear()
            yield job
            observer.cancel()


async def life(plane, name, objects):
    async with started(plane, name) as job:
        # By position in the file: parsed whole, the log of a long run takes gigabytes.
        operator, log = job.operator, plane.directory / "audit.log"
        skipped = log.stat().st_size
        at_start, began = operator.cpu_seconds(), time.monotonic()
        await job.life(objects)
        seconds, cpu, peak = time.monotonic() - began, operator.cpu_seconds(), operator.mebibytes()
    with log.open("rb") as lines:
        lines.seek(skipped)
        mark = f'"username":"{operator.user}"'.encode()
        verbs = [json.loads(line)["verb"] for line in lines if mark in line]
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


def prepare(plane):
    install_crd(plane, Thing.api_version, Thing.kind, collected=True)


def main():
    jobs = {job.__name__: job for job in (life, race, rounds)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=1000)
    parser.add_argument("--operators", nargs="+", choices=OPERATORS, default=list(OPERATORS))
    parser.add_argument("--job", choices=jobs, default="life")
    options = parser.parse_args()
    with ControlPlane(audit=True) as plane:
        prepare(plane)
        for name in options.operators:
            print(name, asyncio.run(jobs[options.job](plane, name, options.objects)), flush=True)


if __name__ == "__main__":
    main()

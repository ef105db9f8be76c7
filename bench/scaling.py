"""Whether ten times the work costs at most twelve times the CPU.

    python -m bench.scaling [--size 200] [--jobs gets adoptions once lists]

The first three jobs are one handler that makes so many calls. In `lists`, so many objects each list
by a label of their own. The operator's CPU is counted from just before the objects to read are
created until every handler is done, so its start does not flatter the ratio. It exits 1 above 12.
"""

import argparse
import asyncio
import sys
from pathlib import Path

import finis
from bench.measured import Measured
from finis.testing import ControlPlane
from tests.support import install_crd, new_namespace

Task = finis.Kind("bench.finis.test/v1", "Task")
JOBS = ("gets", "adoptions", "once", "lists")
MOST = 12


def cpu_seconds(operator):
    """In nanoseconds at the source: the small runs take only a few ticks of the process clock."""
    threads = Path(f"/proc/{operator.process.pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


async def serve(kube, job, prefix, size):
    tasks = {f"{prefix}{n}": 1 for n in range(size)} if job == "lists" else {prefix: size}

    def inputs():
        for task, calls in tasks.items() if job != "once" else ():
            labels = {"app": "bench", "task": task}
            for number in range(calls):
                metadata = {"name": f"{task}-{number}", "labels": labels}
                yield {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}

    await asyncio.gather(*map(kube.create, inputs()))
    head = {"apiVersion": Task.api_version, "kind": Task.kind}
    await asyncio.gather(
        *(
            kube.create({**head, "metadata": {"name": name}, "spec": {"calls": calls}})
            for name, calls in tasks.items()
        )
    )
    async with asyncio.timeout(900):
        async for change in kube.watch(Task):
            status = change.object.status
            if status.get("done") and "observedGeneration" in status:
                tasks.pop(change.object.name, None)
            if not tasks:
                return


async def measure(plane, job, size):
    namespace = new_namespace(plane, job)
    async with finis.connect(plane.kubeconfig, namespace=namespace) as kube:
        with Measured(plane, namespace, "scaling.py", JOB=job) as operator:
            await serve(kube, job, "warm", 1)
            before = cpu_seconds(operator)
            await serve(kube, job, "task", size)
            return cpu_seconds(operator) - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=200)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    options, ratios = parser.parse_args(), []
    with ControlPlane() as plane:
        install_crd(plane, Task.api_version, Task.kind)
        for job in options.jobs:
            sizes = (options.size, options.size * 10)
            few, many = (asyncio.run(measure(plane, job, size)) for size in sizes)
            ratios.append(many / few)
            print(
                f"{job}: {few:.2f} CPU s for {sizes[0]}, {many:.2f} for {sizes[1]}: "
                f"{ratios[-1]:.1f} times",
                flush=True,
            )
    return int(max(ratios) > MOST)


if __name__ == "__main__":
    sys.exit(main())

"""What `finis audit` costs as objects multiply: peak memory and CPU time.

python -m bench.audit [--kinds 100] [--objects 100000] [--plane DIR]

Every object has a finalizer that nobody releases and every second one an owner of its own, so the
audit has to keep and print a reference to each. It fails if memory passes 200 MiB, or if ten times
the objects take more than 12 times the CPU.
"""

import argparse
import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile

import finis
from bench.stuck import GROUP, NAMESPACES, create, definition, thing
from finis._kube.concurrency import each
from finis.testing import ControlPlane
from tests.support.command import FINIS


async def populate(plane, kinds, numbers):
    async with finis.connect(plane.kubeconfig, request_timeout=120) as kube:

        async def pair(which):
            owner = await kube.create({**thing(*which), "spec": {}})
            child = {**thing(*which), "spec": {}}
            reference = {"apiVersion": owner.kind.api_version, "kind": owner.kind.kind}
            child["metadata"]["ownerReferences"] = [
                {**reference, "name": owner.name, "uid": owner.uid}
            ]
            child["metadata"]["name"] += "-child"
            await kube.create(child)

        await each(((k, n) for n in numbers for k in range(kinds)), pair, workers=16)


def measure(plane, objects):
    command = [FINIS, "audit", "-o", "json", f"--kubeconfig={plane.kubeconfig}"]
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen([*command, "--request-timeout=5m"], stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        found = sum(line.startswith(f'    {{"apiVersion": "{GROUP}'.encode()) for line in output)
    memory = usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    seconds = usage.ru_utime + usage.ru_stime
    print(f"| {objects:,} | {found:,} | {memory:.0f} MiB | {seconds:.1f} s |", flush=True)
    assert (status, found) == (0, objects)
    assert memory < 200
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", type=int, default=100)
    parser.add_argument("--objects", type=int, default=100_000)
    parser.add_argument("--plane", help="the folder of the kubeconfig of a fresh `finis plane up`")
    arguments = parser.parse_args()
    kinds, pairs = arguments.kinds, arguments.objects // arguments.kinds // 2
    few = pairs // 10
    with contextlib.ExitStack() as stack:
        if arguments.plane:
            plane = ControlPlane._attach(arguments.plane)
        else:
            plane = stack.enter_context(ControlPlane())
        head = {"apiVersion": "v1", "kind": "Namespace"}
        asyncio.run(create(plane, ({**head, "metadata": {"name": n}} for n in NAMESPACES)))
        asyncio.run(create(plane, map(definition, range(kinds))))
        # These wait for each kind to be served.
        asyncio.run(create(plane, (thing(kind, -1) for kind in range(kinds))))
        print("| objects | found | peak memory | CPU time |\n|---|---|---|---|")
        asyncio.run(populate(plane, kinds, range(few)))
        small = measure(plane, (2 * few + 1) * kinds)
        asyncio.run(populate(plane, kinds, range(few, pairs)))
        assert measure(plane, (2 * pairs + 1) * kinds) <= 12 * small


if __name__ == "__main__":
    main()

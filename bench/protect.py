"""What `finis protect` costs the deletes that it does not refuse.

python -m bench.protect [--protected 1000] [--deletes 200] [--rounds 5] [--plane DIR]

It fails if deleting unprotected objects takes more than 1.2 times as long as with no policy.
"""

import argparse
import asyncio
import contextlib
import statistics
import time

import finis
from finis._kube.concurrency import each
from finis._protect.probe import RELOAD_SECONDS
from finis.testing import ControlPlane
from tests.support import new_namespace, unique

REASON = "the only copy of this customer's settings"


async def make(kube, count):
    head = {"apiVersion": "v1", "kind": "ConfigMap", "data": {"key": "value"}}
    manifests = [{**head, "metadata": {"name": unique("config")}} for _ in range(count)]
    return await each(manifests, kube.create, workers=8)


async def time_deletes(kube, count):
    """The median time of one delete, one after another, beside the protected objects."""
    times = []
    for obj in await make(kube, count):
        began = time.perf_counter()
        await kube.delete(obj)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


async def measure(plane, protected, deletes, rounds):
    async with finis.connect(plane.kubeconfig, namespace=new_namespace(plane)) as kube:
        kept = await make(kube, protected)
        bare, guarded, setups = [], [], []
        for _ in range(rounds):
            bare.append(await time_deletes(kube, deletes))
            began = time.perf_counter()
            await kube.protect(*kept, reason=REASON, install=True)
            setups.append(time.perf_counter() - began)
            guarded.append(await time_deletes(kube, deletes))
            with contextlib.suppress(finis.Forbidden):
                await kube.delete(kept[-1])
                raise AssertionError("a protected object was deleted")
            await kube.unprotect(uninstall=True)
            await asyncio.sleep(RELOAD_SECONDS)
    ratios = [with_ / without for with_, without in zip(guarded, bare, strict=True)]
    ratio = statistics.median(ratios)
    print("| protected | a delete without | with the policy | ratio | to protect them all |")
    print("|---|---|---|---|---|")
    print(
        f"| {protected:,} | {statistics.median(bare) * 1000:.2f} ms "
        f"| {statistics.median(guarded) * 1000:.2f} ms "
        f"| {ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
        f"| {statistics.median(setups):.1f} s |"
    )
    assert ratio <= 1.2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--protected", type=int, default=1000)
    parser.add_argument("--deletes", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--plane", help="the folder of the kubeconfig that `finis plane up` printed"
    )
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        if arguments.plane:
            plane = ControlPlane._attach(arguments.plane)
        else:
            plane = stack.enter_context(ControlPlane())
        asyncio.run(measure(plane, arguments.protected, arguments.deletes, arguments.rounds))


if __name__ == "__main__":
    main()

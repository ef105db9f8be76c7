"""What `finis stuck` costs as objects multiply, and `finis why` against `kubectl describe`.

python bench/stuck.py [--kinds 100] [--objects 20000] [--rounds 9] [--only-why] [--plane DIR]

It fails if memory passes 200 MiB, if ten times the objects take more than a request for each page
that was added, or if `why` takes more than four times as long as `kubectl describe`.
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import finis
from finis.kinds import CustomResourceDefinition, Namespace
from finis.testing import ControlPlane, FaultProxy

GROUP = "bench.example.com"
NAMESPACES = [f"bench-{number}" for number in range(5)]
PAGE = 500


def definition(number):
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "subresources": {"status": {}}}
    return {
        "apiVersion": CustomResourceDefinition.api_version,
        "kind": CustomResourceDefinition.kind,
        "metadata": {"name": f"thing{number}s.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": f"Thing{number}", "plural": f"thing{number}s"},
            "versions": [{**version, "schema": {"openAPIV3Schema": schema}}],
        },
    }


def thing(kind, number):
    metadata = {
        "name": f"thing-{number}",
        "namespace": NAMESPACES[number % len(NAMESPACES)],
        "labels": {"first": str(number < 10).lower()},
        "finalizers": [f"{GROUP}/cleanup"],
    }
    head = {"apiVersion": f"{GROUP}/v1", "kind": f"Thing{kind}"}
    return {**head, "metadata": metadata, "spec": {"payload": "x" * 1000}}


async def create(plane, manifests):
    async def worker(kube):
        for manifest in manifests:
            while True:
                # A new CRD takes a moment to be served.
                with contextlib.suppress(finis.NotServed):
                    await kube.create(manifest)
                    break
                await asyncio.sleep(0.5)

    options = {"field_manager": "thing-operator", "request_timeout": 120}
    async with finis.connect(plane.kubeconfig, **options) as kube, asyncio.TaskGroup() as workers:
        for _ in range(16):
            workers.create_task(worker(kube))


def delete(plane, kinds, query=""):
    for kind in range(kinds):
        for namespace in NAMESPACES:
            plane.request("DELETE", f"/apis/{GROUP}/v1/namespaces/{namespace}/thing{kind}s{query}")


def measure(plane, objects, expected):
    command = [Path(sys.executable).with_name("finis"), "stuck", "--older-than=0s", "-o", "json"]
    with FaultProxy(plane.kubeconfig) as proxy, tempfile.TemporaryFile() as output:
        process = subprocess.Popen([*command, f"--kubeconfig={proxy.kubeconfig}"], stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        requests = proxy.count()
        output.seek(0)
        found = sum(f'"finalizer": "{GROUP}/cleanup"'.encode() in line for line in output)
    memory = usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    seconds = usage.ru_utime + usage.ru_stime
    print(
        f"| {objects:,} | {found:,} | {requests} | {memory:.0f} MiB | {seconds:.1f} s |", flush=True
    )
    assert (status, found) == (0, expected)
    assert memory < 200
    return requests


def against_kubectl(plane, rounds):
    """The two take turns, so that a busy machine slows both. The first round warms the caches."""
    programs = [Path(sys.executable).with_name("finis"), "why"], ["kubectl", "describe"]
    home, operator = f"--namespace={NAMESPACES[0]}", "thing0-operator"
    resources = f"thing0s.{GROUP},thing0s.{GROUP}/status,pods,services,secrets,configmaps"
    plane.kubectl("create", "deployment", operator, home, "--image=example.com/operator")
    plane.kubectl("create", "role", operator, home, "--verb=*", f"--resource={resources}")
    account = f"--serviceaccount={NAMESPACES[0]}:default"
    plane.kubectl("create", "rolebinding", operator, home, f"--role={operator}", account)
    targets = {
        "held, and its operator is found": [f"thing0s.{GROUP}/thing-0", "-n", NAMESPACES[0]],
        "held, and nothing shows by whom": [f"thing1s.{GROUP}/thing-0", "-n", NAMESPACES[0]],
        "not being deleted": ["serviceaccount/default", "-n", NAMESPACES[0]],
    }
    print("| object | finis why | kubectl describe | ratio |\n|---|---|---|---|")
    ratios = []
    for name, target in targets.items():
        times = [], []
        for _ in range(rounds + 1):
            for program, taken in zip(programs, times, strict=True):
                start = time.perf_counter()
                command = [*program, *target]
                subprocess.run(command, env=plane.environment(), check=True, capture_output=True)
                taken.append(time.perf_counter() - start)
        ours, theirs = (statistics.median(taken[1:]) for taken in times)
        ratios.append(ours / theirs)
        print(f"| {name} | {ours:.2f} s | {theirs:.2f} s | {ratios[-1]:.1f} |", flush=True)
    return max(ratios)


def scale(plane, kinds, few, each):
    print("| objects | stuck | requests | peak memory | CPU time |\n|---|---|---|---|---|")
    fewest = measure(plane, few * kinds, 10 * kinds)
    asyncio.run(create(plane, (thing(k, n) for n in range(few, each) for k in range(kinds))))
    # A kind is listed at most twice: its metadata, and its conditions if some are stuck.
    allowed = fewest + 2 * kinds * (each // PAGE)
    assert measure(plane, each * kinds, 10 * kinds) <= allowed
    delete(plane, kinds)
    assert measure(plane, each * kinds, each * kinds) <= allowed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", type=int, default=100)
    parser.add_argument("--objects", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only-why", action="store_true")
    parser.add_argument(
        "--plane", help="the directory of a fresh `finis plane up`, to leave running"
    )
    arguments = parser.parse_args()
    kinds, each = arguments.kinds, arguments.objects // arguments.kinds
    with contextlib.ExitStack() as stack:
        if arguments.plane:
            plane = ControlPlane._attach(arguments.plane)
        else:
            plane = stack.enter_context(ControlPlane())
        head = {"apiVersion": Namespace.api_version, "kind": Namespace.kind}
        asyncio.run(create(plane, ({**head, "metadata": {"name": n}} for n in NAMESPACES)))
        asyncio.run(create(plane, map(definition, range(kinds))))
        few = max(each // 10, 10)
        asyncio.run(create(plane, (thing(k, n) for n in range(few) for k in range(kinds))))
        delete(plane, kinds, "?labelSelector=first%3Dtrue")
        ratio = against_kubectl(plane, arguments.rounds)
        if not arguments.only_why:
            scale(plane, kinds, few, each)
        assert ratio <= 4, f"why takes {ratio:.1f} times as long as kubectl describe"


if __name__ == "__main__":
    main()

"""What `finis delete` costs: beside a bare deleter and kubectl, and as its plan grows.

    python -m bench.delete [many] [one] [plan] [--objects 1000] [--rounds 5] [--scale 1]

Each command is a process of its own, measured from start to end, and those that are compared take
turns. The script exits 1 if a figure misses its target.

many  deletes plain objects. The bare deleter lists, sends 32 DELETEs at a time, and watches until
      all have gone. It checks nothing, and looks for no dependents.
one   deletes one ConfigMap on a cluster of 100 custom kinds. kubectl has its discovery cache.
plan  makes dry runs for namespaces of two sizes, ten times apart: in objects with a finalizer, in
      workloads, and in the number of namespaces. `--scale 0.1` makes each a tenth as large.
"""

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import finis
from finis._kube.concurrency import each
from finis.testing import ControlPlane, FaultProxy
from tests.deletion.scene import config_map, deployment, manifest
from tests.support import install_crd

BARE = """
import asyncio, json, os, ssl, sys, aiohttp

async def main(url, ca_file):
    connector = aiohttp.TCPConnector(limit=32, ssl=ssl.create_default_context(cafile=ca_file))
    headers = {"Authorization": "Bearer " + os.environ["TOKEN"]}
    async with aiohttp.ClientSession(connector=connector, headers=headers) as http:
        listed = await (await http.get(url, params={"labelSelector": "bench"})).json()
        left = {item["metadata"]["name"] for item in listed["items"]}

        async def delete(name):
            reply = await http.delete(f"{url}/{name}", json={"propagationPolicy": "Background"})
            reply.raise_for_status()
            if (await reply.json())["kind"] == "Status":
                left.discard(name)

        await asyncio.gather(*map(delete, list(left)))
        if left:
            since = listed["metadata"]["resourceVersion"]
            events = await http.get(url, params={"watch": "true", "resourceVersion": since})
            while left:
                event = json.loads(await events.content.readline())
                if event["type"] == "DELETED":
                    left.discard(event["object"]["metadata"]["name"])

asyncio.run(main(*sys.argv[1:]))
"""
FINIS = Path(sys.executable).with_name("finis")
WIDGET = finis.Kind("bench.finis.test/v1", "Widget")
CASES = {
    "custom objects": (WIDGET, "apis/bench.finis.test/v1", "widgets"),
    "ConfigMaps": (finis.kinds.ConfigMap, "api/v1", "configmaps"),
}


def verdict(text, figure, target):
    print(f"{text}: {figure:.2f}, at most {target}" + " MISSED" * (figure > target), flush=True)
    return figure <= target


def create(plane, manifests):
    async def run():
        async with finis.connect(plane.kubeconfig, field_manager="widgets") as kube:
            await each(manifests, kube.create, workers=16)

    asyncio.run(run())


def usage(plane, *command):
    """The seconds, CPU seconds and peak MiB of one process."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    started = time.perf_counter()
    process = subprocess.Popen(command, env=plane.environment() | {"TOKEN": plane.token}, **quiet)
    _, status, used = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, f"{command} failed"
    return time.perf_counter() - started, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024


def race(plane, kind, number, commands, rounds):
    """The median seconds in which each command deletes that many new objects."""
    labels = {"labels": {"bench": ""}}
    times = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            head = (kind.api_version, kind.kind)
            create(plane, [manifest(*head, f"o{n}", metadata=labels) for n in range(number)])
            times[name].append(usage(plane, *command)[0])
            assert not plane.kubectl("get", kind.kind, "-l", "bench"), "it returned early"
    for name, seconds in times.items():
        print(f"  {name:8}", *(f"{one:.2f}" for one in seconds), flush=True)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def many(plane, options):
    for case, (kind, prefix, plural) in CASES.items():
        url = f"{plane.server}/{prefix}/namespaces/default/{plural}"
        commands = {
            "bare": [sys.executable, "-c", BARE, url, plane.ca_file],
            "finis": [FINIS, "delete", plural, "-l", "bench"],
        }
        took = race(plane, kind, options.objects, commands, options.rounds)
        yield verdict(f"{options.objects} {case}, to bare", took["finis"] / took["bare"], 1.2)


def one(plane, options):
    for number in range(99):
        install_crd(plane, f"g{number}.finis.test/v1", f"Thing{number}", collected=number == 98)
    tools = {"kubectl": plane.binaries / "kubectl", "finis": FINIS}
    commands = {name: [tool, "delete", "configmap", "o0"] for name, tool in tools.items()}
    took = race(plane, finis.kinds.ConfigMap, 1, commands, options.rounds * 3)
    yield verdict("one ConfigMap, to kubectl", took["finis"] / took["kubectl"], 3)


def plan(plane, options):
    def widget(number):
        spec = {"secretRef": {"name": f"s{number}"}}
        return manifest(WIDGET.api_version, WIDGET.kind, f"w{number}", held=True, spec=spec)

    def workload(number):
        body = deployment(f"d{number}")
        body["spec"]["paused"] = True
        return body

    def filled(name, spaces, contents):
        names = [f"{name}-{number}" for number in range(spaces)]
        create(plane, [manifest("v1", "Namespace", space) for space in names])
        placed = [
            {**body, "metadata": {**body["metadata"], "namespace": space}}
            for space in names
            for body in contents
        ]
        create(plane, placed)
        return [FINIS, "delete", "namespace", *names, "--dry-run", "-o", "json"]

    def measured(command):
        return min((usage(plane, *command) for _ in range(2)), key=lambda figures: figures[1])

    # Each grows on a cluster that holds nothing larger, since a plan reads all of it.
    shapes = {
        "namespaces": (20, lambda n: (n, [widget(0), workload(0), config_map("c")])),
        "workloads": (100, lambda n: (1, [*map(workload, range(n)), *map(widget, range(n))])),
        "objects": (2000, lambda n: (1, [workload(0), *map(widget, range(n))])),
    }
    for name, (size, shape) in shapes.items():
        size = round(size * options.scale)
        _, small, _ = measured(filled(f"few-{name}", *shape(size)))
        command = filled(f"many-{name}", *shape(size * 10))
        _, large, mebibytes = measured(command)
        print(f"  {size} and {size * 10} {name}: {small:.2f} and {large:.2f} s of CPU")
        yield verdict(f"ten times the {name}, CPU", large / small, 12)
        if name == "objects":
            yield verdict(f"planning {size * 10} objects, MiB", mebibytes, 200)
        if name == "namespaces":
            with FaultProxy(plane.kubeconfig) as proxy:
                usage(plane, *command, "--kubeconfig", proxy.kubeconfig)
                lists = (r for r in proxy.requests(verb="list") if "continue" not in r.query)
                kind, most = Counter(request.resource for request in lists).most_common(1)[0]
            # One of metadata, one of specs, and one for the lookup of controllers.
            yield verdict(f"lists of one kind ({kind}) for {size * 10} namespaces", most, 3)


def main():
    jobs = {job.__name__: job for job in (many, one, plan)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    parser.add_argument("--objects", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1)
    options = parser.parse_args()
    met = []
    for name in options.jobs:
        with ControlPlane() as plane:
            install_crd(plane, WIDGET.api_version, WIDGET.kind, collected=True)
            met += jobs[name](plane, options)
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())

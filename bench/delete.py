"""Deleting many objects and waiting for them: `finis delete` beside a bare concurrent deleter.

    python bench/delete.py [--objects 1000] [--rounds 5]

Each is a process of its own, timed from start to end. The bare one lists, sends 32 DELETEs at a
time with the policy that finis chooses, and watches until all have gone. It checks nothing, and
looks for no dependents. The script exits 1 if a ratio of medians is over 1.5. kubectl runs once, at
the end: it paces itself, so its time is long and hardly varies.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import time
from pathlib import Path

import finis
from finis.testing import ControlPlane

BARE = """
import asyncio, json, os, ssl, sys, aiohttp

async def main(url, ca_file, policy):
    connector = aiohttp.TCPConnector(limit=32, ssl=ssl.create_default_context(cafile=ca_file))
    headers = {"Authorization": "Bearer " + os.environ["TOKEN"]}
    async with aiohttp.ClientSession(connector=connector, headers=headers) as http:
        listed = await (await http.get(url, params={"labelSelector": "bench"})).json()
        left = {item["metadata"]["name"] for item in listed["items"]}

        async def delete(name):
            reply = await http.delete(f"{url}/{name}", json={"propagationPolicy": policy})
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
WIDGET = finis.Kind("bench.finis.test/v1", "Widget")
CASES = {
    "custom objects": (WIDGET, "apis/bench.finis.test/v1", "widgets", "Background"),
    "ConfigMaps": (finis.kinds.ConfigMap, "api/v1", "configmaps", "Foreground"),
}
SCHEMA = {"openAPIV3Schema": {"type": "object"}}
CRD = {
    "metadata": {"name": "widgets.bench.finis.test"},
    "spec": {
        "group": "bench.finis.test",
        "scope": "Namespaced",
        "names": {"kind": "Widget", "plural": "widgets"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": SCHEMA}],
    },
}


async def timed(plane, kind, number, command):
    head = {"apiVersion": kind.api_version, "kind": kind.kind}
    async with finis.connect(plane.kubeconfig, namespace="default") as kube:
        async with asyncio.TaskGroup() as tasks:
            for index in range(number):
                metadata = {"name": f"o{index}", "labels": {"bench": ""}}
                tasks.create_task(kube.create({**head, "metadata": metadata}))
        env = plane.environment() | {"TOKEN": plane.token}
        started = time.perf_counter()
        subprocess.run(command, env=env, capture_output=True, check=True)
        seconds = time.perf_counter() - started
        assert not await kube.list(kind, selector="bench"), "it returned early"
    return seconds


def measure(plane, objects, rounds):
    plane.request("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", CRD)
    plane.kubectl("wait", "--for=condition=Established", "crd/widgets.bench.finis.test")
    # The garbage collector starts to watch a new kind within 30 s, which would favour the first.
    time.sleep(35)
    ratios = []
    for case, (kind, prefix, plural, policy) in CASES.items():
        url = f"{plane.server}/{prefix}/namespaces/default/{plural}"
        commands = {
            "bare": [sys.executable, "-c", BARE, url, plane.ca_file, policy],
            "finis": [Path(sys.executable).with_name("finis"), "delete", plural, "-l", "bench"],
        }
        times = {name: [] for name in commands}
        for _ in range(rounds):
            for name, command in commands.items():
                times[name].append(asyncio.run(timed(plane, kind, objects, command)))
        bare, ours = (statistics.median(times[name]) for name in commands)
        ratios.append(ours / bare)
        print(f"{objects} {case}: bare {bare:.2f} s, finis {ours:.2f} s, ratio {ratios[-1]:.2f}")
        for name, seconds in times.items():
            print(f"  {name:6}", *(f"{each:.2f}" for each in seconds), flush=True)
    command = ["kubectl", "delete", "widgets", "-l", "bench"]
    seconds = asyncio.run(timed(plane, WIDGET, objects, command))
    print(f"{objects} custom objects: kubectl {seconds:.1f} s", flush=True)
    return max(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with ControlPlane() as plane:
        return measure(plane, options.objects, options.rounds) > 1.5


if __name__ == "__main__":
    sys.exit(main())

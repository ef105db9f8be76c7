"""Whether ten times the objects cost the ready-made controllers about ten times the CPU.

    python -m bench.linear [--parents 10000] [--topics 2000]

Each run has a control plane of its own, and counts the controller's CPU time from the moment that
it has started. It exits 1 if a size costs more than 12 times what a tenth of it does. The tenth
lasts only seconds and a machine's speed drifts, so it is run before and after, and the mean counts.
"""

import argparse
import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web

import finis
from finis._kube.concurrency import each
from finis._manifests.crd import crd_for
from finis.controllers.metacontroller import crds
from finis.controllers.topic import Topic
from finis.testing import ControlPlane
from tests.support import create, eventually, get, install_crd, start_finis

MOST = 12
API = "metacontroller.k8s.io/v1alpha1"


def cpu_seconds(process):
    fields = Path(f"/proc/{process.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@asynccontextmanager
async def serving(handler):
    runner = web.ServerRunner(web.Server(handler, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def cost(plane, arguments, is_done):
    env = {"no_proxy": "127.0.0.1"}
    with start_finis(*arguments, kubeconfig=plane.kubeconfig, env=env) as process:
        await asyncio.to_thread(process.wait_for, "started")
        before = cpu_seconds(process)
        async with asyncio.timeout(3600):
            while not await is_done():
                await asyncio.sleep(0.1)
        return round(cpu_seconds(process) - before, 2)


async def parents(plane, count):
    """A composite gives each parent, which has a selector of its own, a child and a status."""
    site, converged = install_crd(plane, "bench.test/v1", "Site"), set()
    for crd in crds():
        create(plane, crd)
    eventually(lambda: get(plane, f"/apis/{API}/compositecontrollers"))

    async def sync(http):
        request = await http.json()
        name = request["parent"]["metadata"]["name"]
        if request["children"]["ConfigMap.v1"] and "status" in request["parent"]:
            converged.add(name)
        metadata = {"name": name, "labels": {"app": "bench", "site": name}}
        child = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}
        return web.json_response({"children": [child]})

    async def add(n):
        spec = {"selector": {"matchLabels": {"app": "bench", "site": f"p{n}"}}}
        head = {"apiVersion": site.api_version, "kind": site.kind}
        await kube.create({**head, "metadata": {"name": f"p{n}"}, "spec": spec})

    async def is_done():
        return len(converged) == count

    async with finis.connect(plane.kubeconfig) as kube, serving(sync) as address:
        await each(range(count), add)
        spec = {
            "parentResource": {"apiVersion": site.api_version, "resource": "sites"},
            "childResources": [{"apiVersion": "v1", "resource": "configmaps"}],
            "hooks": {"sync": {"webhook": {"url": f"http://{address}/"}}},
        }
        head = {"apiVersion": API, "kind": "CompositeController"}
        await kube.create({**head, "metadata": {"name": "sites"}, "spec": spec})
        return await cost(plane, ["metacontroller"], is_done)


async def topics(plane, count):
    """The controller finds that many CreateDelete Topics being deleted."""
    deleted = set()
    create(plane, crd_for(Topic))
    eventually(lambda: get(plane, f"/apis/{Topic.api_version}/topics"))

    async def pubsub(http):
        deleted.add(http.path)
        return web.json_response({})

    async def add(n):
        metadata = {"name": f"t{n}", "finalizers": ["pubsub.cloud.run/topic-cleanup"]}
        spec = {"topic": f"topic-{n}", "project": "bench", "propagationPolicy": "CreateDelete"}
        head = {"apiVersion": Topic.api_version, "kind": Topic.kind}
        topic = await kube.create({**head, "metadata": metadata, "spec": spec})
        status = {"topicId": spec["topic"], "projectId": "bench"}
        await kube.delete(await kube.patch(topic, {"status": status}, subresource="status"))

    async def is_done():
        return len(deleted) == count and not await kube.list(Topic, metadata_only=True)

    async with finis.connect(plane.kubeconfig) as kube, serving(pubsub) as address:
        await each(range(count), add)
        arguments = ["topic", "--publisher-image=none", f"--emulator-host={address}"]
        return await cost(plane, arguments, is_done)


def run(job, size):
    with ControlPlane() as plane:
        return asyncio.run(job(plane, size))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parents", type=int, default=10_000, help="0 to leave it out")
    parser.add_argument("--topics", type=int, default=2000, help="0 to leave it out")
    options, ratios = parser.parse_args(), []
    for job, count in (parents, options.parents), (topics, options.topics):
        if count:
            before, whole, after = (run(job, size) for size in (count // 10, count, count // 10))
            ratios.append(round(2 * whole / (before + after), 1))
            seconds = {count // 10: [before, after], count: whole}
            figures = {"cpu_seconds": seconds, "ratio": ratios[-1]}
            print(f"{job.__name__}: {json.dumps(figures)}", flush=True)
    return int(any(ratio > MOST for ratio in ratios))


if __name__ == "__main__":
    sys.exit(main())

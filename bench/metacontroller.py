"""Many parents with two attachments each: how long they take to converge, and what follows.

    python bench/metacontroller.py [--parents 1000] [--quiet 30]

It exits 1 unless there is no write and no hook call in the quiet time, none of the first after a
restart, and a change to one parent calls the hook for that parent alone.
"""

import argparse
import asyncio
import json
import secrets
import sys
import time
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from aiohttp import web

import finis
from finis.controllers.metacontroller import crds
from finis.kinds import ConfigMap
from finis.testing import ControlPlane, FaultProxy

DECORATOR = finis.Kind("metacontroller.k8s.io/v1alpha1", "DecoratorController")


def manifest(kind, name, labels, **fields):
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata, **fields}


class Hook:
    def __init__(self):
        self.calls = []
        # The parents whose last request showed both attachments up to date.
        self.converged = set()

    async def sync(self, http):
        request = await http.json()
        name, data = request["object"]["metadata"]["name"], request["object"]["data"]
        self.calls.append(name)
        if [a["data"] for a in request["attachments"]["ConfigMap.v1"].values()] == [data, data]:
            self.converged.add(name)
        wanted = [manifest(ConfigMap, f"{name}-{suffix}", {}, data=data) for suffix in "ab"]
        return web.json_response({"attachments": wanted})

    @asynccontextmanager
    async def served(self):
        app = web.Application()
        app.router.add_post("/", self.sync)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        try:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}/"
        finally:
            await runner.cleanup()

    async def convergence(self, count):
        async with asyncio.timeout(120 + count):
            while len(self.converged) < count:
                await asyncio.sleep(0.05)
        self.converged.clear()


@asynccontextmanager
async def metacontroller(kubeconfig, name):
    command = Path(sys.executable).with_name("finis"), "metacontroller", "--log-level=warning"
    # Every write is counted, and a Lease is renewed however idle the parents are.
    flags = f"--kubeconfig={kubeconfig}", f"--target-label-selector=bench={name}", "--no-lease"
    process = await asyncio.create_subprocess_exec(*command, *flags)
    try:
        yield
    finally:
        process.terminate()
        await process.wait()


async def measure(kubeconfig, proxy, parents, quiet):
    name, hook, figures = f"bench-{secrets.token_hex(4)}", Hook(), {"parents": parents}
    labels = {"bench": name}

    def take(stage):
        writes = [r for r in proxy.requests(verb="write") if r.resource != "events"]
        figures[stage] = {"writes": len(writes), "hook_calls": len(hook.calls)}
        proxy.forget()
        hook.calls.clear()

    async with finis.connect(kubeconfig, namespace=name) as kube, hook.served() as url:
        served = {r.kind for r in (await kube.resources())[0]}
        for crd in () if DECORATOR in served else crds():
            await kube.create(crd)
        await kube.create(manifest(finis.kinds.Namespace, name, {}))
        for n in range(parents):
            await kube.create(manifest(ConfigMap, f"p{n}", labels, data={"v": "1"}))
        rule = {"apiVersion": "v1", "resource": "configmaps"}
        spec = {
            "resources": [{**rule, "labelSelector": {"matchLabels": labels}}],
            "attachments": [{**rule, "updateStrategy": {"method": "InPlace"}}],
            "hooks": {"sync": {"webhook": {"url": url}}},
        }
        while DECORATOR not in {r.kind for r in (await kube.resources())[0]}:
            await asyncio.sleep(0.1)
        controller = await kube.create(manifest(DECORATOR, name, labels, spec=spec))

        started = time.monotonic()
        async with metacontroller(proxy.kubeconfig, name):
            await hook.convergence(parents)
            figures["seconds_to_converge"] = round(time.monotonic() - started, 1)
            take("converging")
            await asyncio.sleep(quiet)
            take("quiet")
            await kube.patch(ConfigMap, "p0", {"data": {"v": "2"}})
            await hook.convergence(1)
            take("one_change")
        async with metacontroller(proxy.kubeconfig, name):
            await hook.convergence(parents)
        take("restart")
        await kube.delete(controller)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parents", type=int, default=1000)
    parser.add_argument("--quiet", type=float, default=30, metavar="SECONDS")
    parser.add_argument("--kubeconfig", help="of a local control plane, instead of starting one")
    options = parser.parse_args()
    with ExitStack() as stack:
        kubeconfig = options.kubeconfig or stack.enter_context(ControlPlane()).kubeconfig
        proxy = stack.enter_context(FaultProxy(kubeconfig))
        figures = asyncio.run(measure(kubeconfig, proxy, options.parents, options.quiet))
    print(json.dumps(figures, indent=2))
    expected = {
        "quiet": {"writes": 0, "hook_calls": 0},
        "one_change": {"writes": 2, "hook_calls": 2},
        "restart": {"writes": 0, "hook_calls": options.parents},
    }
    return int(any(figures[stage] != counts for stage, counts in expected.items()))


if __name__ == "__main__":
    sys.exit(main())

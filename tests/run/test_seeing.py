"""Probes and metrics."""

import asyncio
import re
import socket

import prometheus_client
import pytest
import yaml

import finis
from finis.kinds import ConfigMap, Secret
from tests.loop.replicas import fetch, port_in, scrape
from tests.loop.serving import config_map, serving
from tests.support import ROOT, unique, until

LISTEN = "127.0.0.1:0"
OWN = prometheus_client.Counter("tests_own_total", "An author's own metric.")


@pytest.fixture
def port(caplog):
    caplog.set_level("INFO")
    return lambda: until(lambda: "/metrics on" in caplog.text and port_in(caplog.text))


async def idle(key, ctx):
    pass


async def test_ready_once_the_caches_are_filled_whatever_later_loops_wait_for(proxy, port):
    async def handle(key, ctx):
        ctx.start(finis.Loop("late", [finis.Kind("absent.example.com/v1", "Absent")], idle))

    def probe(path):
        return asyncio.to_thread(fetch, number, path)

    async def ready():
        return await probe("/readyz") == (200, "ok\n")

    async def explained():
        code, text = await probe("/readyz")
        return code == 503 and "probed: Secret (v1) has not been listed: cannot list" in text

    async def reported():
        return (await asyncio.to_thread(scrape, number))("finis_watch_up", kind="Absent") == 0

    loop = finis.Loop("probed", [ConfigMap], handle, watches=[finis.Watch(Secret)])
    refusal = proxy.fail(403, times=None, resource="secrets")
    async with finis.connect(proxy.kubeconfig) as kube, serving(kube, loop, listen=LISTEN):
        number = await port()
        await until(explained)
        assert await probe("/healthz") == (200, "ok\n")
        refusal.release()
        await until(reported)
        assert await ready()
    with pytest.raises(OSError, match="refused"):
        await probe("/healthz")


async def test_metrics_follow_passes_queues_and_deletions(kube, port):
    name, may_go, may_end = unique("counted"), asyncio.Event(), asyncio.Event()
    finalizer = "example.com/counted"

    async def reconcile(obj, ctx):
        if obj.name == "fails":
            raise OSError("broken")
        if obj.name == "hangs":
            await may_end.wait()

    async def cleanup(obj, ctx):
        if not may_go.is_set():
            raise finis.Wait("not yet", seconds=0.1)
        return finis.DONE

    async def shows(metric, expected=lambda value: value, **labels):
        async def holds():
            value = (await asyncio.to_thread(scrape, number))(metric, **labels)
            return value is not None and expected(value)

        await until(holds, metric)

    finalizers = [finis.Finalizer(finalizer, cleanup)]
    counted = finis.Controller(
        name, ConfigMap, reconcile=reconcile, finalizers=finalizers, when="counted"
    )
    ours, held = {"controller": name}, {"controller": name, "finalizer": finalizer}
    async with serving(kube, counted, listen=LISTEN, lease="lock", workers=3):
        number = await port()
        await shows("controller_runtime_reconcile_total", result="success", **ours)
        await shows("finis_terminating_objects", lambda n: n == 0, **held)
        await shows("controller_runtime_reconcile_errors_total", lambda n: n == 0, **ours)
        works = await kube.create(config_map("works", counted="yes"))
        await shows("finis_ready_seconds_count", lambda n: n == 1, **ours)

        for trouble in ("fails", "hangs"):
            await kube.create(config_map(trouble, counted="yes"))
        await shows("controller_runtime_reconcile_errors_total", **ours)
        await shows("workqueue_longest_running_processor_seconds", lambda s: s > 0.2, name=name)
        await shows("controller_runtime_active_workers", **ours)
        await shows("controller_runtime_max_concurrent_reconciles", lambda n: n == 3, **ours)
        for metric in ("adds_total", "retries_total", "unfinished_work_seconds"):
            await shows(f"workqueue_{metric}", name=name)
        for metric in ("queue", "work"):
            await shows(f"workqueue_{metric}_duration_seconds_bucket", name=name, le="+Inf")
        await shows("rest_client_requests_total", code="200", method="PATCH")
        may_end.set()

        await kube.delete(works)
        await shows("finis_terminating_objects", lambda n: n == 1, **held)
        await shows("finis_terminating_oldest_seconds", lambda s: 1 <= s < 300, **held)
        may_go.set()
        await shows("finis_cleanup_seconds_count", lambda n: n == 1, **held)
        await shows("finis_terminating_objects", lambda n: n == 0, **held)
        OWN.inc()
        await shows("tests_own_total")
        text = (await asyncio.to_thread(fetch, number, "/metrics"))[1]

    served = set(re.findall(r"# TYPE (\w+)", text))
    names = r"\b(?:finis|controller_runtime|workqueue|leader_election|rest_client)_\w+"
    group = yaml.safe_load((ROOT / "deploy/alerts.yaml").read_bytes())["groups"][0]
    assert {n for rule in group["rules"] for n in re.findall(names, rule["expr"])} <= served
    documented = set(re.findall(names, (ROOT / "docs/running.md").read_text()))
    assert documented == {n for n in served if re.match(names, n) and "topic" not in n}


async def test_a_port_in_use_is_named(kube):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(finis.Error, match=f"cannot listen on {address}: Address already in"):
            await finis.serve(finis.Loop("idle", [], idle), kube=kube, listen=[LISTEN, address])

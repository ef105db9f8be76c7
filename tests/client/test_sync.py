import asyncio
import contextvars
import inspect
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import finis
import finis.sync
from finis.kinds import ConfigMap
from tests.kube.common import config_map
from tests.support import eventually


def test_the_twin_has_the_same_methods_and_signatures():
    def methods(owner):
        found = inspect.getmembers(owner, inspect.isfunction)
        return {name: method for name, method in found if not name.startswith("_")}

    blocking, awaited = methods(finis.sync.Client), methods(finis.Client)
    assert blocking.keys() == awaited.keys()
    for name, method in blocking.items():
        assert not inspect.iscoroutinefunction(method)
        assert method.__wrapped__ is awaited[name]
        assert inspect.signature(method) == inspect.signature(awaited[name])
    assert inspect.signature(finis.sync.connect) == inspect.signature(finis.connect)


def test_calls_and_a_watch_from_several_threads(proxy, namespace):
    with finis.sync.connect(proxy.kubeconfig) as kube, ThreadPoolExecutor(4) as threads:
        assert kube.namespace == namespace
        assert kube.server.startswith("http")
        made = list(threads.map(kube.create, [config_map(name) for name in "abcd"]))
        assert kube.patch(made[0], {"data": {"k": "v"}})["data"] == {"k": "v"}
        with pytest.raises(finis.NotFound):
            kube.get(ConfigMap, "e")
        seen = []
        for change in kube.watch(ConfigMap, field_selector="metadata.name=a"):
            seen.append(change.type)
            if change.type == "DELETED":
                break
            kube.delete(change.object)
        assert seen == ["ADDED", "DELETED"]
        eventually(lambda: not any(request.open for request in proxy.requests(verb="watch")))


@pytest.mark.parametrize("waiting_in", ["call", "watch"])
def test_ctrl_c_cancels_the_call(proxy, waiting_in):
    def interrupt():
        eventually(lambda: proxy.count(verb="create") or proxy.count(verb="watch"))
        os.kill(os.getpid(), signal.SIGINT)

    proxy.fail(429, times=None, retry_after=200, verb="create")
    with (
        finis.sync.connect(proxy.kubeconfig, request_timeout=None) as kube,
        ThreadPoolExecutor(1) as thread,
    ):
        kube.resources()
        idle = asyncio.all_tasks(kube._loop)
        thread.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            kube.create(config_map("a")) if waiting_in == "call" else list(kube.watch(ConfigMap))
        assert asyncio.all_tasks(kube._loop) <= idle
        assert kube.list(ConfigMap)


def test_leaving_the_block_ends_everything(proxy):
    with ThreadPoolExecutor(1) as thread:
        with finis.sync.connect(proxy.kubeconfig) as kube:
            forgotten = kube.watch(ConfigMap)
            next(forgotten)
            blocked = thread.submit(list, kube.watch(ConfigMap))
            eventually(lambda: proxy.count(verb="watch"))
        with pytest.raises(finis.Error, match="closed"):
            blocked.result(60)
    forgotten.close()
    with pytest.raises(finis.Error, match="closed"):
        kube.list(ConfigMap)
    with pytest.raises(finis.ConfigError), finis.sync.connect("/absent"):
        pass
    assert "finis" not in [thread.name for thread in threading.enumerate()]


async def test_on_a_programs_own_loop(kube):
    variable, seen = contextvars.ContextVar("variable"), []
    twin = finis.sync.Client(kube, asyncio.get_running_loop())
    kube._api.transport.count_requests(lambda *_: seen.append(variable.get()))

    def handler():
        variable.set("from the thread")
        return twin.list(ConfigMap)

    assert await asyncio.to_thread(handler)
    assert set(seen) == {"from the thread"}
    with pytest.raises(finis.Error, match="would block its own event loop"):
        twin.list(ConfigMap)

"""Events from outside the cluster, and one process for several namespaces."""

import asyncio
import queue

import pytest

import finis
from finis.kinds import ConfigMap, Namespace
from tests.loop.serving import config_map, serving
from tests.support import new_namespace, until


@pytest.mark.parametrize("style", ["async", "plain"])
async def test_a_source_wakes_keys_and_outlasts_failures_and_odd_messages(kube, caplog, style):
    messages, passes, closed = queue.Queue(), [], []

    def opened(message):
        if isinstance(message, Exception):
            raise message
        return message

    def plain(ctx):
        while message := messages.get():
            yield opened(message)

    async def polling(ctx):
        try:
            while True:
                await until(lambda: not messages.empty())
                yield opened(messages.get())
        finally:
            closed.append(True)

    async def handle(key, ctx):
        passes.append(key.name)

    obj = await kube.create(config_map("object"))
    key = finis.Key(ConfigMap, kube.namespace, "key")
    odd = [7, "bare", "elsewhere/unserved", OSError("the broker went away")]
    for message in (f"{kube.namespace}/text", *odd, obj, key):
        messages.put(message)
    sources = [plain if style == "plain" else polling]
    async with serving(kube, finis.Loop("fed", [ConfigMap], handle, selector="x", sources=sources)):
        await until(lambda: "key" in passes)
    messages.put(None)
    assert passes == ["text", "object", "key"]
    assert "the broker went away" in caplog.text
    assert """yielded 'bare'; write "namespace/name\"""" in caplog.text
    assert len(closed) == (2 if style == "async" else 0)


async def test_several_namespaces_are_served_and_no_other(control_plane, kube, proxy):
    east, west = sorted([new_namespace(control_plane), new_namespace(control_plane)])
    seen, contexts = set(), []

    async def handle(key, ctx):
        contexts.append(ctx)
        obj = ctx.cache(ConfigMap).get(key.name, namespace=key.namespace)
        await ctx.kube.patch(obj, {"data": {"seen": "yes"}})
        seen.add(key.namespace)

    for namespace in (kube.namespace, east):
        await kube.create(config_map("item", served="yes"), namespace=namespace)
    watches = [finis.Watch(Namespace, metadata_only=True)]
    loop = finis.Loop("both", [ConfigMap], handle, selector="served", watches=watches)
    async with asyncio.TaskGroup() as tasks:
        options = {"kubeconfig": proxy.kubeconfig, "namespace": [west, east, west]}
        task = tasks.create_task(finis.serve(loop, **options))
        await until(lambda: seen)
        await kube.create(config_map("item", served="yes"), namespace=west)
        await until(lambda: len(seen) > 1)
        ctx = contexts[0]
        assert seen == {east, west}
        listed = ctx.cache(ConfigMap).list(selector="served=yes")
        assert [(obj.namespace, obj["data"]) for obj in listed] == [
            (namespace, {"seen": "yes"}) for namespace in (east, west)
        ]
        assert ctx.cache(ConfigMap).list(namespace=kube.namespace) == []
        assert [obj.name for obj in ctx.cache(Namespace).list()].count(east) == 1
        with pytest.raises(finis.InputError, match="several namespaces"):
            _ = ctx.namespace
        task.cancel()
    assert {r.namespace for r in proxy.requests(resource="configmaps")} == {east, west}

"""Loops on a real control plane: what wakes them, what they share, and how they end."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest

import finis
from finis._loop.threads import Executor
from finis.kinds import ConfigMap, CustomResourceDefinition, Secret
from tests.loop.serving import config_map, serving
from tests.support import ROOT, crd_name, install_crd, unique, until


@pytest.fixture
async def proxied(proxy):
    async with finis.connect(proxy.kubeconfig) as client:
        yield client


class Recorder:
    """A Loop on labelled ConfigMaps that notes each pass, with the data that it saw."""

    def __init__(self, name="recorder", then=None, **options):
        self.passes, self.ctx, self._then = [], None, then
        self.loop = finis.Loop(name, [ConfigMap], self._handle, selector="seen", **options)

    async def _handle(self, key, ctx):
        self.ctx = ctx
        obj = ctx.cache(ConfigMap).get(key.name, namespace=key.namespace)
        self.passes.append((key.name, obj and obj.get("data", {})))
        if obj and self._then:
            await self._then(obj, ctx)

    def saw(self, name, data):
        return until(lambda: (name, data) in self.passes, f"a pass on {name} with {data}")


def open_watches(proxy, resource):
    return sum(request.open for request in proxy.requests(verb="watch", resource=resource))


async def test_a_pass_follows_each_appearance_change_and_end(kube):
    recorder = Recorder()
    await kube.create(config_map("unlabelled"))
    obj = await kube.create(config_map("early", seen="yes"))
    async with serving(kube, recorder.loop):
        await recorder.saw("early", {})
        await kube.patch(obj, {"data": {"a": "1"}})
        await recorder.saw("early", {"a": "1"})
        await kube.delete(obj)
        await recorder.saw("early", None)
    assert len(recorder.passes) == 3


async def test_its_own_write_is_read_at_once_and_wakes_no_pass(kube, proxied, proxy):
    async def stamp(obj, ctx):
        if obj.name == "stamped":
            await ctx.kube.replace({**obj.to_dict(), "data": {"a": "1"}})
            read.append(ctx.cache(ConfigMap).get("stamped", namespace=obj.namespace)["data"])

    read, recorder = [], Recorder(then=stamp, field_manager="stamper")
    await kube.create(config_map("stamped", seen="yes"))
    async with serving(proxied, recorder.loop):
        with proxy.hold_watches():
            await until(lambda: read)
        await kube.create(config_map("later", seen="yes"))
        await recorder.saw("later", {})
    assert read == [{"a": "1"}]
    assert recorder.passes == [("stamped", {}), ("later", {})]
    assert proxy.requests(verb="update")[0].query["fieldManager"] == "stamper"


async def test_a_watch_maps_changes_to_keys_and_its_fault_ends_nothing(kube, caplog):
    def users(obj):
        return [obj.labels["seen"]]

    def to_keys(change, ctx):
        if change.object.name == "faulty":
            raise ValueError("a bug")
        return map(finis.Key.of, ctx.cache(ConfigMap).by(users, change.object.name))

    recorder = Recorder(watches=[finis.Watch(Secret, to_keys, metadata_only=True)])
    await kube.create(config_map("user", seen="token"))
    await kube.create(config_map("bystander", seen="other"))
    async with serving(kube, recorder.loop):
        await recorder.saw("user", {})
        for name in ("faulty", "token"):
            await kube.create({**config_map(name, {"key": "c2VjcmV0"}), "kind": "Secret"})
        await until(lambda: len(recorder.passes) == 3)
        assert "data" not in recorder.ctx.cache(Secret).get("token", namespace=kube.namespace)
    assert recorder.passes[-1] == ("user", {})
    assert f"what a change to Secret {kube.namespace}/faulty wakes" in caplog.text


async def test_loops_start_and_stop_at_run_time_and_a_watch_ends_with_its_last_user(
    kube, proxied, proxy
):
    main = Recorder("main")
    one, two = (Recorder(name, watches=[finis.Watch(Secret)]) for name in ("one", "two"))
    await kube.create(config_map("first", seen="yes"))
    async with serving(proxied, main.loop):
        await main.saw("first", {})
        for started in (one, two):
            main.ctx.start(started.loop)
            await started.saw("first", {})
        with pytest.raises(finis.InputError, match="two loops or controllers are named 'one'"):
            main.ctx.start(one.loop)
        await until(lambda: open_watches(proxy, "secrets"))

        await main.ctx.stop(one.loop)
        await kube.create(config_map("second", seen="yes"))
        await two.saw("second", {})
        assert one.passes == [("first", {})]
        assert open_watches(proxy, "secrets") == 1

        await main.ctx.stop(two.loop)
        await until(lambda: not open_watches(proxy, "secrets"))
        assert [proxy.count(verb="list", resource=r) for r in ("configmaps", "secrets")] == [1, 1]
        main.ctx.start(one.loop)
        await one.saw("second", {})
    await until(lambda: not open_watches(proxy, "configmaps"))
    assert proxy.count(resource="leases") == 0


async def test_a_watch_added_at_run_time_never_reads_as_empty(kube, proxied, proxy):
    recorder, watch = Recorder(), finis.Watch(Secret)
    await kube.create(config_map("first", seen="yes"))
    await kube.create({**config_map("token"), "kind": "Secret"})
    async with serving(proxied, recorder.loop):
        await recorder.saw("first", {})
        with proxy.pause(verb="list", resource="secrets"):
            cache = recorder.ctx.watch(watch)
            with pytest.raises(finis.Wait, match="has not been listed yet"):
                cache.list()
        await cache.wait()
        assert [obj.name for obj in cache.list()] == ["token"]
        recorder.ctx.unwatch(watch)
        with pytest.raises(finis.InputError, match="does not watch Secret"):
            recorder.ctx.cache(Secret)


async def test_a_loop_may_stop_itself(kube):
    async def leave(obj, ctx):
        await ctx.stop(recorder.loop)
        events.append("pass ended")

    @asynccontextmanager
    async def lifespan(ctx):
        yield
        events.append("lifespan left")

    events, recorder = [], Recorder(then=leave, lifespan=lifespan)
    await kube.create(config_map("first", seen="yes"))
    async with serving(kube, recorder.loop):
        await until(lambda: "lifespan left" in events)
    assert events == ["pass ended", "lifespan left"]


async def test_a_thread_that_outlives_its_pass_keeps_its_key_from_the_next(kube):
    async def linger(obj, ctx):
        if obj.name == "slow" and not may_end.is_set():
            await asyncio.to_thread(may_end.wait)

    asyncio.get_running_loop().set_default_executor(Executor())
    may_end, recorder = threading.Event(), Recorder(then=linger, timeout=0.05)
    await kube.create(config_map("slow", seen="yes"))
    async with serving(kube, recorder.loop):
        try:
            await recorder.saw("slow", {})
            # Due later than the retry, so by its pass the retry would have happened.
            recorder.ctx.enqueue(finis.Key(ConfigMap, kube.namespace, "marker"), after=0.5)
            await recorder.saw("marker", None)
            assert recorder.passes.count(("slow", {})) == 1
        finally:
            may_end.set()
        await until(lambda: recorder.passes.count(("slow", {})) == 2)


async def test_a_lost_reply_about_a_kind_that_then_goes_stops_no_pass(
    kube, proxied, proxy, control_plane
):
    kind = install_crd(control_plane, "loop.example.com/v1", unique("Brief").replace("-", ""))
    brief = {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": {"name": "a"}}

    async def write_once(obj, ctx):
        if not obj.get("data"):
            with pytest.raises(finis.Unreachable):
                await ctx.kube.create(brief)
            lost.set()

    lost = asyncio.Event()
    watch = finis.Watch(finis.optional(kind), lambda change, ctx: ())
    recorder = Recorder(then=write_once, watches=[watch])
    proxy.drop_reply(verb="create")
    obj = await kube.create(config_map("a", seen="yes"))
    async with serving(proxied, recorder.loop):
        await lost.wait()
        await kube.delete(CustomResourceDefinition, crd_name(kind))
        await until(lambda: recorder.ctx.cache(watch).resource is None)
        await kube.patch(obj, {"data": {"a": "1"}})
        await recorder.saw("a", {"a": "1"})


async def test_a_lifespan_that_fails_ends_serve_and_one_that_hangs_does_not_hold_it(kube):
    @asynccontextmanager
    async def failing(ctx):
        await entered.wait()
        raise ConnectionError("no database")
        yield

    @asynccontextmanager
    async def hanging(ctx):
        entered.set()
        await asyncio.Event().wait()
        yield

    entered, before = asyncio.Event(), asyncio.all_tasks()
    hangs, fails = Recorder("hangs", lifespan=hanging), Recorder("fails", lifespan=failing)
    async with serving(kube, hangs.loop):
        await entered.wait()
    with pytest.raises(ConnectionError, match="no database"):
        await finis.serve(hangs.loop, fails.loop, kube=kube, namespace=kube.namespace)
    await until(lambda: asyncio.all_tasks() == before, "no task to be left")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "at least 1"),
        ({"namespace": ""}, "the namespace is empty"),
        ({"lease": "a/b/c"}, "is no Lease"),
        ({"lease": ""}, "is no Lease"),
        ({"lease_duration": 2.5}, "whole seconds"),
        ({"shard": "3/3"}, "is no shard"),
        ({"listen": "8080"}, "is no address"),
        ({"listen": "a..b:8080"}, "is no address"),
    ],
)
async def test_bad_options_are_refused_before_anything_starts(options, message):
    with pytest.raises(finis.InputError, match=message):
        await finis.serve(Recorder().loop, **options)


async def test_the_example_in_the_docs(kube):
    example = {}
    exec((ROOT / "docs/loops.md").read_text().split("```")[1].removeprefix("python"), example)
    user = await kube.create(config_map("user", **{"example.com/secret": "token"}))

    async def stamped(version):
        return (await kube.refresh(user)).annotations == {"example.com/secret-version": version}

    async with serving(kube, example["stamps"]):
        await until(lambda: stamped("absent"))
        secret = await kube.create({**config_map("token"), "kind": "Secret"})
        await until(lambda: stamped(secret.resource_version))

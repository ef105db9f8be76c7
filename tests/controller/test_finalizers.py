from contextlib import asynccontextmanager

import pytest

import finis
from finis._controller.rules.conditions import reason_of
from finis.kinds import ConfigMap, CustomResourceDefinition, Event
from tests.controller.rig import API, FINALIZER, Plain, config_map, controller, done
from tests.support import crd_name, drop_version, install_crd, rule, unique, until, user_with_role


def recording(log, name, *, until_spec=None):
    async def cleanup(obj, ctx):
        if until_spec and not obj.spec.get(until_spec):
            raise finis.Wait(f"{name} waits", seconds=600)
        log.append((name, obj.finalizers))
        return finis.DONE

    return finis.Finalizer(f"example.com/{name}", cleanup)


async def test_several_run_in_order_and_each_comes_off_on_its_own(rig):
    log = []
    finalizers = [recording(log, "a"), recording(log, "b", until_spec="go"), recording(log, "c")]
    async with rig.running(controller(finalizers=finalizers)):
        widget = await rig.when(await rig.make(), lambda o: len(o.finalizers) == 3)
        await rig.kube.delete(widget)
        await rig.says(widget, "Waiting", "b waits")
        await rig.kube.patch(widget, {"spec": {"go": True}})
        await rig.gone(widget)
    a, b, c = (finalizer.name for finalizer in finalizers)
    assert log == [("a", (a, b, c)), ("b", (b, c)), ("c", (c,))]


async def test_a_finalizer_that_is_not_needed_comes_off_without_cleanup(rig):
    async def cleanup(obj, ctx):
        raise finis.Blocked("would destroy it")

    finalizer = finis.Finalizer(FINALIZER, cleanup, needed=lambda obj: not obj.spec["retain"])
    async with rig.running(controller(finalizers=[finalizer])):
        widget = await rig.make(spec={"retain": True})
        await rig.settled()
        assert not (await rig.kube.refresh(widget)).finalizers
        for retain in (False, True, False):
            await rig.kube.patch(widget, {"spec": {"retain": retain}})
            await rig.when(widget, lambda o, retain=retain: bool(o.finalizers) != retain)
        await rig.kube.delete(widget)
        await rig.says(widget, "Blocked")
        await rig.kube.patch(widget, {"spec": {"retain": True}})
        await rig.gone(widget)


async def test_replaces_swaps_only_where_when_matches(rig):
    log, old = [], "old.example.com/marker"
    ours = {"labels": {"ours": "yes"}, "finalizers": [old]}
    living, ending = await rig.make("living", **ours), await rig.make("ending", **ours)
    theirs = await rig.kube.delete(await rig.make("theirs", finalizers=[old]))
    await rig.kube.delete(ending)
    finalizers = [recording(log, "a"), recording(log, "b")]
    async with rig.running(controller(finalizers=finalizers, replaces=[old], when="ours")):
        await rig.gone(ending)
        await rig.settled()
    assert log == [("a", (old,)), ("b", (old,))]
    assert (await rig.kube.refresh(living)).finalizers == ("example.com/a", "example.com/b")
    assert len(rig.sent(verb="patch", name="living")) == 1
    assert (await rig.kube.refresh(theirs)).finalizers == (old,)


async def test_children_are_intact_during_cleanup_and_the_delete_waits_for_them(rig, collector):
    during = []

    async def reconcile(obj, ctx):
        ctx.child(config_map("child"))

    async def cleanup(obj, ctx):
        during.append((await ctx.kube.get(ConfigMap, "child")).deleting)
        if len(during) < 5:
            raise finis.Wait("saving", seconds=0.1)
        return finis.DONE

    async with rig.running(controller(reconcile, cleanup)):
        widget = await rig.make()
        child = await rig.exists(ConfigMap, "child")
        await rig.kube.delete_and_wait(widget, timeout=90)
        assert await rig.kube.refresh(child) is None
    assert during == [None] * 5


@pytest.mark.parametrize("kind", [Plain, ConfigMap], ids=lambda kind: kind.kind)
async def test_a_reason_shows_and_goes_on_any_kind(rig, kind):
    async def reconcile(obj, ctx):
        if "fixed" not in obj.labels:
            raise finis.Blocked("add the label")

    async with rig.running(controller(reconcile, kind=kind, owns=[], when="mine")):
        head = {"apiVersion": kind.api_version, "kind": kind.kind}
        obj = await rig.kube.create({**head, "metadata": {"name": "x", "labels": {"mine": ""}}})
        await rig.says(obj, "Blocked", "add the label")
        (event,) = await until(lambda: rig.kube.list(Event, field_selector="type=Warning"))
        assert (event["reason"], event["involvedObject"]["uid"]) == ("Blocked", obj.uid)
        await rig.kube.patch(obj, {"metadata": {"labels": {"fixed": ""}}})
        await rig.when(
            obj, lambda o: "fixed" in o.labels and not (o.status or reason_of(o, "test"))
        )


async def test_a_reason_is_not_fought_over(rig):
    async def reconcile(obj, ctx):
        raise finis.Wait("still", seconds=600)

    async with rig.running(controller(reconcile)):
        widget = await rig.says(await rig.make(), "Waiting")
        theirs = [{"op": "add", "path": "/status", "value": {"phase": "Theirs"}}]
        await rig.kube.patch(widget, theirs, subresource="status")
        widget = await rig.when(widget, lambda o: "still" in str(dict(o.annotations)))
    assert widget.status == {"phase": "Theirs"}


async def test_a_status_that_the_server_refuses_is_shown(rig):
    strict = finis.Kind(API, "Strict")

    async def reconcile(obj, ctx):
        ctx.status["phase"] = 7

    async with rig.running(controller(reconcile, kind=strict)):
        await rig.says(await rig.make(kind=strict), "Error", "phase")


async def test_save_status_returns_only_once_it_is_stored(rig):
    stored = []

    async def reconcile(obj, ctx):
        ctx.status["id"] = "abc"
        ctx.save_status()
        stored.append((await ctx.kube.refresh(obj)).status)

    async with rig.running(controller(reconcile)):
        await rig.make()
        await until(lambda: stored)
    assert stored[0] == {"id": "abc"}


async def test_a_copied_manifest_inherits_no_pin(rig):
    async def reconcile(obj, ctx):
        ctx.status["id"] = ctx.pin("id", obj.name)

    async with rig.running(controller(reconcile)):
        first = await rig.when(await rig.make("first"), lambda o: o.status)
        copy = await rig.make("copy", annotations=dict(first.annotations))
        assert (await rig.when(copy, lambda o: o.status)).status["id"] == "copy"


async def test_lifespan_and_after_pass(rig):
    log = []

    @asynccontextmanager
    async def lifespan(kube):
        log.append(f"open in {kube.namespace}")
        yield
        log.append("closed")

    def reconcile(obj, ctx):
        ctx.status["seen"] = ctx.sync_kube.refresh(obj).name

    async def after_pass(outcome, kube):
        log.append((outcome.before.status, outcome.after.status["seen"], outcome.error))

    async with rig.running(controller(reconcile, lifespan=lifespan, after_pass=after_pass)):
        await rig.make()
        await rig.settled()
    assert log == [f"open in {rig.namespace}", ({}, "w", None), "closed"]


async def test_a_role_in_one_namespace_is_enough(rig, control_plane):
    async def reconcile(obj, ctx):
        ctx.child(config_map("child"))
        ctx.status["phase"] = "Ready"

    async def cleanup(obj, ctx):
        ctx.drain(ConfigMap)
        return finis.DONE

    kubeconfig = user_with_role(
        control_plane,
        rig.namespace,
        rule("get list watch patch", "widgets widgets/status", API.split("/")[0]),
        rule("get list watch create patch delete", "configmaps"),
        rule("get create update", "secrets"),
    )
    async with rig.running(controller(reconcile, cleanup), kubeconfig=kubeconfig):
        widget = await rig.when(await rig.make(), lambda o: o.status.get("phase"))
        await rig.kube.delete(widget)
        await rig.gone(widget)
    assert await rig.find(ConfigMap, "child") is None


async def test_a_crd_may_come_after_the_start_and_go_while_running(rig, control_plane):
    kind, cleaned = finis.Kind(API, unique("Guest").replace("-", "")), []

    async def cleanup(obj, ctx):
        cleaned.append(obj.uid)
        return await done(obj, ctx)

    async with rig.running(controller(None, cleanup, kind=kind), wait=False):
        await until(lambda: rig.proxy.count(verb="discovery"))
        for _ in range(2):
            install_crd(control_plane, API, kind.kind)
            obj = await rig.held(await rig.make(kind=kind))
            crd = await rig.kube.delete(
                CustomResourceDefinition, f"{kind.kind.lower()}s.{kind.group}"
            )
            await rig.gone(crd)
            assert cleaned.pop() == obj.uid


async def test_drain_does_not_take_a_retired_version_for_no_children(rig, control_plane):
    kind, served = install_crd(control_plane, API, unique("Kid").replace("-", "")), []

    async def reconcile(obj, ctx):
        served.append(ctx.serves(kind))
        ctx.child({"apiVersion": API, "kind": kind.kind, "metadata": {"name": "kid"}})

    async def cleanup(obj, ctx):
        ctx.drain(kind)
        return finis.DONE

    async with rig.running(controller(reconcile, cleanup, owns=[kind])):
        widget = await rig.make()
        await rig.exists(kind, "kid")
        drop_version(control_plane, kind)
        await until(lambda: not served[-1])
        await rig.kube.delete(widget)
        await rig.settled()
        await rig.says(widget, "Error", kind.kind)
        await rig.kube.delete(CustomResourceDefinition, crd_name(kind))
        await rig.gone(widget)


async def test_a_cleanup_may_read_hundreds_of_objects(rig):
    async def cleanup(obj, ctx):
        assert not any(ctx.get(ConfigMap, f"n{number}") for number in range(220))
        return finis.DONE

    async with rig.running(controller(None, cleanup, reads=[ConfigMap])):
        widget = await rig.held(await rig.make())
        await rig.kube.delete(widget)
        await rig.gone(widget)


async def test_finalizer_calls_see_through_a_stale_object(rig):
    stale = await rig.make()
    held = await rig.kube.add_finalizer(stale, FINALIZER)
    assert (await rig.kube.remove_finalizer(stale, FINALIZER)).finalizers == ()
    assert (await rig.kube.add_finalizer(held, FINALIZER)).generation == stale.generation
    assert (await rig.kube.refresh(stale)).finalizers == (FINALIZER,)


def test_a_wait_never_spins():
    assert [finis.Wait("x", seconds=s).seconds for s in (-1, 0, float("nan"), 2)] == [0.05] * 3 + [
        2
    ]


async def test_anothers_object_under_a_replaced_name_is_no_leak_of_ours(rig, caplog):
    old = "example.com/shared"
    async with rig.running(controller(replaces=[old], when="ours")):
        theirs = await rig.make(finalizers=[old])
        await rig.settled()
        with rig.proxy.hold_watches(resource="widgets"):
            await rig.kube.delete(await rig.kube.remove_finalizer(theirs, old))
            rig.proxy.expire_watches(resource="widgets")
            await rig.settled()
    assert "possible leak" not in caplog.text

"""The guarantees of docs/finalizers.md, each under the race that it closes."""

import asyncio
import threading

import pytest

import finis
from finis._base import metrics
from finis.kinds import ConfigMap, Namespace, Secret
from finis.names import CHILDREN_FINALIZER, CONTROLLER_LABEL, OWNER_LABEL
from tests.controller.rig import FINALIZER, Plain, Strict, Widget, config_map, controller, is_record
from tests.loop.serving import counted
from tests.support import new_namespace, until


class Outside:
    """What exists outside the cluster, with handlers that keep it."""

    def __init__(self):
        self.made, self.removed = set(), []

    async def reconcile(self, obj, ctx):
        self.made.add(obj.uid)

    async def cleanup(self, obj, ctx):
        assert obj.deleting
        self.removed.append(obj.uid)
        return finis.DONE

    def controller(self, **options):
        return controller(self.reconcile, self.cleanup, **options)


async def test_guarantee_1_hold_first(rig):
    outside = Outside()
    async with rig.running(outside.controller()):
        refusal = rig.proxy.fail(403, times=None, verb="patch", resource="widgets")
        widget = await rig.make()
        await until(lambda: refusal.hits > 3)
        assert not outside.made
        refusal.release()
        await until(lambda: outside.made)
        assert (await rig.kube.refresh(widget)).finalizers == (FINALIZER,)


async def test_guarantee_1_a_delete_that_overtakes_the_finalizer_is_cleaned_up(rig, control_plane):
    """The race is the server's own, so it is run until the server has lost it several times."""
    outside, overtaken, attempts = Outside(), [], {}
    path = f"/apis/{Widget.api_version}/namespaces/{rig.namespace}/widgets"

    async def cleanup(obj, ctx):
        attempts[obj.uid] = attempts.get(obj.uid, 0) + 1
        if attempts[obj.uid] == 1:
            raise RuntimeError("the first try fails")
        return await outside.cleanup(obj, ctx)

    async def observe():
        async for change in rig.kube.watch(Widget):
            obj = change.object
            if change.type == "DELETED" and obj.finalizers and not obj.deleting:
                overtaken.append(obj.uid)

    async def race(number):
        await rig.make(f"w{number}")
        await asyncio.sleep(number % 15 * 0.002)
        await rig.kube._api.transport.request(
            "DELETE", f"{path}/w{number}", what="delete", repeatable=False
        )

    operator = controller(outside.reconcile, cleanup)
    async with rig.running(operator, kubeconfig=control_plane.kubeconfig):
        observer = asyncio.create_task(observe())
        for first in range(0, 6000, 30):
            await asyncio.gather(*(race(first + offset) for offset in range(30)))
            if first >= 270 and len(overtaken) >= 3:
                break
        assert overtaken
        await rig.settled()
        await until(lambda: outside.made | set(overtaken) <= set(outside.removed))
        observer.cancel()


async def test_guarantee_1_an_object_released_while_the_watch_was_down_is_not_cleaned_up(rig):
    outside = Outside()
    leaks = counted(metrics.LEAKS, "test", FINALIZER)
    async with rig.running(outside.controller()):
        widget = await rig.held(await rig.make())
        await rig.settled()
        with rig.proxy.hold_watches(resource="widgets"):
            await rig.kube.delete(await rig.kube.remove_finalizer(widget, FINALIZER))
            rig.proxy.expire_watches(resource="widgets")
            await until(lambda: not rig._runner.context.cache(Widget).list())
        await rig.settled()
    assert not outside.removed
    assert counted(metrics.LEAKS, "test", FINALIZER) == leaks


async def cancelled():
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


async def fails():
    raise OSError("the disk is full")


async def blocked():
    raise finis.Blocked("ask for a key")


@pytest.mark.parametrize(
    ("ending", "reason", "text"),
    [
        (lambda: asyncio.sleep(0), "Error", "returned None"),
        (lambda: asyncio.sleep(0, True), "Error", "returned a bool"),
        (fails, "Error", "OSError: the operator's log"),
        (blocked, "Blocked", "ask for a key"),
        (cancelled, "Error", "cancelled"),
        (lambda: asyncio.Event().wait(), "Error", "took longer than 0.5s"),
    ],
)
async def test_guarantee_2_only_done_lets_go(rig, ending, reason, text):
    mended = False

    async def cleanup(obj, ctx):
        return finis.DONE if mended else await ending()

    timeouts = counted(metrics.TIMEOUTS, "test")
    async with rig.running(controller(None, cleanup, timeout=0.5)):
        widget = await rig.held(await rig.make())
        await rig.kube.delete(widget)
        assert (await rig.says(widget, reason, text)).finalizers == (FINALIZER,)
        assert (counted(metrics.TIMEOUTS, "test") > timeouts) == ("took longer" in text)
        mended = True
        await rig.poke(widget)
        await rig.gone(widget)


async def test_guarantee_2_shutdown_keeps_the_finalizer(rig):
    started = asyncio.Event()

    async def cleanup(obj, ctx):
        started.set()
        await asyncio.Event().wait()

    async with rig.running(controller(None, cleanup)):
        widget = await rig.held(await rig.make())
        await rig.kube.delete(widget)
        await started.wait()
        rig._runner.stop(grace=0.1)
        await rig._runner.stopped.wait()
    assert (await rig.kube.refresh(widget)).finalizers == (FINALIZER,)


async def test_guarantee_3_identity_is_the_uid(rig):
    outside = Outside()
    async with rig.running(outside.controller()):
        old = await rig.held(await rig.make())
        await rig.settled()
        release = rig.proxy.pause(verb="patch", resource="widgets")
        await rig.kube.delete(old)
        await until(lambda: release.hits)
        await rig.kube.remove_finalizer(old, FINALIZER)
        await rig.make(finalizers=[FINALIZER])
        release.release()
        await rig.settled()
        assert [r.status for r in release.requests] == [422]
        assert outside.removed == [old.uid]


async def test_guarantee_3_status_never_lands_on_a_namesake(rig):
    async def reconcile(obj, ctx):
        ctx.status[obj.uid] = "was here"

    async with rig.running(controller(reconcile, None)):
        write = rig.proxy.pause(verb="patch", subresource="status")
        await rig.make()
        await until(lambda: write.hits)
        await rig.kube.delete(Widget, "w")
        new = await rig.make()
        write.release()
        await rig.settled()
        assert (await rig.kube.refresh(new)).status.keys() == {new.uid, "observedGeneration"}


async def test_guarantee_3_other_finalizers_survive_and_cleanup_is_not_repeated(rig):
    outside = Outside()
    async with rig.running(outside.controller()):
        add = rig.proxy.pause(verb="patch", resource="widgets")
        widget = await rig.make(finalizers=["example.com/first"])
        await until(lambda: add.hits)
        await rig.kube.add_finalizer(widget, "example.com/second")
        add.release()
        widget = await rig.kube.add_finalizer(await rig.held(widget), "example.com/last")
        assert len(widget.finalizers) == 4
        await rig.settled()
        remove = rig.proxy.pause(verb="patch", resource="widgets")
        await rig.kube.delete(widget)
        await until(lambda: remove.hits)
        await rig.kube.remove_finalizer(widget, "example.com/first")
        remove.release()
        await rig.settled()
    left = (await rig.kube.refresh(widget)).finalizers
    assert left == ("example.com/second", "example.com/last")
    assert outside.removed == [widget.uid]


async def test_guarantee_4_whoever_holds_finishes(rig):
    outside = Outside()
    async with rig.running(outside.controller(when="tier=gold")):
        stranger = await rig.make("stranger")
        widget = await rig.held(await rig.make(labels={"tier": "gold"}))
        await rig.settled()
        outside.made.clear()
        await rig.kube.patch(widget, {"metadata": {"labels": {"tier": "tin"}}})
        await rig.settled()
        assert not outside.made and not outside.removed
        assert (await rig.kube.refresh(widget)).finalizers == (FINALIZER,)
        assert (await rig.kube.refresh(stranger)).resource_version == stranger.resource_version
        await rig.kube.delete(widget)
        await rig.gone(widget)
    assert outside.removed == [widget.uid]


async def test_guarantee_4_an_object_that_stops_matching_first_is_never_held(rig):
    async with rig.running(controller(when="tier=gold")):
        add = rig.proxy.pause(verb="patch", resource="widgets")
        widget = await rig.make(labels={"tier": "gold"})
        await until(lambda: add.hits)
        await rig.kube.patch(widget, {"metadata": {"labels": None}})
        add.release()
        await rig.settled()
    assert not (await rig.kube.refresh(widget)).finalizers


async def test_guarantee_5_absence_is_confirmed(rig):
    async def cleanup(obj, ctx):
        ctx.drain(ConfigMap)
        return finis.DONE

    async with rig.running(controller(None, cleanup)):
        widget = await rig.held(await rig.make())
        with rig.proxy.hold_watches(resource="configmaps"):
            # As an earlier replica's last write would: the cache has not heard of it.
            unseen = config_map("unseen")
            unseen["metadata"] |= {
                "labels": {CONTROLLER_LABEL: "test", OWNER_LABEL: widget.uid},
                "ownerReferences": [{**widget.ref.to_json(), "controller": True}],
                "finalizers": ["example.com/slow"],
            }
            child = await rig.kube.create(unseen)
            await rig.kube.delete(widget)
            await rig.says(widget, "Waiting", "unseen")
        await rig.kube.remove_finalizer(child, "example.com/slow")
        await rig.gone(widget)


async def test_guarantee_5_nothing_runs_before_the_caches_are_synced(rig):
    outside = Outside()
    await rig.make()
    refusal = rig.proxy.fail(403, times=None, verb="list", resource="configmaps")
    async with rig.running(outside.controller(), wait=False):
        await until(lambda: refusal.hits > 2)
        assert not outside.made and not rig.sent(verb="write")
        refusal.release()
        await until(lambda: outside.made)


async def test_guarantee_5_children_without_a_reference_go_first(rig, control_plane):
    elsewhere = new_namespace(control_plane)

    async def reconcile(obj, ctx):
        ctx.child(config_map("far", elsewhere))

    async with rig.running(
        controller(reconcile, None, when=lambda obj: obj.namespace == rig.namespace), namespace=None
    ):
        widget = await rig.make()
        child = await rig.exists(ConfigMap, "far", elsewhere)
        assert not child.owners
        assert (await rig.kube.refresh(widget)).finalizers == (CHILDREN_FINALIZER + "test",)
        await rig.kube.add_finalizer(child, "example.com/slow")
        await rig.kube.delete(widget)
        await rig.says(widget, "Waiting", "far")
        await rig.kube.remove_finalizer(child, "example.com/slow")
        await rig.gone(widget)
        assert await rig.kube.refresh(child) is None


async def test_guarantee_6_a_pass_reads_its_own_writes(rig):
    seen = []

    async def reconcile(obj, ctx):
        seen.append((obj.status.get("count", 0), ctx.child(config_map("child")) is not None))
        if len(seen) < 4:
            ctx.status["count"] = len(seen)
            ctx.recheck(0)

    await rig.make()
    with rig.proxy.hold_watches():
        async with rig.running(controller(reconcile)):
            await until(lambda: len(seen) >= 4)
    assert seen[:4] == [(0, True), (1, True), (2, True), (3, True)]
    assert {request.status for request in rig.sent(verb="write")} == {200, 201}
    assert not rig.sent(verb="get")


async def test_guarantee_6_even_when_a_reply_is_lost(rig):
    passwords = []

    async def reconcile(obj, ctx):
        manifest = config_map("child", password=f"p{len(rig.sent())}")
        passwords.append(ctx.child(manifest, once=True)["data"]["password"])

    await rig.make()
    lost = rig.proxy.drop_reply(verb="patch", resource="configmaps")
    with rig.proxy.hold_watches():
        async with rig.running(controller(reconcile)):
            await until(lambda: passwords)
    assert lost.hits == 1
    assert set(passwords) == {(await rig.kube.get(ConfigMap, "child"))["data"]["password"]}


async def test_guarantee_6_a_released_object_is_not_cleaned_up_again(rig):
    outside = Outside()
    widget = await rig.make(finalizers=[FINALIZER])
    await rig.kube.delete(widget)
    with rig.proxy.hold_watches():
        async with rig.running(outside.controller()):
            await rig.gone(widget)
            await rig.idle()
            rig._runner.enqueue(finis.Key.of(widget))
            await rig.idle()
    assert outside.removed == [widget.uid]


@pytest.mark.parametrize("early_exit", [finis.Wait("later", seconds=60), RuntimeError("oops")])
async def test_guarantee_7_prune_only_after_a_complete_pass(rig, early_exit):
    async def reconcile(obj, ctx):
        ctx.child(config_map("first"))
        if obj.spec.get("exit"):
            raise early_exit
        if not obj.spec.get("small"):
            ctx.child(config_map("second"))

    async with rig.running(controller(reconcile)):
        widget = await rig.make()
        second = await rig.exists(ConfigMap, "second")
        await rig.kube.patch(widget, {"spec": {"exit": True}})
        await rig.when(widget, lambda o: "conditions" in o.status)
        assert await rig.kube.refresh(second)
        await rig.kube.patch(widget, {"spec": {"exit": False, "small": True}})
        await rig.gone(second)
        assert await rig.find(ConfigMap, "first")


async def test_guarantee_7_an_orphaned_child_is_left_alone(rig):
    async def reconcile(obj, ctx):
        if not obj.spec.get("none"):
            ctx.child(config_map("child", size=obj.spec["size"]))

    async with rig.running(controller(reconcile)):
        widget = await rig.make(spec={"size": "1"})
        child = await rig.exists(ConfigMap, "child")
        child = await rig.kube.patch(child, {"metadata": {"ownerReferences": None}})
        for spec in ({"size": "2"}, {"none": True}):
            await rig.kube.patch(widget, {"spec": spec})
            await rig.settled()
            assert (await rig.kube.refresh(child)).resource_version == child.resource_version


async def test_guarantee_7_a_stale_cache_does_not_prune_an_orphan(rig):
    async def reconcile(obj, ctx):
        if not obj.spec.get("none"):
            ctx.child(config_map("child"))

    async with rig.running(controller(reconcile)):
        widget = await rig.make()
        child = await rig.exists(ConfigMap, "child")
        await rig.settled()
        with rig.proxy.hold_watches(resource="configmaps"):
            await rig.kube.patch(child, {"metadata": {"ownerReferences": None}})
            await rig.kube.patch(widget, {"spec": {"none": True}})
            await rig.when(widget, lambda o: o.status["observedGeneration"] == 2)
    assert await rig.kube.refresh(child)


async def test_guarantee_7_a_stranger_is_reported_and_never_taken_over(rig):
    async def reconcile(obj, ctx):
        ctx.child(config_map("taken", by="us"))

    stranger = await rig.kube.create(config_map("taken", by="them"))
    async with rig.running(controller(reconcile)):
        widget = await rig.make()
        await rig.says(widget, "NotOwned", f"ConfigMap {rig.namespace}/taken")
        assert (await rig.kube.refresh(stranger)).resource_version == stranger.resource_version
        await rig.kube.delete(stranger)
        await rig.when(widget, lambda o: "conditions" not in o.status)
        assert (await rig.kube.get(ConfigMap, "taken"))["data"] == {"by": "us"}


async def test_guarantee_7_an_orphaning_delete_loses_no_child(rig, collector):
    async def reconcile(obj, ctx):
        for number in range(20):
            ctx.child(config_map(f"{obj.name}-{number}"))
        ctx.status["made"] = True

    async def cleanup(obj, ctx):
        ctx.drain(ConfigMap)
        return finis.DONE

    async def life(name):
        widget = await rig.when(await rig.make(name), lambda o: o.status.get("made"))
        await rig.kube.delete(widget, cascade="orphan")
        await rig.gone(widget)

    async with rig.running(controller(reconcile, cleanup)):
        for first in range(0, 20, 5):
            await asyncio.gather(*(life(f"w{first + n}") for n in range(5)))
        await rig.settled()
    children = await rig.kube.list(ConfigMap, selector=CONTROLLER_LABEL)
    assert len(children) == 400
    assert not any(child.owners or child.deleting for child in children)


async def test_guarantee_8_cleanup_needs_nothing_that_deletion_destroys(rig):
    """A pin and a held credential outlive the namespace's deletion, and the operator's restart."""
    removed = []

    async def reconcile(obj, ctx):
        ctx.pin("disk", obj.spec["disk"])
        ctx.hold(Secret, "key")
        ctx.status["disk"] = obj.spec["disk"]

    async def cleanup(obj, ctx):
        removed.append((ctx.pinned("disk"), ctx.get(Secret, "key")["data"]))
        return finis.DONE

    operator = controller(reconcile, cleanup, reads=[Secret])
    key = await rig.kube.create({**config_map("key", a="YQ=="), "kind": "Secret"})
    async with rig.running(operator):
        widget = await rig.when(await rig.make(spec={"disk": "one"}), lambda o: o.status)
        await rig.kube.patch(widget, {"spec": {"disk": "two"}})
        await rig.when(widget, lambda o: o.status["disk"] == "two")
    namespace = await rig.kube.delete(Namespace, rig.namespace)
    await rig.when(key, lambda o: o.deleting)
    await rig.when(widget, lambda o: o.deleting)
    async with rig.running(operator):
        await rig.gone(key)
    assert removed == [("one", {"a": "YQ=="})]
    assert namespace.deleting and await rig.kube.refresh(widget) is None


async def test_guarantee_8_a_pin_is_stored_before_the_side_effect(rig):
    made = []

    async def reconcile(obj, ctx):
        made.append(ctx.pin("id", "abc"))

    async with rig.running(controller(reconcile)):
        pin = rig.proxy.pause(verb="patch", where=lambda request: b"pins." in request.body)
        widget = await rig.make()
        await until(lambda: pin.hits or made)
        assert not made
        pin.release()
        await until(lambda: made)
    assert "abc" in (await rig.kube.refresh(widget)).annotations["pins.finis.dev/test"]


@pytest.mark.parametrize("fault", ["cut_watches", "expire_watches"])
async def test_guarantee_9_no_event_is_lost(rig, fault):
    async def reconcile(obj, ctx):
        ctx.child(config_map(obj.name, size=obj.spec["size"]))

    async with rig.running(controller(reconcile)):
        edited, robbed, deleted = [await rig.make(name, spec={"size": "1"}) for name in "abc"]
        await rig.settled()
        with rig.proxy.hold_watches():
            await rig.kube.patch(edited, {"spec": {"size": "2"}})
            await rig.kube.delete(ConfigMap, robbed.name)
            await rig.kube.delete(deleted)
            await rig.make("d", spec={"size": "1"})
            assert getattr(rig.proxy, fault)() == 2
        await rig.settled()
    sizes = {child.name: child["data"].get("size") for child in await rig.kube.list(ConfigMap)}
    assert sizes.items() >= {"a": "2", "b": "1", "d": "1"}.items()
    assert await rig.kube.refresh(deleted) is None


async def test_guarantee_9_a_change_folded_into_our_own_write_is_not_lost(rig):
    async def reconcile(obj, ctx):
        ctx.status["size"] = obj.spec["size"]

    async with rig.running(controller(reconcile, None)):
        write = rig.proxy.pause(verb="patch", subresource="status")
        widget = await rig.make(spec={"size": 1})
        await until(lambda: write.hits)
        with rig.proxy.hold_watches():
            await rig.kube.patch(widget, {"spec": {"size": 2}})
            write.release()
            await rig.when(widget, lambda o: o.status.get("size"))
            await rig.idle()
            rig.proxy.expire_watches()
        await rig.when(widget, lambda o: o.status["size"] == 2)


async def test_guarantee_9_none_is_self_made(rig):
    passes = []

    async def reconcile(obj, ctx):
        passes.append(obj.resource_version)
        ctx.status["passes"] = len(passes)
        raise finis.Wait(f"try {len(passes)}", seconds=600)

    async with rig.running(controller(reconcile)):
        await rig.says(await rig.make(), "Waiting", "try")
        await rig.settled()
    assert len(passes) == 1


@pytest.mark.parametrize("kind", [Widget, Plain, Strict], ids=lambda kind: kind.kind)
@pytest.mark.parametrize("waits", [False, True], ids=["ready", "waiting"])
async def test_guarantee_9_a_converged_object_costs_no_request(rig, kind, waits):
    passes = []

    async def reconcile(obj, ctx):
        passes.append(ctx.get(Secret, "absent"))
        ctx.pin("id", obj.uid)
        ctx.child(config_map("child", key="value"))
        ctx.status["phase"] = "Running"
        ctx.status["nothing"] = None
        ctx.condition("Ready", True, "Fine")
        ctx.event("Seen", "once is enough")
        if waits:
            raise finis.Wait("for ever", seconds=600)

    async with rig.running(controller(reconcile, kind=kind, reads=[Secret])):
        obj = await rig.when(await rig.make(kind=kind), lambda o: o.status.get("phase"))
        await rig.settled()
        rig.proxy.forget()
        before = len(passes)
        for _ in range(3):
            await rig.poke(obj)
            await rig.settled()
        assert len(passes) == before + 3
        assert [r for r in rig.proxy.requests() if r.verb != "watch" and not is_record(r)] == []
        if waits:
            await rig.says(obj, "Waiting", "for ever")


async def test_guarantee_10_a_namesake_waits_for_its_predecessors_cleanup(rig):
    order, finish = [], threading.Event()

    def reconcile(obj, ctx):
        order.append(("make", obj.uid))

    def cleanup(obj, ctx):
        order.append(("remove", obj.uid))
        finish.wait(90)
        order.append(("removed", obj.uid))
        return finis.DONE

    # The limit ends the pass, but cannot end its thread.
    async with rig.running(controller(reconcile, cleanup, timeout=2)):
        old = await rig.held(await rig.make())
        await rig.settled()
        await rig.kube.delete(old)
        await rig.says(old, "Error", "took longer")
        await rig.kube.remove_finalizer(old, FINALIZER)
        new = await rig.make()
        await rig.settled()
        finish.set()
        await until(lambda: ("make", new.uid) in order)
    assert order[1:4] == [("remove", old.uid), ("removed", old.uid), ("make", new.uid)]

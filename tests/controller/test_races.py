"""What changes behind a pass's back: while its handler runs, or ahead of a watch."""

import asyncio
import threading
from contextlib import suppress

import pytest

import finis
from finis._kube.watch import Listed
from finis._loop.threads import Executor
from finis.kinds import ClusterRole, ConfigMap, Job, Secret
from finis.names import CONTROLLER_LABEL, HOLD_FINALIZER, OWNER_ANNOTATION
from tests.controller.rig import FINALIZER, Widget, config_map, controller, engine_of, overtake
from tests.controller.test_jobs import backing_up, end, job, migrating, next_pod
from tests.support import until


class Gate:
    """Stops a handler for as long as the test has it shut."""

    def __init__(self):
        self.reached, self.open = asyncio.Event(), asyncio.Event()

    async def passed(self):
        self.reached.set()
        await self.open.wait()

    def shut(self):
        self.reached.clear()
        self.open.clear()


async def test_a_stranger_that_comes_while_the_handler_runs_is_not_adopted(rig):
    gate = Gate()
    gate.open.set()

    async def reconcile(obj, ctx):
        ctx.child(config_map("child", whose="ours"))
        await gate.passed()

    async with rig.running(controller(reconcile)):
        widget = await rig.when(await rig.make(), lambda o: o.status)
        await rig.settled()
        gate.shut()
        await rig.poke(widget)
        await until(gate.reached.is_set)
        await rig.kube.delete(ConfigMap, "child")
        restored = config_map("child", whose="theirs")
        restored["metadata"]["labels"] = {CONTROLLER_LABEL: "test"}
        stranger = await rig.kube.create(restored)
        cache = engine_of(rig).state.children(ConfigMap)
        await until(lambda: [child.uid for child in cache.list()] == [stranger.uid])
        gate.open.set()
        await rig.says(widget, "NotOwned")
    assert (await rig.kube.refresh(stranger)).resource_version == stranger.resource_version


async def test_a_child_seen_under_two_versions_is_not_pruned(rig):
    old, new = (finis.Kind(f"autoscaling/{v}", "HorizontalPodAutoscaler") for v in ("v1", "v2"))
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"}

    async def reconcile(obj, ctx):
        head = {"apiVersion": new.api_version, "kind": new.kind, "metadata": {"name": "web"}}
        ctx.child({**head, "spec": {"scaleTargetRef": target, "maxReplicas": 2}})
        ctx.status["poke"] = obj.annotations.get("poke")

    async with rig.running(controller(reconcile, owns=[old, new])):
        widget = await rig.make()
        await until(lambda: engine_of(rig).state.children(old).list() or rig.sent(verb="delete"))
        await rig.poke(widget)
        await rig.when(widget, lambda o: o.status.get("poke"))
    assert not rig.sent(verb="delete")


async def test_a_child_declared_from_its_own_stored_state_converges(rig):
    async def reconcile(obj, ctx):
        stored = ctx.get(ConfigMap, "child")
        ctx.child(stored.to_dict() if stored else config_map("child", a="1"))

    async with rig.running(controller(reconcile, reads=[ConfigMap])):
        await rig.make()
        await rig.exists(ConfigMap, "child")
        await rig.settled()
    assert len(rig.sent(verb="write", resource="configmaps")) <= 2


async def test_a_wait_that_is_returned_prunes_nothing(rig):
    async def reconcile(obj, ctx):
        if obj.annotations:
            return finis.Wait("not yet", seconds=600)
        ctx.child(config_map("child"))
        return None

    async with rig.running(controller(reconcile)):
        widget = await rig.make()
        await rig.exists(ConfigMap, "child")
        await rig.poke(widget)
        await rig.says(widget, "Error", "raise it instead")
    assert not rig.sent(verb="delete")


async def test_a_handler_that_swallows_its_interrupt_neither_prunes_nor_lets_go(rig):
    async def reconcile(obj, ctx):
        async def declare():
            ctx.pin(obj.annotations.get("poke", "first"), 1)
            ctx.child(config_map("child"))

        await asyncio.gather(declare(), return_exceptions=True)
        ctx.status["poked"] = "poke" in obj.annotations

    def cleanup(obj, ctx):
        with suppress(BaseException):
            ctx.drain(ConfigMap)
        return finis.DONE

    async with rig.running(controller(reconcile, cleanup)):
        widget = await rig.make()
        child = await rig.kube.add_finalizer(await rig.exists(ConfigMap, "child"), FINALIZER)
        await rig.poke(widget)
        await rig.when(widget, lambda o: o.status.get("poked"))
        assert not rig.sent(verb="delete")
        await rig.kube.delete(widget)
        await rig.says(widget, "Waiting", "to go")
        await rig.kube.remove_finalizer(child, FINALIZER)
        await rig.gone(widget)


async def test_a_task_group_hides_neither_an_interrupt_nor_a_wait(rig):
    async def step(ctx):
        raise finis.Wait(ctx.pin("why", "pinned first"), seconds=600)

    async def reconcile(obj, ctx):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(step(ctx))

    async with rig.running(controller(reconcile)):
        await rig.says(await rig.make(), "Waiting", "pinned first")


async def test_drain_deletes_once_what_the_cache_still_shows(rig):
    async def reconcile(obj, ctx):
        ctx.child(config_map("child"))

    async def cleanup(obj, ctx):
        ctx.drain(ConfigMap)
        return finis.DONE

    async with rig.running(controller(reconcile, cleanup)):
        widget = await rig.make()
        child = await rig.exists(ConfigMap, "child")
        await rig.settled()
        with rig.proxy.hold_watches(resource="configmaps"):
            await rig.kube.delete(child)
            await rig.kube.delete(widget)
            await rig.gone(widget)
    assert len(rig.sent(verb="delete")) == 1


async def test_a_later_cleanup_reads_what_an_earlier_one_made(rig):
    seen = []

    async def save(obj, ctx):
        if not ctx.get(ConfigMap, "backup"):
            await ctx.kube.create(config_map("backup", obj.namespace))
        return finis.DONE

    async def check(obj, ctx):
        seen.append(ctx.get(ConfigMap, "backup") is not None)
        return finis.DONE

    steps = [finis.Finalizer(FINALIZER, save), finis.Finalizer("example.com/check", check)]
    async with rig.running(controller(finalizers=steps, reads=[ConfigMap])):
        widget = await rig.held(await rig.make())
        await rig.kube.delete(widget)
        await rig.gone(widget)
    assert seen == [True]


async def test_an_orphaning_that_a_reread_skips_still_spares_the_children(rig):
    gate, name = Gate(), f"{rig.namespace}-role"
    gate.open.set()

    async def reconcile(obj, ctx):
        head = {"apiVersion": ClusterRole.api_version, "kind": "ClusterRole"}
        ctx.child({**head, "metadata": {"name": name}})
        await gate.passed()
        if obj.annotations:
            ctx.pin("late", 1)

    async with rig.running(controller(reconcile, owns=[ClusterRole])):
        widget = await rig.make()
        role = await rig.exists(ClusterRole, name)
        await rig.when(widget, lambda o: o.status)
        await rig.idle()
        gate.shut()
        await rig.poke(widget)
        await until(gate.reached.is_set)
        with rig.proxy.hold_watches(resource="widgets"):
            deleting = await rig.kube.delete(widget, cascade="orphan")
            # As the garbage collector does, once it knows the kind.
            await rig.kube.remove_finalizer(deleting, "orphan")
            gate.open.set()
            await rig.idle()
        await rig.gone(widget)
    kept = await rig.kube.refresh(role)
    assert kept and OWNER_ANNOTATION not in kept.annotations
    await rig.kube.delete(kept)


async def test_a_namesake_waits_until_the_watch_has_shown_how_its_predecessor_went(rig):
    order = []

    async def reconcile(obj, ctx):
        order.append(("make", obj.uid))

    async def cleanup(obj, ctx):
        order.append(("remove", obj.uid))
        return finis.DONE

    async with rig.running(controller(reconcile, cleanup)):
        old = await rig.when(await rig.make(), lambda o: o.status)
        await rig.settled()
        order.clear()
        with rig.proxy.hold_watches(resource="widgets"):
            await rig.kube.delete(await rig.kube.remove_finalizer(old, FINALIZER))
            new = await rig.make()
            # As after a lost reply.
            await engine_of(rig).state.reread(old)
            rig._runner.enqueue(finis.Key(Widget, old.namespace, old.name))
            await rig.idle()
            overtake(rig, old)
        await until(lambda: ("make", new.uid) in order)
    assert order[:2] == [("remove", old.uid), ("make", new.uid)]


async def test_an_overtaken_object_is_cleaned_up_on_the_way_out_though_its_pass_hangs(rig):
    """Found by seed 1 of the campaign: SIGTERM came while a pass waited for the API server."""
    removed = []

    async def reconcile(obj, ctx):
        ctx.status["made"] = True

    async def cleanup(obj, ctx):
        removed.append(obj.uid)
        return finis.DONE

    with rig.proxy.pause(subresource="status") as status_write:
        async with rig.running(controller(reconcile, cleanup), lease="lock"):
            widget = await rig.held(await rig.make())
            await until(lambda: status_write.hits)
            overtake(rig, widget)
            assert not removed
    assert removed == [widget.uid]


@pytest.mark.parametrize("handler", ["def", "to_thread"])
async def test_a_cleanup_on_the_way_out_waits_for_the_thread_of_the_pass_before(rig, handler):
    order, finish = [], threading.Event()

    def make(obj, ctx):
        order.append("make")
        finish.wait(90)
        order.append("made")

    async def make_in_a_thread(obj, ctx):
        await asyncio.to_thread(make, obj, ctx)

    async def cleanup(obj, ctx):
        order.append("remove")
        return finis.DONE

    async def finish_once_cancelled(running):
        await asyncio.wait([running.task])
        # Time for a cleanup that does not wait to show itself.
        await asyncio.sleep(0.2)
        finish.set()

    asyncio.get_running_loop().set_default_executor(Executor())
    operator = controller(make if handler == "def" else make_in_a_thread, cleanup)
    async with asyncio.TaskGroup() as tasks, rig.running(operator, lease="lock"):
        widget = await rig.held(await rig.make())
        await until(lambda: order)
        overtake(rig, widget)
        tasks.create_task(finish_once_cancelled(*rig._runner.passes.values()))
    assert order == ["make", "made", "remove"]


async def test_cleanups_on_the_way_out_are_tried_again_and_keep_to_the_workers(rig):
    order = []

    async def cleanup(obj, ctx):
        first = obj.name not in order
        order.append(obj.name)
        await asyncio.sleep(0.01)
        order.append(obj.name)
        if first:
            raise finis.Wait("not yet", seconds=600)
        return finis.DONE

    async with rig.running(controller(None, cleanup), lease="lock", workers=1):
        widgets = [await rig.held(await rig.make(name)) for name in "abc"]
        await rig.settled()
        # What can be recorded is left to the next process.
        rig.proxy.fail(403, times=None, verb="write", resource="secrets")
        for widget in widgets:
            overtake(rig, widget)
    assert order[::2] == order[1::2]
    assert sorted(order[::2]) == list("aabbcc")


async def test_a_watch_that_is_behind_another_on_a_kind_does_not_read_as_empty(rig):
    seen = []

    async def reconcile(obj, ctx):
        seen.append((bool(ctx.get(ConfigMap, "input")), len(ctx.list(ConfigMap, selector="input"))))

    manifest = config_map("input")
    manifest["metadata"]["labels"] = {"input": "yes"}
    await rig.kube.create(manifest)
    async with rig.running(controller(reconcile, reads=[ConfigMap])):
        await rig.when(await rig.make(), lambda o: o.status)
        await rig.settled()
        seen.clear()
        # The watch of children has found the kind served again, and this one has yet to.
        engine_of(rig).state.everything(ConfigMap)._informers[0]._take(None, Listed([], ""))
        await until(lambda: seen)
    assert set(seen) == {(True, 1)}


async def test_a_holder_that_goes_during_its_pass_leaves_no_hold(rig):
    gate = Gate()
    gate.open.set()
    key = await rig.kube.create({**config_map("key"), "kind": "Secret"})

    async def reconcile(obj, ctx):
        await gate.passed()
        ctx.hold(Secret, "key")

    async with rig.running(controller(reconcile, reads=[Secret])):
        widget = await rig.when(await rig.make(), lambda o: o.status)
        await rig.settled()
        gate.shut()
        await rig.kube.remove_finalizer(key, HOLD_FINALIZER + "test")
        await until(gate.reached.is_set)
        await rig.kube.delete(await rig.kube.remove_finalizer(widget, FINALIZER))
        await until(lambda: not engine_of(rig).state.ctx.cache(Widget).list())
        gate.open.set()
        await rig.settled()
    assert not (await rig.kube.refresh(key)).finalizers


async def test_an_orphaned_job_is_not_removed(rig):
    async with rig.running(controller(migrating, owns=[Job])):
        widget = await rig.make(spec={"version": "1"})
        pod = await next_pod(rig)
        await rig.kube.patch(Job, pod.controller.name, {"metadata": {"ownerReferences": None}})
        await end(rig, pod)
        await rig.when(widget, lambda o: o.status.get("version"))
        await rig.kube.patch(widget, {"spec": {"every": 0.01}})
        await rig.says(widget, "Blocked", "was orphaned")
    assert not rig.sent(verb="delete")


async def test_a_cleanup_that_is_called_off_leaves_no_job(rig):
    step = finis.Finalizer(FINALIZER, backing_up, needed=lambda obj: not obj.spec.get("retain"))
    async with rig.running(controller(finalizers=[step], owns=[Job])):
        widget = await rig.held(await rig.make())
        await rig.kube.delete(widget)
        await rig.says(widget, "Waiting", "is running")
        await rig.kube.patch(widget, {"spec": {"retain": True}})
        await rig.gone(widget)
    assert not await rig.kube.list(Job)


async def test_a_job_that_may_not_be_replaced_still_commits_the_status(rig):
    async def reconcile(obj, ctx):
        ctx.status["wanted"] = obj.spec["version"]
        ctx.job("migrate", job(obj.spec["version"]))

    async with rig.running(controller(reconcile, owns=[Job])):
        widget = await rig.make(spec={"version": "1"}, finalizers=["orphan"])
        await rig.says(widget, "Waiting", "is running")
        await rig.kube.patch(widget, {"spec": {"version": "2"}})
        assert (await rig.says(widget, "Waiting", "orphan")).status["wanted"] == "2"


async def test_a_namesake_waits_for_a_thread_whose_object_went_before_its_time_ran_out(rig):
    order, finish = [], threading.Event()

    async def reconcile(obj, ctx):
        order.append(("make", obj.uid))

    def remove(uid):
        order.append(("remove", uid))
        finish.wait(90)
        order.append(("removed", uid))

    async def cleanup(obj, ctx):
        await asyncio.to_thread(remove, obj.uid)
        return finis.DONE

    asyncio.get_running_loop().set_default_executor(Executor())
    async with rig.running(controller(reconcile, cleanup, timeout=2)):
        try:
            old = await rig.held(await rig.make())
            await rig.settled()
            await rig.kube.delete(old)
            await until(lambda: ("remove", old.uid) in order)
            await rig.kube.remove_finalizer(old, FINALIZER)
            new = await rig.make()
            await rig.settled()
        finally:
            finish.set()
        await until(lambda: ("make", new.uid) in order)
    assert order[1:4] == [("remove", old.uid), ("removed", old.uid), ("make", new.uid)]


async def test_an_object_that_goes_during_a_blocked_pass_is_forgotten(rig):
    reached, go_on, shut = asyncio.Event(), asyncio.Event(), False

    async def reconcile(obj, ctx):
        if shut:
            reached.set()
            await go_on.wait()
        raise finis.Blocked("no")

    async with rig.running(controller(reconcile, None)):
        engine = engine_of(rig)
        widget = await rig.says(await rig.make(), "Blocked")
        await rig.settled()
        shut = True
        await rig.poke(widget)
        await reached.wait()
        await rig.kube.delete(widget)
        await until(lambda: engine.state.watched(finis.Key.of(widget)) is None)
        go_on.set()
        await rig.settled()
    assert engine.state.notes == {}

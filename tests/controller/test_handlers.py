"""A handler runs from its top to its end, and what it staged is never lost."""

import asyncio
import threading
from contextlib import suppress

import pytest

import finis
from finis._controller import status
from finis._controller.errors import Interrupt
from finis._controller.rules.conditions import find_condition
from finis.kinds import ConfigMap, Event, Secret
from tests.controller.rig import API, FINALIZER, Strict, config_map, controller
from tests.support import install_crd, unique, until


def ready(obj):
    return find_condition(obj.status, "Ready") or {}


async def test_every_call_returns_in_place_and_nothing_is_done_twice(rig, either):
    runs = []

    def reconcile(obj, ctx):
        runs.append(obj.name)
        ctx.status["id"] = "made"
        ctx.status["size"] = ctx.get(ConfigMap, "input")["data"]["size"]
        ctx.status["listed"] = len(ctx.list(ConfigMap, selector="pick"))
        ctx.pin("id", "made")
        ctx.save_status()
        ctx.status["shown"] = [obj.status["id"], "pins.finis.dev/test" in obj.annotations]
        ctx.status["login"] = ctx.child({**config_map("a"), "kind": "Secret"}, once=True).name

    await rig.kube.create(config_map("input", size="3"))
    await rig.kube.create({**config_map(""), "metadata": {"name": "b", "labels": {"pick": ""}}})
    async with rig.running(controller(either(reconcile), owns=[Secret], reads=[ConfigMap])):
        widget = await rig.when(await rig.make(), lambda o: "login" in o.status)
        await rig.settled()
    assert runs == ["w"]
    assert widget.status.items() >= {"size": "3", "listed": 1, "shown": ["made", True]}.items()


async def test_calls_suspend_in_tasks_and_leave_the_hosts_task_factory(rig):
    loop, made = asyncio.get_running_loop(), []

    def factory(loop, coroutine, **options):
        made.append(task := asyncio.Task(coroutine, loop=loop, **options))
        return task

    async def reconcile(obj, ctx):
        async def read(name):
            return ctx.get(ConfigMap, name).name

        async def pin(key):
            ctx.pin(key, 1)

        names = await asyncio.gather(read("a"), asyncio.wait_for(read("b"), 90))
        async with asyncio.TaskGroup() as tasks:
            pinning = [tasks.create_task(pin(key)) for key in "xyz"]
        names += [(await asyncio.to_thread(ctx.get, ConfigMap, "c")).name]
        ctx.status["all"] = [*names, *map(ctx.pinned, "xyz"), set(pinning) <= set(made)]

    for name in "abc":
        await rig.kube.create(config_map(name))
    loop.set_task_factory(factory)
    async with rig.running(controller(reconcile, reads=[ConfigMap])):
        widget = await rig.when(await rig.make(), lambda o: o.status)
    assert widget.status["all"] == ["a", "b", "c", 1, 1, 1, True]
    assert loop.get_task_factory() is factory


async def test_an_outage_that_the_handler_catches_prunes_nothing(rig, either):
    def reconcile(obj, ctx):
        ctx.status["poked"] = "poke" in obj.annotations
        with suppress(Exception):
            ctx.get(Secret, "input")
            ctx.child(config_map("child"))

    secret = await rig.kube.create({**config_map("input"), "kind": "Secret"})
    async with rig.running(controller(either(reconcile), reads=[Secret])):
        widget = await rig.when(await rig.make(), lambda o: o.status)
        rig.proxy.fail(400, times=None, verb="get", name="input")
        await rig.poke(secret)
        await rig.says(widget, "Error", "input")
        await rig.poke(widget)
        await rig.when(widget, lambda o: o.status["poked"])
    assert not rig.sent(verb="delete")


@pytest.mark.parametrize("news", ["deletion", "spec"])
async def test_a_reply_with_news_ends_the_pass_and_keeps_the_status(rig, news):
    reached, cleaned = [], []

    async def reconcile(obj, ctx):
        if "id" not in ctx.status:
            ctx.status["id"] = "made"
            await (ctx.kube.delete(obj) if news == "deletion" else ctx.kube.patch(obj, edit))
            ctx.pin("name", "one")
        reached.append((obj.spec, ctx.pinned("name")))

    async def cleanup(obj, ctx):
        cleaned.append((obj.status["id"], ctx.pinned("name")))
        return finis.DONE

    edit = {"spec": {"size": 2}}
    async with rig.running(controller(reconcile, cleanup)):
        await rig.make(spec={"size": 1})
        await until(lambda: reached or cleaned)
    if news == "deletion":
        assert (reached, cleaned) == ([], [("made", "one")])
    else:
        assert (reached[0], cleaned) == (({"size": 2}, "one"), [])


async def test_a_status_may_be_saved_often_and_return_to_its_first_value(rig, either):
    stored = []

    def reconcile(obj, ctx):
        for phase in ("Copying", "Checking") if "phase" in ctx.status else ():
            ctx.status["phase"] = phase
            ctx.save_status()
            stored.append(obj.status["phase"])
        ctx.status["phase"] = "Idle"

    async with rig.running(controller(either(reconcile))):
        widget = await rig.when(await rig.make(), lambda o: o.status)
        await rig.poke(widget)
        await until(lambda: stored)
        await rig.settled()
    assert stored == ["Copying", "Checking"]
    assert (await rig.kube.refresh(widget)).status["phase"] == "Idle"


def schema(**fields):
    return {"type": "object", "properties": {"status": {"type": "object", **fields}}}


async def test_a_pruned_field_is_stored_once_the_schema_has_it(
    rig, control_plane, monkeypatch, caplog
):
    monkeypatch.setattr(status, "_RELEARN_SECONDS", 1)
    name = unique("Narrow").replace("-", "")
    kind = install_crd(control_plane, API, name, schema=schema())

    def reconcile(obj, ctx):
        ctx.status["id"] = 7
        ctx.recheck(0.2)

    async with rig.running(controller(reconcile, kind=kind)):
        obj = await rig.make(kind=kind)
        await until(lambda: "does not keep status.id" in caplog.text)
        install_crd(control_plane, API, name, schema=schema(properties={"id": {"type": "integer"}}))
        await rig.when(obj, lambda now: now.status == {"id": 7})


async def test_a_saved_status_that_is_pruned_stops_the_pass_until_the_schema_has_it(
    rig, control_plane
):
    name, made = unique("Narrow").replace("-", ""), []
    kind = install_crd(control_plane, API, name, schema=schema())

    def reconcile(obj, ctx):
        with suppress(Exception):
            ctx.status["id"] = 0
            ctx.save_status()
        made.append(obj.status.get("id"))

    async with rig.running(controller(reconcile, kind=kind)):
        obj = await rig.says(await rig.make(kind=kind), "Blocked", "did not keep status.id")
        assert not made
        install_crd(control_plane, API, name, schema=schema(properties={"id": {"type": "integer"}}))

        async def poked():
            return made or not await rig.poke(obj)

        await until(poked)
        await rig.settled()
    assert set(made) == {0} and (await rig.kube.refresh(obj)).status == {"id": 0}


@pytest.mark.parametrize("trouble", ["refused child", "failed write", "refused status"])
async def test_no_path_drops_a_staged_status(rig, either, trouble):
    made = []

    def reconcile(obj, ctx):
        if "phase" not in ctx.status:
            made.append(len(made))
            ctx.status["phase"] = 7 if trouble == "refused status" else "Made"
            if trouble == "refused child":
                ctx.child(config_map("Not_A_Name"), once=True)
        elif ctx.status["phase"] == 7:
            ctx.status["phase"] = "Made"

    if trouble == "failed write":
        rig.proxy.fail(400, times=4, subresource="status")
    async with rig.running(controller(either(reconcile), kind=Strict)):
        await rig.when(await rig.make(kind=Strict), lambda o: o.status.get("phase") == "Made")
    assert made == [0]


async def test_a_status_is_stored_when_the_process_stops_in_mid_handler(rig):
    reached = asyncio.Event()

    async def reconcile(obj, ctx):
        ctx.status["id"] = "made"
        reached.set()
        await asyncio.Event().wait()

    async with rig.running(controller(reconcile)):
        widget = await rig.make()
        await reached.wait()
        rig._runner.stop(grace=0.01)
        await rig._runner.stopped.wait()
    assert (await rig.kube.refresh(widget)).status == {"id": "made"}


async def test_a_thread_that_has_timed_out_cannot_write(rig):
    go_on, refused = threading.Event(), []

    def reconcile(obj, ctx):
        if refused:
            return
        kube, ctx.status["id"] = ctx.sync_kube, "made"
        go_on.wait(90)
        for write in (
            lambda: ctx.pin("a", 1),
            lambda: kube.create(config_map("a")),
            ctx.save_status,
        ):
            with pytest.raises(Interrupt, match="closed"):
                write()
        refused.append(True)

    async with rig.running(controller(reconcile, timeout=0.5)):
        widget = await rig.says(await rig.make(), "Error", "took longer")
        go_on.set()
        await until(lambda: refused)
    assert widget.status["id"] == "made"
    assert not (await rig.kube.refresh(widget)).annotations and not await rig.find(ConfigMap, "a")


async def test_an_exceptions_text_goes_to_the_log_alone(rig, caplog):
    async def fail():
        raise OSError("postgres://admin:hunter2@db")

    async def reconcile(obj, ctx):
        async with asyncio.TaskGroup() as tasks:
            await tasks.create_task(fail()) if obj.name == "group" else None
        await fail()

    async with rig.running(controller(reconcile)):
        shown = [await rig.says(await rig.make(n), "Error", "OSError") for n in ("plain", "group")]
        shown += await until(lambda: rig.kube.list(Event))
        await until(lambda: "hunter2" in caplog.text)
    assert "hunter2" not in str([obj.to_dict() for obj in shown])


async def test_ready_follows_failures_and_deletion_though_it_is_set_once(rig, either):
    at_cleanup = []

    def reconcile(obj, ctx):
        if obj.spec.get("fail"):
            raise OSError
        if obj.spec.get("wait"):
            raise finis.Wait("for a routine check", seconds=600)
        if not ready(obj):
            ctx.condition("Ready", True, "Made")

    def cleanup(obj, ctx):
        at_cleanup.append(ready(obj)["reason"])
        ctx.condition("Ready", True, "ByMistake")
        raise finis.Wait("for ever", seconds=600)

    operator = controller(either(reconcile), either(cleanup))
    async with rig.running(operator):
        widget = await rig.when(await rig.make(), ready)
        await rig.kube.patch(widget, {"spec": {"wait": True}})
        assert ready(await rig.says(widget, "Waiting"))["status"] == "True"
    await rig.kube.patch(widget, {"spec": {"fail": True}})
    async with rig.running(operator):
        assert ready(await rig.says(widget, "Error"))["status"] == "False"
        await rig.kube.patch(widget, {"spec": {"fail": None, "wait": None}})
        await rig.when(widget, lambda o: ready(o)["status"] == "True")
        await rig.kube.delete(widget)
        assert ready(await rig.says(widget, "Waiting", "for ever"))["status"] == "False"
    assert at_cleanup[0] == "Deleting"
    await rig.kube.remove_finalizer(widget, FINALIZER)


async def test_another_controllers_ready_is_left_alone(rig):
    widget = await rig.make()
    theirs = {"phase": "Issued", "conditions": [{"type": "Ready", "status": "True"}]}
    await rig.kube.patch(widget, {"status": theirs}, subresource="status")
    async with rig.running(controller(lambda obj, ctx: 1 / 0)):
        await rig.says(widget, "Error")
        await rig.poke(widget)
        await rig.settled()
    assert ready(await rig.kube.refresh(widget))["status"] == "True"


async def test_a_fight_over_a_childs_field_is_slowed_down_and_reported(rig):
    async def rival():
        async for change in rig.kube.watch(ConfigMap, field_selector="metadata.name=child"):
            if change.object["data"]["mode"] == "ours":
                await rig.kube.patch(ConfigMap, "child", {"data": {"mode": "theirs"}})

    async def reconcile(obj, ctx):
        ctx.child(config_map("child", mode="ours"))

    async with rig.running(controller(reconcile)):
        fighting = asyncio.create_task(rival())
        widget = await rig.make()
        (event,) = await until(lambda: rig.kube.list(Event, field_selector="reason=SlowedDown"))
        fighting.cancel()
    assert event["involvedObject"]["uid"] == widget.uid and "data.mode" in event["message"]

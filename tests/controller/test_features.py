"""Tasks, sources, what a lifespan yields, the last spec, children made again, and pausing."""

import asyncio
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest

import finis
from finis.kinds import ConfigMap, Event
from finis.names import PAUSE_ANNOTATION
from tests.controller.rig import API, FINALIZER, config_map, controller
from tests.support import until


@pytest.mark.parametrize("style", ["def", "async def"])
async def test_a_task_runs_from_the_finalizer_until_the_cleanup(rig, style):
    log = []

    def begin(obj):
        log.append(("start", obj.spec["size"], obj.finalizers))
        if len(log) == 1:
            raise OSError("a password")

    def blocking(obj, ctx):
        begin(obj)
        ctx.stopping.wait(90)
        # Long enough for a cleanup that does not wait to show itself.
        time.sleep(0.1)
        log.append("stop")

    async def awaiting(obj, ctx):
        begin(obj)
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.1)
            log.append("stop")

    async def cleanup(obj, ctx):
        log.append("cleanup")
        return finis.DONE

    operator = controller(None, cleanup, task=blocking if style == "def" else awaiting)
    async with rig.running(operator):
        widget = await rig.make(spec={"size": 1})
        await until(lambda: len(log) == 2)
        await rig.poke(widget)
        await rig.kube.patch(widget, {"spec": {"size": 2}})
        await until(lambda: len(log) == 4)
    async with rig.running(operator):
        await until(lambda: len(log) == 6)
        await rig.kube.delete(widget)
        await rig.gone(widget)
    one, two = (("start", size, (FINALIZER,)) for size in (1, 2))
    assert log == [one, one, "stop", two, "stop", two, "stop", "cleanup"]
    (event,) = await rig.kube.list(Event, field_selector="reason=TaskFailed")
    assert "OSError" in event["message"] and "password" not in event["message"]


async def test_what_the_lifespan_yields_reaches_handlers_tasks_and_sources(rig):
    @asynccontextmanager
    async def opened(kube):
        yield cloud

    async def messages(shared):
        while True:
            yield await shared["queue"].get()

    async def task(obj, ctx):
        await ctx.lifespan(opened)["alarm"].wait()
        ctx.wake()

    def reconcile(obj, ctx):
        ctx.status["size"] = ctx.lifespan(opened)["size"]

    cloud = {"size": 1, "queue": asyncio.Queue(), "alarm": asyncio.Event()}
    async with rig.running(controller(reconcile, lifespan=opened, sources=[messages], task=task)):
        widget = await rig.when(await rig.make(), lambda o: o.status)
        for size, nudge in enumerate(
            (lambda: cloud["queue"].put_nowait(f"{rig.namespace}/w"), cloud["alarm"].set), 2
        ):
            await rig.settled()
            cloud["size"] = size
            nudge()
            await rig.when(widget, lambda o, size=size: o.status["size"] == size)


async def test_the_last_spec_is_that_of_the_last_complete_reconcile(rig):
    moves = []

    def reconcile(obj, ctx):
        last, zone = ctx.last_spec(obj), obj.spec["zone"]
        if zone == "nowhere":
            raise finis.Blocked("no such zone")
        if last and last["zone"] != zone:
            moves.append((ctx.pinned("zone"), ctx.pin("zone", zone, replace=True)))
        ctx.status["zone"] = ctx.pin("zone", zone)

    async with rig.running(controller(reconcile)):
        widget = await rig.when(await rig.make(spec={"zone": "north"}), lambda o: o.status)
        await rig.says(await rig.kube.patch(widget, {"spec": {"zone": "nowhere"}}), "Blocked")
    await rig.kube.patch(widget, {"spec": {"zone": "south"}})
    async with rig.running(controller(reconcile)):
        await rig.when(widget, lambda o: o.status["zone"] == "south")
        await rig.poke(widget)
        await rig.settled()
    assert moves == [("north", "south")]


async def test_a_child_is_made_again_only_by_choice_and_only_if_the_new_one_is_valid(rig):
    def reconcile(obj, ctx):
        frozen = {**config_map("child", **obj.spec["data"]), "immutable": True}
        ctx.child(frozen, recreate=obj.spec.get("recreate", False))

    async with rig.running(controller(reconcile)):
        widget = await rig.make(spec={"data": {"a": "1"}})
        first = await rig.exists(ConfigMap, "child")
        await rig.says(await rig.kube.patch(widget, {"spec": {"data": {"a": "2"}}}), "Error")
        await rig.kube.patch(widget, {"spec": {"recreate": True, "data": {"no key": "x"}}})
        await rig.says(widget, "Error", "no key")
        assert await rig.kube.refresh(first)
        await rig.kube.patch(widget, {"spec": {"data": {"no key": None}}})
        await rig.gone(first)
        assert (await rig.exists(ConfigMap, "child"))["data"] == {"a": "2"}


async def test_a_child_with_values_that_exist_once_is_not_made_again(rig):
    def reconcile(obj, ctx):
        ctx.child(config_map("child", password="generated"), once=["data.password"], recreate=True)

    async with rig.running(controller(reconcile)):
        await rig.says(await rig.make(), "Error", "recreate= does not go with once=")


async def test_pausing_stops_the_task_though_the_spec_no_longer_fits(rig):
    @dataclass
    class Sized:
        size: int

    def task(obj, ctx):
        log.append("start")
        ctx.stopping.wait(90)
        log.append("stop")

    log = []
    async with rig.running(controller(kind=finis.Kind(API, "Widget", spec=Sized), task=task)):
        widget = await rig.make(spec={"size": 1})
        await until(lambda: log)
        paused = {"annotations": {PAUSE_ANNOTATION: "true"}}
        await rig.kube.patch(widget, {"metadata": paused, "spec": {"size": "large"}})
        await until(lambda: log == ["start", "stop"])


async def test_no_handler_runs_for_a_paused_object(rig):
    log = []

    async def cleanup(obj, ctx):
        log.append("cleanup")
        return finis.DONE

    async with rig.running(controller(lambda obj, ctx: log.append("reconcile"), cleanup)):
        widget = await rig.says(await rig.make(annotations={PAUSE_ANNOTATION: "true"}), "Paused")
        await rig.kube.delete(widget)
        await rig.settled()
        assert not log
        await rig.kube.patch(widget, {"metadata": {"annotations": {PAUSE_ANNOTATION: None}}})
        await rig.gone(widget)
    assert log == ["cleanup"]

"""What the server will not take costs no other field, child or cleanup, and gives nothing away."""

import asyncio
import json
import sys
from ipaddress import IPv4Address

import pytest

import finis
from finis._controller.rules.conditions import reason_of
from finis._kube.status import failure
from finis.kinds import ConfigMap, Event, Job, Pod, Secret
from finis.names import PINS_ANNOTATION
from tests.controller.rig import Disk, config_map, controller, done
from tests.support import until


@pytest.mark.parametrize("kind", [Job, Pod])
async def test_a_refused_childs_values_reach_the_log_alone(rig, caplog, kind):
    def reconcile(obj, ctx):
        env = [{"name": "PASSWORD", "value": f"hunter{obj.spec['n']}"}]
        pod = {"restartPolicy": "Never", "containers": [{"name": "c", "image": "i", "env": env}]}
        spec = {"suspend": True, "template": {"spec": pod}} if kind == Job else pod
        head = {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": {"name": "child"}}
        ctx.child(head | {"spec": spec})

    async with rig.running(controller(reconcile, owns=[kind])):
        widget = await rig.make(spec={"n": 1})
        await rig.exists(kind, "child")
        await rig.kube.patch(widget, {"spec": {"n": 2}})
        why = "spec.template: Invalid value: field is immutable" if kind == Job else "may not"
        shown = await rig.says(widget, "Error", why)
        events = await until(lambda: rig.kube.list(Event, field_selector="reason=Error"))
        await until(lambda: "hunter2" in caplog.text)
    assert "hunter" not in str([shown.to_dict(), *(event.to_dict() for event in events)])


@pytest.mark.parametrize(
    ("cause", "kept"),
    [
        ('Invalid value: "a: \\"b": must be short', "Invalid value: must be short"),
        ('Invalid value: "pw": must be a date: "pw"', "Invalid value: must be a date: the value"),
        ('Invalid value: core.Pod{Env:{Value:"pw"}}: is fixed', "Invalid value: is fixed"),
        ('Unsupported value: "pw": supported: "a"', 'Unsupported value: supported: "a"'),
        ('Duplicate value: map[string]string{"k":"pw"}', "Duplicate value"),
        ('Invalid value: "array": no map: "array"', 'Invalid value: no map: "array"'),
        ("Required value: name it", "Required value: name it"),
    ],
)
def test_each_form_of_a_cause_loses_its_value_and_keeps_its_reason(cause, kept):
    details = {"causes": [{"field": "spec.x", "message": cause}]}
    status = {"kind": "Status", "reason": "Invalid", "message": f"spec.x: {cause}"}
    error = failure("do it", 422, json.dumps(status | {"details": details}).encode())
    assert error.redacted == f"cannot do it: spec.x: {kept}" and error.message.endswith(cause)


@pytest.mark.parametrize("kind", [ConfigMap, Secret])
async def test_a_child_with_a_field_of_the_wrong_type_spares_the_others(rig, kind):
    def reconcile(obj, ctx):
        ctx.child(config_map("bad", port=5432) | {"kind": kind.kind})
        ctx.child(config_map("good"))

    async with rig.running(controller(reconcile, owns=[ConfigMap, Secret])):
        widget = await rig.says(await rig.make(), "Error", "failed to create typed patch object")
        assert await rig.find(ConfigMap, "good")
    assert "5432" not in reason_of(widget, "test").message.partition("/bad:")[2]


@pytest.mark.parametrize("bad", ["not JSON", "too large", "against the schema"])
async def test_one_bad_field_costs_neither_the_others_nor_the_cleanup(rig, either, bad):
    made, removed = [], []
    value = {"not JSON": IPv4Address(1), "too large": "x" * 1_800_000, "against the schema": 7}[bad]

    def reconcile(obj, ctx):
        passes.append(obj.generation)
        if "disk" not in obj.status:
            made.append(len(made))
            ctx.status["disk"] = made[-1]
        ctx.status["phase"] = value

    def cleanup(obj, ctx):
        removed.append(obj.status["disk"])
        assert obj.status.get("phase") == (7 if bad == "against the schema" else None)
        return finis.DONE

    passes = []
    async with rig.running(controller(either(reconcile), either(cleanup), kind=Disk)):
        disk = await rig.make(kind=Disk)
        await until(lambda: len(passes) >= 3)
        await rig.says(disk, "Error")
        await rig.kube.delete(disk)
        await rig.gone(disk)
    assert made == removed == [0]


async def test_a_large_last_spec_needs_no_room_on_the_object(rig):
    def reconcile(obj, ctx):
        ctx.status["before"] = (ctx.last_spec(obj) or {}).get("n", 0)

    text = "x" * 140_000
    async with rig.running(controller(reconcile)):
        widget = await rig.make(spec={"n": 1, "text": text}, annotations={"applied": text})
        await rig.when(widget, lambda o: o.status.get("observedGeneration") == 1)
    await rig.kube.patch(widget, {"spec": {"n": 2}})
    seen = []
    async with rig.running(controller(lambda obj, ctx: seen.append(ctx.last_spec(obj)["n"]))):
        await until(lambda: seen)
    assert seen[0] == 1


async def test_a_cleanup_needs_no_room_for_the_mirror_of_its_pins(rig):
    def cleanup(obj, ctx):
        removed.append(ctx.pinned("disk"))
        return finis.DONE

    removed, mirror = [], PINS_ANNOTATION + "test"
    operator = controller(lambda obj, ctx: ctx.pin("disk", "d" * 5000), cleanup)
    async with rig.running(operator):
        widget = await rig.when(await rig.make(), lambda o: mirror in o.annotations)
    await rig.kube.patch(widget, {"metadata": {"annotations": {mirror: None, "a": "x" * 260_000}}})
    await rig.kube.delete(widget)
    async with rig.running(operator):
        await rig.gone(widget)
    assert removed == ["d" * 5000]


async def test_a_handler_or_task_that_exits_fails_only_its_own_object(rig, either):
    def reconcile(obj, ctx):
        if obj.name == "bad":
            sys.exit(2)
        ctx.status["fine"] = True

    def task(obj, ctx):
        started.append(obj.name)
        sys.exit(2)

    started = []
    async with rig.running(controller(either(reconcile), task=either(task))):
        await rig.says(await rig.make("bad"), "Error")
        await rig.when(await rig.make("good"), lambda o: o.status.get("fine"))
        await until(lambda: started.count("good") > 1)


async def test_an_exit_in_a_handlers_own_task_or_in_a_predicate_fails_only_that_pass(rig):
    async def leave():
        sys.exit(2)

    async def reconcile(obj, ctx):
        await asyncio.gather(leave())

    finalizer = finis.Finalizer(
        "example.com/x", done, needed=lambda o: o.name != "asked" or sys.exit(2)
    )
    async with rig.running(controller(reconcile, finalizers=[finalizer])):
        await rig.make("asked")
        await rig.says(await rig.make(), "Error", "RuntimeError")

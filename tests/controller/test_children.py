import base64
import secrets

import finis
from finis.kinds import ClusterRole, ConfigMap, Deployment, Namespace, Secret
from finis.names import CONTROLLER_LABEL, OWNER_ANNOTATION
from tests.controller.rig import API, Zone, config_map, controller
from tests.support import install_crd, new_namespace, unique, until


def deployment(name, **container):
    pod = {"containers": [{"name": "web", "image": "example.com/web", **container}]}
    spec = {
        "replicas": 0,
        "selector": {"matchLabels": {"app": name}},
        "template": {"metadata": {"labels": {"app": name}}, "spec": pod},
    }
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


async def from_spec(obj, ctx):
    ctx.child(config_map("child", **obj.spec))


async def test_a_life_costs_four_writes_and_no_read(rig):
    async def reconcile(obj, ctx):
        ctx.child(config_map("child", key="value"))
        ctx.status["url"] = "somewhere"

    async with rig.running(controller(reconcile)):
        rig.proxy.forget()
        widget = await rig.when(await rig.make(), lambda o: o.status)
        await rig.settled()
        await rig.kube.delete(widget)
        await rig.gone(widget)
        await rig.settled()
    assert [(r.verb, r.resource, r.subresource) for r in rig.sent()] == [
        ("patch", "widgets", ""),
        ("patch", "configmaps", ""),
        ("patch", "widgets", "status"),
        ("patch", "widgets", ""),
    ]


async def test_a_child_is_repaired_and_loses_only_the_fields_that_we_drop(rig):
    async with rig.running(controller(from_spec)):
        widget = await rig.make(spec={"a": "1", "b": "2"})
        child = await rig.exists(ConfigMap, "child")
        assert (child.controller.uid, child.controller.block_owner_deletion) == (widget.uid, True)
        await rig.kube.patch(child, {"data": {"a": "edited", "theirs": "x"}})
        await rig.when(child, lambda o: o["data"] == {"a": "1", "b": "2", "theirs": "x"})
        await rig.kube.patch(widget, {"spec": {"b": None}})
        await rig.when(child, lambda o: o["data"] == {"a": "1", "theirs": "x"})
        await rig.kube.patch(child, {"metadata": {"labels": None}})
        await rig.when(child, lambda o: CONTROLLER_LABEL in o.labels)
        await rig.kube.delete(child)
        assert (await rig.exists(ConfigMap, "child"))["data"] == {"a": "1"}


async def test_defaults_and_other_spellings_cause_no_writes(rig):
    async def reconcile(obj, ctx):
        ctx.child(deployment("web", args=[], stdin=False, resources={"limits": {"cpu": "0.5"}}))
        ctx.child({**config_map("text"), "kind": "Secret", "stringData": {"user": "admin"}})

    async with rig.running(controller(reconcile, owns=[Deployment, Secret])):
        widget = await rig.make()
        await rig.when(await rig.exists(Deployment, "web"), lambda o: o.status.get("conditions"))
        await until(lambda: rig.find(Secret, "text"))
        await rig.settled()
        rig.proxy.forget()
        await rig.poke(widget)
        await rig.settled()
    assert not rig.sent()


async def test_a_new_child_is_returned_as_it_was_made_and_costs_no_second_run(rig):
    seen = []

    async with rig.running(
        controller(lambda obj, ctx: seen.append(ctx.child(config_map("a")).uid))
    ):
        await rig.when(await rig.make(), lambda o: o.status)
        await rig.settled()
    assert seen == [(await rig.kube.get(ConfigMap, "a")).uid]


async def test_once_keeps_a_generated_password(rig):
    seen = set()

    async def reconcile(obj, ctx):
        whole = {**config_map("whole"), "kind": "Secret"}
        whole["stringData"] = {"password": secrets.token_hex()}
        part = {**config_map("part"), "kind": "Secret"}
        part["stringData"] = {"db.password": secrets.token_hex(), "user": obj.spec["user"]}
        first = ctx.child(whole, once=True)["data"]["password"]
        second = ctx.child(part, once=["stringData.db.password"])["data"]["db.password"]
        seen.add((first, second))

    operator = controller(reconcile, owns=[Secret])
    async with rig.running(operator):
        widget = await rig.when(await rig.make(spec={"user": "a"}), lambda o: o.status)
    async with rig.running(operator):
        await rig.kube.patch(widget, {"spec": {"user": "b"}})
        part = await rig.kube.get(Secret, "part")
        part = await rig.when(part, lambda o: base64.b64decode(o["data"]["user"]) == b"b")
        await rig.settled()
    whole = await rig.kube.get(Secret, "whole")
    assert seen == {(whole["data"]["password"], part["data"]["db.password"])}


async def test_a_child_that_the_server_refuses_shows_why_and_spares_the_others(rig):
    async def reconcile(obj, ctx):
        ctx.child(config_map("Not_A_Name"))
        ctx.child(config_map("fine"))
        ctx.status["phase"] = "Trying"

    async with rig.running(controller(reconcile)):
        widget = await rig.says(await rig.make(), "Error", "Not_A_Name")
    assert widget.status["phase"] == "Trying" and "observedGeneration" not in widget.status
    assert await rig.find(ConfigMap, "fine")


async def test_a_kind_that_is_not_declared_is_named(rig):
    async with rig.running(controller(from_spec, owns=[])):
        await rig.says(await rig.make(), "Error", "add ConfigMap (v1) to owns=")


async def test_the_handler_can_catch_not_owned(rig):
    async def reconcile(obj, ctx):
        try:
            ctx.child(config_map("child"))
        except finis.NotOwned as error:
            ctx.status["taken by"] = error.existing.uid

    async with rig.running(controller(reconcile)):
        first = await rig.when(await rig.make("first"), lambda o: o.status)
        second = await rig.when(await rig.make("second"), lambda o: "taken by" in o.status)
    child = await rig.kube.get(ConfigMap, "child")
    assert (child.controller.uid, second.status["taken by"]) == (first.uid, child.uid)


async def test_a_terminating_namespace_is_raised_from_the_call(rig, control_plane):
    doomed = new_namespace(control_plane)
    anchor = config_map("anchor", doomed)
    anchor["metadata"]["finalizers"] = ["example.com/anchor"]
    anchor = await rig.kube.create(anchor)
    await rig.kube.delete(Namespace, doomed)

    async def reconcile(obj, ctx):
        try:
            ctx.child(config_map("late", doomed))
        except finis.NamespaceTerminating:
            ctx.status["phase"] = "Too late"

    name = unique("zone")
    operator = controller(reconcile, None, kind=Zone, when=lambda obj: obj.name == name)
    async with rig.running(operator, namespace=doomed):
        await rig.when(await rig.make(name, Zone), lambda o: o.status.get("phase") == "Too late")
    await rig.kube.remove_finalizer(anchor, "example.com/anchor")


async def test_adopt_claims_a_namesake_and_keeps_the_fields_that_we_never_wrote(rig):
    async def reconcile(obj, ctx):
        ctx.child(config_map("child", **obj.spec), adopt=lambda it: "claim" in it.labels)

    made_by_hand = config_map("child", a="1", b="old", key="the only copy")
    made_by_hand["metadata"]["finalizers"] = ["example.com/theirs"]
    child = await rig.kube.create(made_by_hand)
    async with rig.running(controller(reconcile)):
        widget = await rig.says(await rig.make(spec={"a": "1", "b": "2"}), "NotOwned", "no owner")
        await rig.kube.apply(
            {**config_map("child"), "metadata": {"name": "child", "labels": {"claim": "yes"}}},
            field_manager="someone",
        )
        await rig.when(child, lambda o: o.controller and o["data"]["b"] == "2")
        await rig.kube.patch(widget, {"spec": {"b": None}})
        child = await rig.when(child, lambda o: o["data"] == {"a": "1", "key": "the only copy"})
    assert child.finalizers == ("example.com/theirs",) and child.labels["claim"] == "yes"


async def test_an_orphaning_delete_spares_children_without_a_reference(rig, collector):
    role = {"apiVersion": ClusterRole.api_version, "kind": "ClusterRole"}

    async def reconcile(obj, ctx):
        ctx.child({**role, "metadata": {"name": f"{obj.namespace}-{obj.name}"}})

    async with rig.running(controller(reconcile, owns=[ClusterRole])):
        for cascade in ("orphan", "background"):
            widget = await rig.make(cascade)
            await rig.exists(ClusterRole, f"{rig.namespace}-{cascade}")
            await rig.kube.delete(widget, cascade=cascade)
            await rig.gone(widget)
    assert await rig.find(ClusterRole, f"{rig.namespace}-background") is None
    kept = await rig.kube.get(ClusterRole, f"{rig.namespace}-orphan")
    assert OWNER_ANNOTATION not in kept.annotations


async def test_a_child_is_not_made_again_for_a_parent_that_is_gone(rig):
    async with rig.running(controller(from_spec, None)):
        widget = await rig.make()
        child = await rig.exists(ConfigMap, "child")
        await rig.settled()
        rig.proxy.forget()
        with rig.proxy.hold_watches(resource="widgets"):
            await rig.kube.delete(widget)
            await rig.kube.delete(child)
            await until(lambda: rig.sent())
            await rig.idle()
    assert not rig.sent(verb="write")


async def test_an_optional_kind_is_not_waited_for_and_is_noticed(rig, control_plane):
    late = finis.Kind(API, unique("Late").replace("-", ""))

    async def reconcile(obj, ctx):
        ctx.status["served"] = ctx.serves(late)
        if ctx.serves(late):
            ctx.child({"apiVersion": API, "kind": late.kind, "metadata": {"name": "child"}})

    async with rig.running(controller(reconcile, owns=[finis.optional(late)])):
        widget = await rig.when(await rig.make(), lambda o: o.status.get("served") is False)
        install_crd(control_plane, API, late.kind)
        await rig.exists(late, "child")
        await rig.kube.delete(
            finis.kinds.CustomResourceDefinition, f"{late.kind.lower()}s.{late.group}"
        )
        await rig.when(widget, lambda o: o.status["served"] is False)

"""`get`, `list` and `hold`."""

import json

import finis
from finis.kinds import ConfigMap, CustomResourceDefinition, Secret
from finis.names import HOLD_FINALIZER, HOLDS_ANNOTATION
from tests.controller.rig import API, FINALIZER, config_map, controller, engine_of, is_record
from tests.support import crd_name, drop_version, install_crd, unique, until

HELD = (HOLD_FINALIZER + "test",)


def secret(name):
    return {**config_map(name, key="c2VjcmV0"), "kind": "Secret"}


async def holding(obj, ctx):
    ctx.hold(Secret, obj.spec["secret"])
    ctx.status["holds"] = obj.spec["secret"]


async def test_get_runs_again_on_a_change_and_fetches_a_body_once(rig):
    def reconcile(obj, ctx):
        settings = ctx.get(ConfigMap, "settings")
        ctx.status["size"] = settings["data"]["size"] if settings else "none"

    async with rig.running(controller(reconcile, reads=[ConfigMap])):
        widget = await rig.when(await rig.make(), lambda o: o.status.get("size") == "none")
        settings = await rig.kube.create(config_map("settings", size="1"))
        await rig.when(widget, lambda o: o.status["size"] == "1")
        await rig.when(await rig.make("other"), lambda o: o.status.get("size") == "1")
        assert len(rig.sent(verb="get", resource="configmaps")) == 1
        await rig.kube.patch(settings, {"data": {"size": "2"}})
        await rig.when(widget, lambda o: o.status["size"] == "2")
        await rig.kube.delete(settings)
        await rig.when(widget, lambda o: o.status["size"] == "none")


async def test_list_follows_its_selector(rig):
    async def reconcile(obj, ctx):
        ctx.status["found"] = [c["data"]["n"] for c in ctx.list(ConfigMap, selector="pick")]

    async with rig.running(controller(reconcile, reads=[ConfigMap])):
        widget = await rig.make()
        one = await rig.kube.create(config_map("one", n="1"))
        for value, found in (("yes", ["1"]), (None, [])):
            await rig.kube.patch(one, {"metadata": {"labels": {"pick": value}}})
            await rig.when(widget, lambda o, found=found: o.status.get("found") == found)


async def test_cleanup_reads_live(rig):
    seen = []

    async def cleanup(obj, ctx):
        seen.append((ctx.get(ConfigMap, "late"), len(ctx.list(ConfigMap))))
        return finis.DONE

    async with rig.running(controller(None, cleanup, reads=[ConfigMap])):
        widget = await rig.held(await rig.make())
        with rig.proxy.hold_watches(resource="configmaps"):
            await rig.kube.create(config_map("late"))
            await rig.kube.delete(widget)
            await rig.gone(widget)
    assert [(late.name, count) for late, count in seen] == [("late", 2)]


async def test_another_namespace_does_not_read_as_empty(rig):
    async def reconcile(obj, ctx):
        ctx.get(ConfigMap, "settings", namespace="kube-system")

    async with rig.running(controller(reconcile, reads=[ConfigMap])):
        await rig.says(await rig.make(), "Error", "out of reach")


async def test_a_kind_whose_version_is_dropped_does_not_read_as_empty(rig, control_plane):
    kind = install_crd(control_plane, API, unique("Tenant").replace("-", ""))

    async def reconcile(obj, ctx):
        for tenant in ctx.list(kind):
            ctx.child(config_map(tenant.name))

    await rig.make("a", kind)
    async with rig.running(controller(reconcile, reads=[kind])):
        widget = await rig.make()
        child = await rig.exists(ConfigMap, "a")
        drop_version(control_plane, kind)
        await rig.says(widget, "Error", "not served")
        assert await rig.kube.refresh(child)
    await rig.kube.delete(CustomResourceDefinition, crd_name(kind))


async def test_a_hold_recorded_on_a_kind_that_is_no_longer_read_just_ends(rig, kubeconfig, caplog):
    widget = await rig.make(spec={"secret": "key"})
    await rig.kube.create(secret("key"))
    record = {"uid": widget.uid, "values": {"1": ["v1", "Service", rig.namespace, "old"]}}
    key = HOLDS_ANNOTATION + "test"
    annotations = {key: json.dumps(record)}
    # As the controller, or the annotation would not be believed.
    async with finis.connect(kubeconfig, field_manager="test") as itself:
        await itself.patch(widget, {"metadata": {"annotations": annotations}})
    async with rig.running(controller(holding, reads=[Secret])):
        await rig.when(widget, lambda o: "Service" not in o.annotations.get(key, "Service"))
        await rig.settled()
    assert "Service" not in caplog.text


async def test_a_hold_ends_with_its_last_holder_and_never_fetches_the_secret(rig):
    async with rig.running(controller(holding, reads=[Secret])):
        first = await rig.says(await rig.make("a", spec={"secret": "key"}), "Waiting", "not exist")
        key = await rig.kube.create(secret("key"))
        second = await rig.make("b", spec={"secret": "key"})
        for widget in (first, second):
            await rig.when(widget, lambda o: o.status.get("holds"))
        await rig.kube.delete(first)
        await rig.gone(first)
        await rig.settled()
        assert (await rig.kube.refresh(key)).finalizers == HELD
        await rig.kube.delete(key)
        late = await rig.says(await rig.make("c", spec={"secret": "key"}), "Blocked", "deleted")
        await rig.kube.create(secret("new"))
        await rig.kube.patch(second, {"spec": {"secret": "new"}})
        await rig.gone(key)
        await rig.says(late, "Waiting")
    requests = [r for r in rig.proxy.requests(resource="secrets") if not is_record(r)]
    assert all("PartialObjectMetadata" in request.headers["Accept"] for request in requests)


async def test_a_hold_ends_though_its_holder_went_by_force_while_we_were_down(rig):
    operator = controller(holding, reads=[Secret])
    key = await rig.kube.create(secret("key"))
    async with rig.running(operator):
        widget = await rig.when(await rig.make(spec={"secret": "key"}), lambda o: o.status)
    await rig.kube.delete(await rig.kube.remove_finalizer(widget, FINALIZER))
    assert (await rig.kube.refresh(key)).finalizers == HELD
    async with rig.running(operator):
        await rig.when(key, lambda o: not o.finalizers)


async def test_a_hold_outlasts_a_cache_that_has_missed_its_holder(rig):
    key = await rig.kube.create(secret("key"))
    async with rig.running(controller(holding, reads=[Secret])):
        first = await rig.when(await rig.make("a", spec={"secret": "key"}), lambda o: o.status)
        await rig.settled()
        with rig.proxy.hold_watches(resource="widgets"):
            # As another shard would: a holder that this process does not cache.
            second = await rig.make("b", spec={"secret": "key"})
            ((name, record),) = first.annotations.items()
            theirs = {name: record.replace(first.uid, second.uid)}
            await rig.kube.patch(second, {"metadata": {"annotations": theirs}})
            rig.proxy.forget()
            engine_of(rig).holds.forget(first.uid, {})
            await until(lambda: rig.sent(verb="list", resource="widgets"))
            await rig.idle()
    assert not rig.sent(verb="write", resource="secrets")
    assert (await rig.kube.refresh(key)).finalizers == HELD

import asyncio
from dataclasses import dataclass

import pytest

import finis
from finis.kinds import ConfigMap, Namespace
from tests.kube.common import config_map
from tests.support import get, install_crd, new_namespace, unique

A, B = "example.com/a", "example.com/b"


@pytest.fixture(scope="module")
def widget_kind(control_plane):
    return install_crd(control_plane, "client.wire.test/v1", "Widget")


@pytest.fixture
def widget(widget_kind):
    return {"apiVersion": widget_kind.api_version, "kind": "Widget", "metadata": {"name": "w"}}


@pytest.fixture
def stored(control_plane, namespace):
    return lambda name: get(control_plane, f"/api/v1/namespaces/{namespace}/configmaps/{name}")


async def test_get_and_list(kube, control_plane):
    mark, elsewhere = unique("mark"), new_namespace(control_plane)
    here = await kube.create(config_map("a", labels={mark: "1"}) | {"data": {"k": "v"}})
    await kube.create(config_map("b", labels={mark: "2"}), namespace=elsewhere)
    assert (await kube.get(ConfigMap, "a"))["data"] == {"k": "v"}
    assert "data" not in await kube.get(ConfigMap, "a", metadata_only=True)
    assert (await kube.get(Namespace, elsewhere)).namespace is None

    async def listed(**options):
        return sorted(obj.name for obj in await kube.list(ConfigMap, **options))

    assert await listed(selector=mark) == ["a"]
    assert await listed(selector=mark, namespace=elsewhere) == ["b"]
    assert await listed(selector=f"{mark} in (1, 2)", all_namespaces=True) == ["a", "b"]
    assert await listed(selector={mark: "2"}, all_namespaces=True) == ["b"]
    assert await listed(field_selector="metadata.name=a") == ["a"]
    [bare] = await kube.list(ConfigMap, selector=mark, metadata_only=True)
    assert (bare.ref, "data" in bare) == (here.ref, False)


async def test_a_typed_kind_gives_a_typed_spec(kube, widget, widget_kind):
    @dataclass
    class Spec:
        size: int

    await kube.create(widget | {"spec": {"size": 3}})
    typed = finis.Kind(widget_kind.api_version, "Widget", spec=Spec)
    assert (await kube.get(typed, "w")).spec == Spec(3)
    assert [obj.spec for obj in await kube.list(typed)] == [Spec(3)]


async def test_names_stay_text_in_urls(kube):
    kind = finis.Kind("rbac.authorization.k8s.io/v1", "Role")
    name = "a b:c?watch=true#é"
    await kube.create({"apiVersion": kind.api_version, "kind": "Role", "metadata": {"name": name}})
    assert (await kube.get(kind, name)).name == name
    for bad in ("", "..", "a/b", "caf\udce9"):
        with pytest.raises(finis.InputError):
            await kube.delete(kind, bad)


async def test_no_name_is_not_the_whole_kind(kube):
    with pytest.raises(finis.InputError):
        await kube.get(ConfigMap, None)


async def test_apply_stores_text_as_it_is(kube, stored):
    data = {"k": "é😀 \x85 \u2028 \u2029 \\\x85 \x7f\x80\x9f\ufffe\uffff"}
    await kube.apply(config_map("a") | {"data": data})
    assert stored("a")["data"] == data


async def test_an_objects_labels_can_be_written_to_another(kube, stored):
    first = await kube.create(config_map("a", labels={"app": "shop"}))
    await kube.create(config_map("b", labels=first.labels))
    assert stored("b")["metadata"]["labels"] == {"app": "shop"}


async def test_text_that_is_not_unicode_is_refused_unquoted(kube):
    secret = config_map("a") | {"kind": "Secret", "stringData": {"k": "hunter2\udce9"}}
    with pytest.raises(finis.InputError, match="it is not JSON") as caught:
        await kube.create(secret)
    assert "hunter2" not in repr(caught.value)
    assert "udce9" not in repr(caught.value)


async def test_apply_owns_its_fields(kube):
    await kube.apply(config_map("a") | {"data": {"k": "1", "gone": "1"}})
    assert (await kube.apply(config_map("a") | {"data": {"k": "1"}}))["data"] == {"k": "1"}
    rival = config_map("a") | {"data": {"k": "2"}}
    with pytest.raises(finis.Conflict):
        await kube.apply(rival, field_manager="rival")
    assert (await kube.apply(rival, field_manager="rival", force=True))["data"] == {"k": "2"}


async def test_patch_and_replace(kube):
    obj = await kube.create(config_map("a"))
    await kube.patch(obj, {"data": {"x": "1"}})
    fresh = await kube.patch(ConfigMap, "a", [{"op": "add", "path": "/data/y", "value": "2"}])
    assert fresh["data"] == {"x": "1", "y": "2"}
    with pytest.raises(finis.Conflict):
        await kube.replace(obj.to_dict())
    assert (await kube.replace(fresh.to_dict() | {"data": {"z": "3"}}))["data"] == {"z": "3"}


async def test_a_dry_run_changes_nothing(kube, stored):
    await kube.create(config_map("new"), dry_run=True)
    await kube.apply(config_map("new"), dry_run=True)
    assert stored("new") is None
    obj = await kube.create(config_map("a"))
    before = stored("a")
    await kube.patch(obj, {"data": {"k": "v"}}, dry_run=True)
    await kube.replace(obj.to_dict() | {"data": {"k": "v"}}, dry_run=True)
    await kube.delete(obj, dry_run=True)
    await kube.delete(ConfigMap, "a", cascade="foreground", dry_run=True)
    assert stored("a") == before


async def test_delete(kube, stored):
    await kube.create(config_map("a"))
    assert await kube.delete(ConfigMap, "a") is None
    assert stored("a") is None
    assert await kube.delete(ConfigMap, "a") is None
    held = await kube.create(config_map("held", finalizers=[A]))
    await kube.patch(held, {"data": {"k": "v"}})
    with pytest.raises(finis.Conflict):
        await kube.delete(held, if_unchanged=True)
    assert (await kube.delete(held)).deleting
    assert (await kube.add_finalizer(held, B)).finalizers == (A,)
    assert await kube.remove_finalizer(held, A) is None
    assert stored("held") is None


async def test_racing_finalizer_writes_lose_none(kube, stored):
    obj = await kube.create(config_map("a", finalizers=[A]))
    names = [f"example.com/n{number}" for number in range(8)]
    await asyncio.gather(*(kube.add_finalizer(obj, name) for name in names))
    obj = await kube.refresh(obj)
    assert sorted(obj.finalizers) == [A, *names]
    await asyncio.gather(*(kube.remove_finalizer(obj, name) for name in names))
    assert stored("a")["metadata"]["finalizers"] == [A]


async def test_nothing_aimed_at_an_object_hits_its_namesake(kube, widget):
    widget["metadata"]["finalizers"] = [A]
    old = await kube.create(widget)
    await kube.delete(await kube.remove_finalizer(old, A))
    new = await kube.create(widget)
    for subresource, field in ((None, "spec"), ("status", "status")):
        for patch in ({field: {"k": 1}}, [{"op": "add", "path": f"/{field}", "value": {"k": 1}}]):
            with pytest.raises((finis.Conflict, finis.Invalid)):
                await kube.patch(old, patch, subresource=subresource)
    assert await kube.refresh(old) is None
    assert await kube.add_finalizer(old, B) is None
    assert await kube.remove_finalizer(old, A) is None
    assert await kube.delete(old) is None
    assert (await kube.refresh(new)).resource_version == new.resource_version
    assert (await kube.patch(new, {"status": {"k": 1}}, subresource="status")).status == {"k": 1}


async def test_a_missing_subresource_is_not_a_missing_kind(kube):
    obj = await kube.create(config_map("a"))
    with pytest.raises(finis.NotFound):
        await kube.patch(obj, {"status": {}}, subresource="status")


async def test_an_event_is_recorded_once(kube):
    obj = await kube.create(config_map("a"))
    for _ in range(2):
        await kube.event(obj, "Tested", "all is well")
    [event] = await kube.list(finis.Kind("v1", "Event"))
    assert (event["involvedObject"]["uid"], event["message"]) == (obj.uid, "all is well")


async def test_bad_input_is_refused(kube, stored):
    calls = {
        "no apiVersion": lambda: kube.create({"kind": "ConfigMap"}),
        "no metadata.name": lambda: kube.apply({"apiVersion": "v1", "kind": "ConfigMap"}),
        "not JSON": lambda: kube.create(config_map("a") | {"data": {"k": object()}}),
        "is for namespace": lambda: kube.create(config_map("a", namespace="x"), namespace="y"),
        "cascade": lambda: kube.delete(ConfigMap, "a", cascade="all"),
        "a Kind and a name": lambda: kube.delete(ConfigMap),
        "is no Kind": lambda: kube.list("configmaps"),
    }
    for message, call in calls.items():
        with pytest.raises(finis.InputError, match=message):
            await call()
    assert stored("a") is None

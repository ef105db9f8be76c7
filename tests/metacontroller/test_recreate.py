"""What may, and what may not, get a child deleted under Recreate."""

import json

import pytest

from finis.controllers.metacontroller._gojson import encode
from finis.controllers.metacontroller._record import creation, update
from finis.controllers.metacontroller._recreate import would_stay
from tests.metacontroller.rig import (
    DECORATED_BY,
    RECORD,
    config_map,
    manifest,
    reference,
    rule,
    uid,
)
from tests.support import create, eventually, get, unique

both_strategies = pytest.mark.parametrize("server_side", [False, True], ids=["merge", "apply"])


def pod(runtime, *keys):
    tolerations = [{"key": key, "operator": "Exists"} for key in keys]
    containers = [{"name": "c", "image": "i", "resources": {"limits": {"cpu": "1000m"}}}]
    spec = {"runtimeClassName": runtime, "tolerations": tolerations, "containers": containers}
    return manifest("Pod", "a", spec=spec)


@pytest.fixture
def runtime(control_plane):
    """A RuntimeClass adds its toleration when a Pod is created, and not when it is updated."""
    name, scheduling = unique("sandbox"), {"tolerations": [{"key": "added", "operator": "Exists"}]}
    head = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}}
    create(control_plane, {**head, "handler": "sandbox", "scheduling": scheduling})
    return name


@both_strategies
@pytest.mark.parametrize("method", ["Recreate", "InPlace"])
def test_what_admission_adds_to_a_pod_is_no_difference(idle, runtime, method, server_side):
    rig = idle
    rig.decorator(rule("Pod", method), sync={"attachments": [pod(runtime, "one", "two")]})
    parent = rig.parent()
    rig.start(server_side_apply=server_side)
    child = rig.wait("Pod", "a")
    rig.stop()
    rig.start(server_side_apply=server_side)
    rig.poke(parent)
    assert rig.field(child, "spec") == child["spec"] and uid(rig.read(child)) == uid(child)
    assert rig.events(parent, "SyncError") == []
    if method == "Recreate":
        rig.hooks.replies["sync"] = {"attachments": [pod(runtime, "one")]}
        rig.poke(parent)
        eventually(lambda: uid(rig.read(child)) not in (None, uid(child)))


def test_a_pod_stays_when_admission_changes_its_mind(idle, runtime):
    rig = idle
    rig.decorator(rule("Pod", "Recreate"), sync={"attachments": [pod(runtime, "one")]})
    parent = rig.parent()
    rig.start()
    child = rig.wait("Pod", "a")
    rig.stop()
    rig.plane.request("DELETE", f"/apis/node.k8s.io/v1/runtimeclasses/{runtime}")
    rig.start()
    rig.poke(parent)
    assert uid(rig.read(child)) == uid(child)


@both_strategies
def test_an_immutable_child_is_replaced_but_not_by_one_that_is_invalid(idle, server_side):
    rig = idle
    rig.start(server_side_apply=server_side)
    frozen = {**config_map("a", v="1"), "immutable": True}
    rig.decorator(rule("ConfigMap", "Recreate"), sync={"attachments": [frozen]})
    parent = rig.parent()
    child = rig.wait("ConfigMap", "a")
    rig.hooks.replies["sync"] = {"attachments": [{**frozen, "data": {"no key": "2"}}]}
    rig.poke(parent)
    rig.event(parent, "SyncError", "could not be made anew")
    assert rig.read(child) == child
    rig.hooks.replies["sync"] = {"attachments": [{**frozen, "data": {"v": "2"}}]}
    rig.poke(parent)
    eventually(lambda: rig.field(child, "data") == {"v": "2"})


def test_an_event_quotes_no_value_of_a_successor_that_the_server_refuses(rig):
    rig.decorator(rule("ConfigMap", "Recreate"), sync={"attachments": [config_map("a")]})
    parent = rig.parent()
    rig.wait("ConfigMap", "a")
    rig.hooks.replies["sync"] = {"attachments": [config_map("a", {"labels": {"l": "hunter2!"}})]}
    rig.poke(parent)
    assert "hunter2" not in rig.event(parent, "SyncError", "metadata.labels")["message"]


def test_a_pod_is_not_replaced_by_one_that_admission_forbids_but_a_quota_is_no_bar(rig):
    def want(image, **spec):
        wanted = manifest("Pod", "a", spec={"containers": [{"name": "c", "image": image}], **spec})
        rig.hooks.replies["sync"] = {"attachments": [wanted]}

    level = {"pod-security.kubernetes.io/enforce": "baseline"}
    rig.patch(rig.get("Namespace", rig.namespace), {"metadata": {"labels": level}})
    want("1")
    rig.decorator(rule("Pod", "Recreate"), sync=rig.hook("sync"))
    parent = rig.parent()
    child = rig.wait("Pod", "a")
    for spec, cause in [({"hostPID": True}, "PodSecurity"), ({"serviceAccountName": "x"}, '"x"')]:
        want("2", **spec)
        rig.poke(parent)
        rig.event(parent, "SyncError", cause)
        assert uid(rig.read(child)) == uid(child)

    quotas, one = f"/api/v1/namespaces/{rig.namespace}/resourcequotas", {"pods": "1"}
    rig.plane.request("POST", quotas, {"metadata": {"name": "q"}, "spec": {"hard": one}})
    eventually(lambda: get(rig.plane, f"{quotas}/q")["status"].get("used") == one)
    want("3")
    rig.poke(parent)
    eventually(lambda: uid(rig.read(child)) != uid(child))


def test_without_room_for_a_second_child_only_evidence_gets_one_deleted(rig):
    def dry_create(request):
        return request.verb == "create" and "dryRun" in request.query

    rig.decorator(rule("ConfigMap", "Recreate"), sync={"attachments": [config_map("a", v="1")]})
    parent = rig.parent()
    child = rig.wait("ConfigMap", "a")
    with rig.proxy.fail(403, times=None, where=dry_create):
        with rig.proxy.fail(403, times=None, verb="update", resource="configmaps"):
            rig.patch(child, {"data": {"v": "edited"}})
            rig.poke(parent)
            assert uid(rig.read(child)) == uid(child)
        rig.patch(child, {"data": {"v": "edited again"}})
        eventually(lambda: rig.field(child, "data") == {"v": "1"})
        rig.hooks.replies["sync"] = {"attachments": [config_map("a", v="2")]}
        rig.poke(parent)
        eventually(lambda: rig.field(child, "data") == {"v": "2"})


@pytest.mark.parametrize("empty", ["", None])
def test_the_record_is_the_go_programs_for_empty_namespaces_and_null_annotations(rig, empty):
    name = unique("child")
    wanted = manifest("Globe", name, {"namespace": empty, "annotations": {"note": None}})
    controller = rig.decorator(
        rule("Globe", "Recreate"), resources=[rig.parents("Globe")], sync={"attachments": [wanted]}
    )
    rig.parent(unique("p"), "Globe")
    record = json.loads(rig.wait("Globe", name)["metadata"]["annotations"][RECORD])
    annotations = {DECORATED_BY: controller["metadata"]["name"], "note": ""}
    assert record["metadata"] == {"name": name, "annotations": annotations}


@pytest.mark.parametrize(
    "recorded",
    [
        {"name": "a"},
        {"name": "a", "namespace": "ns", "annotations": {}, "labels": None},
        {"generateName": "a-", "namespace": "ns"},
        {"name": "a", "uid": "other", "annotations": {RECORD: "{}"}},
    ],
)
def test_other_spellings_of_a_record_are_no_change(recorded):
    owner = reference(manifest("Widget", "p", {"uid": "u"}))
    wanted = manifest("Part", "a", {"namespace": "ns"}, spec={"n": 2**63 + 1})
    live = creation(wanted, owner)
    live["metadata"]["annotations"][RECORD] = encode({**wanted, "metadata": recorded})
    assert update(live, wanted, owner, "metacontroller") is None


def test_a_new_child_counts_only_where_the_hook_has_a_say():
    def spec(image, *volumes):
        return {"image": image, "volumes": [{"name": name} for name in volumes]}

    live = spec("mirror/i", "a", "b", "token-1")
    assert would_stay(live, spec("i", "a", "b", "token-1"), spec("mirror/i", "a", "b", "token-2"))
    assert not would_stay(live, spec("j", "a", "b", "token-1"), spec("mirror/j", "a", "b"))
    assert not would_stay(live, spec("i", "b", "a", "token-1"), spec("mirror/i", "b", "a"))
    assert not would_stay(live, spec("i", "a", "token-1"), spec("mirror/i", "a", "token-2"))

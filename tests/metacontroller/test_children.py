"""Creating, updating and deleting children, with each method and each apply strategy."""

import json

import pytest

from tests.metacontroller.hooks import Raw
from tests.metacontroller.rig import RECORD, config_map, manifest, reference, rule, uid
from tests.support import eventually, new_namespace, unique

both_strategies = pytest.mark.parametrize("server_side", [False, True], ids=["merge", "apply"])


def want(rig, *children):
    rig.hooks.replies["sync"] = {"attachments": list(children)}


@both_strategies
@pytest.mark.parametrize(
    "method", [None, "OnDelete", "InPlace", "RollingInPlace", "Recreate", "RollingRecreate"]
)
def test_update_methods(idle, method, server_side):
    rig = idle
    rig.start(server_side_apply=server_side)
    rig.decorator(
        rule("ConfigMap", method), sync={"attachments": [config_map("a", v="1", old="1")]}
    )
    parent = rig.parent()
    child = rig.patch(rig.wait("ConfigMap", "a"), {"data": {"theirs": "1"}})
    assert (RECORD in child["metadata"]["annotations"]) != server_side
    rig.poke(parent)
    assert rig.read(child) == child

    want(rig, config_map("a", v="2"))
    rig.poke(parent)
    if method in (None, "OnDelete"):
        assert rig.read(child) == child
        rig.delete(child)
    in_place = "InPlace" in (method or "")
    expected = {"v": "2", "theirs": "1"} if in_place else {"v": "2"}
    eventually(lambda: rig.field(child, "data") == expected)
    assert (uid(rig.read(child)) == uid(child)) == in_place
    assert rig.field(child, "metadata", "ownerReferences") == [reference(parent)]


@both_strategies
@pytest.mark.parametrize("method", ["InPlace", "Recreate"])
def test_drift_is_undone(idle, method, server_side):
    idle.start(server_side_apply=server_side)
    idle.decorator(rule("ConfigMap", method), sync={"attachments": [config_map("a", v="1")]})
    idle.parent()
    child = idle.patch(idle.wait("ConfigMap", "a"), {"data": {"v": "edited"}})
    eventually(lambda: idle.field(child, "data") == {"v": "1"})
    assert (uid(idle.read(child)) == uid(child)) == (method == "InPlace")


def test_deletes_come_first_are_guarded_and_are_not_repeated(rig):
    held = config_map("held", {"finalizers": ["meta.test/hold"]})
    rig.decorator(rule("ConfigMap", "InPlace"), sync={"attachments": [held]})
    parent = rig.parent()
    child = rig.wait("ConfigMap", "held")
    rig.proxy.forget()
    want(rig, config_map("new"))
    assert "held" in rig.poke(parent).children["ConfigMap.v1"]
    want(rig, config_map("new"), {**held, "data": {"too": "late"}})
    rig.poke(parent)
    delete, create = rig.writes()
    assert (delete.verb, create.verb) == ("delete", "create")
    assert delete.json["preconditions"]["uid"] == uid(child)
    assert delete.json["propagationPolicy"] == "Background"

    rig.hooks.replies["sync"] = {"attachments": None}
    rig.patch(child, {"metadata": {"finalizers": None}})
    eventually(lambda: rig.get("ConfigMap", "new") is None)


def test_an_event_quotes_no_value_of_a_child_that_the_server_refuses(rig):
    child = config_map("c")
    child["metadata"].setdefault("labels", {})["login"] = "hunter2!"
    rig.composite(rule("ConfigMap"), sync={"children": [child]})
    assert "hunter2" not in rig.event(rig.parent(), "SyncError", "metadata.labels")["message"]


def test_one_failure_does_not_stop_the_others(rig):
    wanted = [config_map("Bad_1"), config_map("good"), config_map("Bad_2")]
    rig.composite(rule("ConfigMap"), sync={"children": wanted, "status": {"said": "so"}})
    parent = rig.parent()
    event = rig.event(parent, "SyncError", "Bad_1")
    assert event["message"].startswith("Sync error: ") and "Bad_2" in event["message"]
    assert (event["type"], event["source"]) == ("Warning", {"component": "metacontroller"})
    assert rig.get("ConfigMap", "good")
    assert rig.field(parent, "status", "said") == "so"


def test_a_lost_race_is_retried_without_an_event(rig):
    rig.decorator(rule("ConfigMap", "InPlace"), sync={"attachments": [config_map("a", v="1")]})
    parent = rig.parent()
    child = rig.wait("ConfigMap", "a")
    want(rig, config_map("a", v="2"))
    with rig.proxy.pause(verb="update", resource="configmaps") as held:
        rig.patch(parent, {"spec": {"n": 1}})
        eventually(lambda: held.hits)
        rig.patch(child, {"data": {"theirs": "1"}})
    eventually(lambda: rig.field(child, "data") == {"v": "2", "theirs": "1"})
    assert rig.events(parent) == []


def test_a_reply_about_one_parent_never_lands_on_its_namesake(rig):
    rig.decorator(sync=lambda call: {"status": {"for": uid(call.parent)}})
    with rig.proxy.pause(verb="update", resource="widgets") as held:
        old = rig.parent()
        eventually(lambda: held.hits)
        rig.delete(old)
        new = rig.parent()
    eventually(lambda: rig.field(new, "status") == {"for": uid(new)})
    assert held.requests[0].status == 409


@both_strategies
@pytest.mark.parametrize("method", ["InPlace", "Recreate"])
def test_an_echoed_child_is_kept_without_a_write(idle, method, server_side):
    def echo(call):
        return {"attachments": list(call.children["ConfigMap.v1"].values()) or [config_map("a")]}

    idle.start(server_side_apply=server_side)
    idle.decorator(rule("ConfigMap", method), sync=echo)
    parent = idle.parent()
    idle.patch(idle.wait("ConfigMap", "a"), {"data": {"theirs": "1"}})
    idle.poke(parent)
    idle.rest()
    assert len(idle.writes(resource="configmaps")) == 1


def test_an_echo_with_an_edit_is_written_once_and_can_be_given_up(rig):
    def edit(call):
        seen = call.children["ConfigMap.v1"].get("a") or config_map("a")
        return {"attachments": [{**seen, "data": {"v": call.parent["spec"]["v"]}}]}

    rig.decorator(rule("ConfigMap", "InPlace"), sync=edit)
    parent = rig.parent(spec={"v": "1"})
    child = rig.wait("ConfigMap", "a")
    rig.patch(parent, {"spec": {"v": "2"}})
    eventually(lambda: rig.field(child, "data") == {"v": "2"})
    rig.poke(parent)
    assert [write.verb for write in rig.writes()] == ["create", "update"]
    record = json.loads(rig.field(child, "metadata", "annotations", RECORD))
    assert record["metadata"].keys() == {"name", "namespace", "annotations", "ownerReferences"}
    assert RECORD not in record["metadata"]["annotations"]

    want(rig, config_map("a", v="3"))
    rig.poke(parent)
    assert rig.field(child, "data") == {"v": "3"}
    assert rig.field(child, "metadata", "ownerReferences") == [reference(parent)]


def test_a_child_too_large_for_its_record(rig):
    rig.decorator(rule("ConfigMap", "InPlace"), sync={})
    want(rig, config_map("a", big="x" * 300_000, gone="y" * 100))
    parent = rig.parent()
    child = rig.wait("ConfigMap", "a")
    assert len(child["metadata"]["annotations"][RECORD]) < 1000
    rig.poke(parent)
    assert len(rig.writes()) == 1
    want(rig, config_map("a", big="z" * 300_000))
    rig.poke(parent)
    assert rig.field(child, "data") == {"big": "z" * 300_000}


@both_strategies
def test_what_the_server_normalises_is_no_change(idle, server_side):
    container = {"name": "c", "image": "i", "env": [], "resources": {"limits": {"cpu": "1000m"}}}
    spec = {"containers": [container], "volumes": None, "terminationGracePeriodSeconds": 1.0}
    pod = manifest("Pod", "a", {"creationTimestamp": None}, spec=spec, status={})
    secret = manifest("Secret", "a", stringData={"password": "hunter2"})
    rules = rule("Pod", "Recreate"), rule("Secret", "Recreate")
    idle.decorator(*rules, sync={"attachments": [pod, secret]})
    parent = idle.parent()
    idle.start(server_side_apply=server_side)
    idle.wait("Secret", "a")
    # A new process has no memory of what it created.
    idle.stop()
    idle.start(server_side_apply=server_side)
    idle.poke(parent)
    assert len(idle.writes()) == 2
    idle.proxy.forget()
    idle.poke(parent)
    assert idle.proxy.requests(verb="write", resource="pods") == []


def test_server_side_apply_removes_a_leftover_record(rig):
    rig.decorator(rule("ConfigMap", "InPlace"), sync={"attachments": [config_map("a", v="1")]})
    parent = rig.parent()
    child = rig.wait("ConfigMap", "a")
    rig.stop()
    rig.start(server_side_apply=True, apply_manager="mine")
    rig.poke(parent)
    metadata = rig.field(child, "metadata")
    assert RECORD not in metadata["annotations"] and metadata["uid"] == uid(child)
    assert ("mine", "Apply") in {(e["manager"], e["operation"]) for e in metadata["managedFields"]}


def test_ports_that_share_a_number(rig):
    def service(*protocols):
        ports = [{"name": name.lower(), "port": 53, "protocol": name} for name in protocols]
        return manifest("Service", "dns", spec={"clusterIP": "None", "ports": ports})

    rig.decorator(rule("Service", "InPlace"), sync={"attachments": [service("TCP")]})
    parent = rig.parent()
    child = rig.wait("Service", "dns")
    want(rig, service("TCP", "UDP"))
    rig.poke(parent)
    assert [port["protocol"] for port in rig.field(child, "spec", "ports")] == ["TCP", "UDP"]


@both_strategies
def test_a_stranger_is_reported_and_its_name_taken_once_it_is_free(idle, server_side):
    idle.start(server_side_apply=server_side)
    idle.decorator(rule("ConfigMap", "InPlace"), sync={})
    parent = idle.parent()
    idle.poke(parent)
    want(idle, config_map("a", v="ours"))
    # The cache does not show it yet, so the create itself has to notice.
    with idle.proxy.hold_watches(resource="configmaps"):
        stranger = idle.create(config_map("a", v="theirs"))
        idle.poke(parent)
        assert idle.event(parent, "ChildNotOwned", f"{idle.namespace}/a")["type"] == "Warning"
    idle.rest()
    assert idle.read(stranger) == stranger
    idle.delete(stranger)
    eventually(lambda: idle.field(stranger, "data") == {"v": "ours"})


def test_a_child_of_an_undeclared_type_is_created_and_one_that_cannot_be_owned_is_not(rig):
    elsewhere = config_map("far", {"namespace": new_namespace(rig.plane)})
    wanted = [manifest("Part", "odd"), elsewhere, manifest("Globe", unique("wide"))]
    wanted.append(manifest("Namespace", unique("undeclared")))
    rig.decorator(rule("ConfigMap"), rule("Globe"), sync={"attachments": wanted})
    parent = rig.parent()
    rig.event(parent, "ChildNotWatched", "does not declare Part")
    rig.event(parent, "ChildRefused", "far is not created: in another namespace")
    for kind in ("Globe wide", "Namespace undeclared"):
        assert "is not created: in cluster" in rig.event(parent, "ChildRefused", kind)["message"]
    assert rig.get("Part", "odd")["metadata"]["ownerReferences"] == [reference(parent)]
    rig.rest()
    assert {write.resource for write in rig.writes()} == {"parts"}
    assert rig.events(parent, "SyncError") == []


@both_strategies
@pytest.mark.parametrize("method", ["InPlace", "Recreate"])
def test_children_that_the_server_names(idle, method, server_side):
    def sync(call):
        named = [config_map(name, v="1") for name in call.children["ConfigMap.v1"]]
        new = {**config_map("", v="1"), "metadata": {"generateName": "run-"}}
        return {"children": named + [new] * (2 - len(named))}

    idle.start(server_side_apply=server_side)
    idle.composite(rule("ConfigMap", method), sync=sync)
    idle.poke(parent := idle.parent())
    idle.poke(parent)
    names = [child["metadata"]["name"] for child in idle.list("ConfigMap", "controller-uid")]
    assert [name[:4] for name in names] == ["run-", "run-"]
    assert idle.proxy.count(verb="delete") == 0


def test_a_hook_that_never_settles_is_slowed_down_and_reported(rig):
    def sync(call):
        restless = call.parent["metadata"]["name"] == "restless"
        return {"status": {"at": call.at if restless else 0}}

    rig.composite(sync=sync)
    rig.event(rig.parent("restless"), "SlowedDown")
    rig.poke(calm := rig.parent("calm"))
    assert rig.events(calm) == []


def test_a_child_of_a_cluster_scoped_parent_needs_a_namespace_that_exists(rig):
    wanted = [config_map("a"), config_map("b", {"namespace": "no-such-place"})]
    rig.decorator(rule("ConfigMap"), resources=[rig.parents("Globe")], sync={"attachments": wanted})
    event = rig.event(rig.parent(unique("p"), "Globe"), "SyncError", "needs a metadata.namespace")
    assert "no-such-place" in event["message"]
    assert rig.get("ConfigMap", "a") is None


def test_an_owner_reference_from_the_hook_is_not_doubled(rig):
    def sync(call):
        own = {**reference(call.parent), "blockOwnerDeletion": False}
        return {"attachments": [config_map("a", {"ownerReferences": [own]})]}

    rig.decorator(rule("ConfigMap"), sync=sync)
    own = {**reference(rig.parent()), "blockOwnerDeletion": False}
    assert rig.wait("ConfigMap", "a")["metadata"]["ownerReferences"] == [own]


def test_an_unreadable_record_is_an_error_and_not_a_change(rig):
    rig.decorator(rule("ConfigMap", "Recreate"), sync={"attachments": [config_map("a", v="1")]})
    parent = rig.parent()
    edit = {"metadata": {"annotations": {RECORD: "{"}}, "data": {"v": "edited"}}
    child = rig.patch(rig.wait("ConfigMap", "a"), edit)
    rig.event(parent, "SyncError", "is no JSON object")
    assert rig.read(child) == child


@pytest.mark.parametrize("orphaned", [False, True])
def test_a_child_that_changes_under_its_delete(rig, orphaned):
    rig.decorator(rule("ConfigMap"), sync={"attachments": [config_map("a")]})
    parent = rig.parent()
    child = rig.wait("ConfigMap", "a")
    rig.rest()
    edit = {"metadata": {"ownerReferences": None}} if orphaned else {"data": {"busy": "1"}}
    with rig.proxy.pause(verb="delete") as held:
        want(rig)
        rig.patch(parent, {"spec": {"n": 1}})
        eventually(lambda: held.hits)
        rig.hooks.replies["sync"] = Raw(429, headers={"Retry-After": "600"})
        rig.patch(child, edit)
    # The next pass, which does nothing, shows that this one has ended.
    rig.poke(parent)
    assert (rig.read(child) is not None) == orphaned

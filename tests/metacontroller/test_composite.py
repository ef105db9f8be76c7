"""CompositeController: selectors, adoption and release, and status."""

import pytest

from tests.metacontroller.rig import RECORD, config_map, reference, rule, uid
from tests.support import eventually, unique

WEB = {"labels": {"app": "web"}}
SELECTS_WEB = {"selector": {"matchLabels": {"app": "web"}}}


def keep(call):
    return {"children": list(call.children["ConfigMap.v1"].values())}


def test_the_request_a_generated_selector_and_status(rig):
    never = rig.hook("never")
    sync = rig.hook("sync", {"children": [config_map("a")], "status": {"n": 1}})
    hooks = {"sync": sync, "preUpdateChild": never, "postUpdateChild": never}
    controller = rig.composite(rule("ConfigMap", "InPlace"), hooks=hooks)
    rig.parent("unselected", metadata={"labels": {"case": "other"}})
    parent = rig.parent()
    child = rig.wait("ConfigMap", "a")
    assert rig.hooks.calls()[0].json == {
        "controller": controller,
        "parent": parent,
        "children": {"ConfigMap.v1": {}},
        "related": {},
        "finalizing": False,
    }
    assert child["metadata"]["labels"] == {"controller-uid": uid(parent)}
    assert child["metadata"]["ownerReferences"] == [reference(parent)]
    assert child["metadata"]["annotations"] == {
        RECORD: '{"apiVersion":"v1","data":{},"kind":"ConfigMap","metadata":{"labels":'
        f'{{"controller-uid":"{uid(parent)}"}},"name":"a","namespace":"{rig.namespace}"}}}}'
    }
    eventually(lambda: rig.field(parent, "status") == {"n": 1, "observedGeneration": 1})

    rig.hooks.replies["sync"] = {"children": [config_map("a", v="2")]}
    rig.patch(parent, {"spec": {"n": 2}})
    eventually(lambda: rig.field(parent, "status") == {"observedGeneration": 2})
    assert rig.field(child, "data") == {"v": "2"}
    assert rig.hooks.calls("never") == rig.hooks.calls(parent="unselected") == []
    assert rig.list("ControllerRevision") == []


def test_a_pruned_status_field_is_written_once(rig):
    rig.composite(parent=rig.parents("Typed"), sync={"status": {"count": 1}})
    parent = rig.parent(kind="Typed")
    rig.poke(parent)
    rig.proxy.forget()
    rig.poke(parent)
    assert rig.field(parent, "status") == {"count": 1}
    assert rig.writes() == []


def test_adoption_and_release(rig):
    bystander = {**reference(rig.parent("bystander", "Part")), "controller": False}
    orphan = rig.create(config_map("orphan", {**WEB, "ownerReferences": [bystander]}))
    other = {**bystander, "controller": True}
    untouched = [
        rig.create(config_map("unlabelled")),
        rig.create(config_map("excluded", {"labels": {"app": "web", "skip": "1"}})),
        rig.create(config_map("theirs", {**WEB, "ownerReferences": [other]})),
        rig.create(config_map("dying", {**WEB, "finalizers": ["meta.test/hold"]})),
    ]
    rig.delete(untouched[-1])
    rig.composite(rule("ConfigMap"), generateSelector=False, sync=keep)
    expressions = [{"key": "skip", "operator": "DoesNotExist"}]
    parent = rig.parent(
        spec={"selector": {**SELECTS_WEB["selector"], "matchExpressions": expressions}}
    )

    assert list(eventually(rig.hooks.calls)[0].children["ConfigMap.v1"]) == ["orphan"]
    assert rig.field(orphan, "metadata", "ownerReferences") == [bystander, reference(parent)]
    rig.rest()
    late = rig.create(config_map("late", WEB))
    eventually(lambda: rig.field(late, "metadata", "ownerReferences") == [reference(parent)])
    rig.patch(orphan, {"metadata": {"labels": None}})
    eventually(lambda: rig.field(orphan, "metadata", "ownerReferences") == [bystander])
    assert list(rig.poke(parent).children["ConfigMap.v1"]) == ["late"]
    assert {write.name for write in rig.writes(resource="configmaps")} == {"orphan", "late"}
    rig.patch(untouched[-1], {"metadata": {"finalizers": None}})


def test_nothing_is_adopted_for_a_parent_that_the_server_is_deleting(rig):
    rig.composite(rule("ConfigMap"), generateSelector=False, sync=keep)
    parent = rig.parent(metadata={"finalizers": ["meta.test/hold"]}, spec=SELECTS_WEB)
    rig.poke(parent)
    rig.rest()
    with rig.proxy.hold_watches(resource="widgets"):
        rig.delete(parent)
        orphan = rig.create(config_map("orphan", WEB))
        eventually(lambda: rig.proxy.count(verb="get", resource="widgets"))
    rig.poke(parent)
    assert rig.read(orphan) == orphan
    rig.patch(parent, {"metadata": {"finalizers": None}})


@pytest.mark.parametrize("spec", [{}, {"selector": {"matchLabels": {}}}, {"selector": "app=web"}])
def test_a_parent_needs_a_selector(rig, spec):
    rig.composite(rule("ConfigMap"), generateSelector=False, sync={})
    rig.event(rig.parent(spec=spec), "SyncError", "spec.selector")
    assert rig.hooks.calls() == rig.writes() == []


def test_a_child_that_fails_the_selector_stops_every_write(rig):
    rig.composite(
        rule("ConfigMap"), generateSelector=False, sync={"children": [config_map("a", WEB)]}
    )
    parent = rig.parent(spec=SELECTS_WEB)
    rig.poke(parent)
    rig.hooks.replies["sync"] = {"children": [config_map("b", WEB), config_map("c")]}
    rig.poke(parent)
    rig.event(parent, "SyncError", "/c do not match the selector app=web")
    assert [write.verb for write in rig.writes(resource="configmaps")] == ["create"]


def test_a_cluster_scoped_parent_has_children_everywhere_even_under_one_namespace(idle):
    idle.start(namespace="default")
    reply = {"children": [config_map("a", {"namespace": idle.namespace})]}
    idle.composite(rule("ConfigMap"), parent=idle.parents("Globe"), sync=reply)
    parent = idle.parent(unique("p"), "Globe")
    idle.wait("ConfigMap", "a")
    assert list(idle.poke(parent).children["ConfigMap.v1"]) == [f"{idle.namespace}/a"]


def test_the_status_of_a_parent_that_changes_during_every_call(rig):
    def sync(call):
        rig.patch(call.parent, {"spec": {"n": call.parent["metadata"]["generation"]}})
        return {"status": {"saw": call.parent["metadata"]["generation"]}}

    rig.composite(sync=sync)
    parent = rig.parent()
    stored = eventually(lambda: (now := rig.read(parent)).get("status") and now)
    assert stored["status"]["saw"] == stored["status"]["observedGeneration"]
    assert stored["status"]["saw"] < stored["metadata"]["generation"]

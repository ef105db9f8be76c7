"""Controller objects and CRDs that come and go, Events, and taking over from the Go program."""

import hashlib
import json

import pytest

from tests.metacontroller.rig import (
    DECORATED_BY,
    RECORD,
    TYPES,
    config_map,
    manifest,
    reference,
    rule,
    uid,
)
from tests.support import eventually, get, install_crd, unique


def watches(rig, resource):
    return sum(request.open for request in rig.proxy.requests(verb="watch", resource=resource))


def test_controllers_start_change_and_stop_on_shared_watches(rig):
    parent = rig.parent()
    one = rig.decorator(rule("ConfigMap"), sync={"attachments": [config_map("a")]})
    # Not a composite: that would release the ConfigMap, which its selector does not match.
    two = rig.decorator(rule("ConfigMap"), rule("Secret"), sync=rig.hook("two"))
    child = rig.wait("ConfigMap", "a")
    started = rig.event(one, "Started")
    assert (started["type"], started["source"]) == ("Normal", {"component": "metacontroller"})
    rig.event(two, "Started")
    eventually(lambda: [watches(rig, r) for r in ("widgets", "configmaps", "secrets")] == [1, 1, 1])

    rig.patch(one, {"metadata": {"annotations": {"note": "no restart"}}})
    eventually(lambda: "annotations" in rig.poke(parent).json["controller"]["metadata"])
    moved = rig.hook("moved", {"attachments": [config_map("a")]})
    rig.patch(one, {"spec": {"hooks": {"sync": moved}}})
    eventually(lambda: rig.hooks.calls("moved"))
    rig.event(one, "Started", "generation 2")
    rig.delete(two)
    eventually(lambda: [watches(rig, r) for r in ("widgets", "configmaps", "secrets")] == [1, 1, 0])
    rig.delete(one)
    rig.event(one, "Stopped", "generation 2")
    eventually(lambda: watches(rig, "widgets") == watches(rig, "configmaps") == 0)
    reasons = [event["reason"] for event in rig.events(one)]
    assert reasons == ["Starting", "Started", "Stopping", "Stopped"] * 2
    assert rig.read(child) == child


def test_a_controller_runs_while_it_has_the_target_labels(rig):
    controller = rig.decorator(sync={})
    rig.event(controller, "Started")
    rig.patch(controller, {"metadata": {"labels": None}})
    rig.event(controller, "Stopped")
    rig.parent()
    rig.rest()
    assert rig.hooks.calls() == []
    rig.patch(controller, {"metadata": {"labels": rig.mine}})
    eventually(rig.hooks.calls)


def test_a_crd_is_waited_for_and_picked_up_again(rig, monkeypatch):
    api_version = f"{unique('late')}.meta.test/v1"
    monkeypatch.setitem(TYPES, "Late", (api_version, "lates", True))
    crd = f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/lates.{api_version[:-3]}"
    of_parents = rig.decorator(resources=[rig.parents("Late")], sync=rig.hook("parents"))
    of_children = rig.composite(rule("Late"), sync={"children": [manifest("Late", "child")]})
    rig.parent()
    for controller in (of_parents, of_children):
        assert rig.event(controller, "CreateError", "'lates'")["type"] == "Warning"
    for name in ("first", "second"):
        install_crd(rig.plane, api_version, "Late")
        rig.parent(name, "Late")
        eventually(lambda: rig.hooks.calls("parents", name))  # noqa: B023
        rig.wait("Late", "child")
        rig.plane.request("DELETE", crd)
        eventually(lambda: get(rig.plane, crd) is None)


def test_controllers_that_cannot_start_disturb_no_other(rig):
    def selecting(operator, *values):
        expression = {"key": "a", "operator": operator, "values": values}
        return [rule("Widget", labelSelector={"matchExpressions": [expression]})]

    rolling = rule("ConfigMap", "RollingInPlace")
    broken = [
        (rig.decorator(), "CreateError", "needs a sync or a finalize hook"),
        (rig.decorator(resources=selecting("Is"), sync={}), "CreateError", "operators"),
        (rig.decorator(resources=selecting("In", "a b"), sync={}), "CreateError", "label selector"),
        (rig.composite(parent=rig.parents("Plain"), sync={}), "SyncError", "no status subresource"),
        (
            rig.composite(rolling, parent=rig.parents("Globe"), sync={}),
            "CreateError",
            "cluster-scoped",
        ),
    ]
    rig.decorator(sync=rig.hook("good"))
    rig.poke(rig.parent(), "good")
    for controller, reason, cause in broken:
        rig.event(controller, reason, cause)
        assert len(rig.events(controller)) == 1
    assert rig.hooks.calls("sync") == []


def test_an_object_has_a_budget_of_events(idle):
    idle.start(events_burst=3)
    idle.decorator(sync=lambda call: {"attachments": [config_map(unique("Never_The_Same"))]})
    parent = idle.parent()
    eventually(lambda: len(idle.hooks.calls()) > 5)
    assert len(idle.events(parent)) == 3


def test_the_crds_have_their_short_names_and_refuse_an_unknown_method(idle, metacontroller_crds):
    names = {
        c["spec"]["names"]["kind"]: c["spec"]["names"].get("shortNames")
        for c in metacontroller_crds
    }
    assert names == {
        "CompositeController": ["cc", "cctl"],
        "DecoratorController": ["dec", "decorators"],
        "ControllerRevision": None,
    }
    with pytest.raises(Exception, match="Unsupported value"):
        idle.decorator(rule("ConfigMap", "Sometimes"))


def test_taking_over_from_the_go_program_rewrites_nothing(idle):
    """The state is spelled out as the Go program stores it, in the middle of a rollout."""
    rig, ns, names = idle, idle.namespace, {"decorator": unique("d"), "composite": unique("c")}
    finalizers = [f"metacontroller.io/{kind}controller-{name}" for kind, name in names.items()]
    parent = rig.parent(metadata={"finalizers": finalizers}, spec={"image": "2"})
    owned = {"ownerReferences": [reference(parent)]}
    label = {"controller-uid": uid(parent)}

    def part_record(name, image):
        return (
            '{"apiVersion":"meta.test/v1","kind":"Part","metadata":{"creationTimestamp":null,'
            f'"labels":{{"controller-uid":"{uid(parent)}"}},"name":"{name}","namespace":"{ns}"}},'
            f'"spec":{{"cpu":1,"image":"{image}","run":"a \\u0026\\u0026 é"}},"status":{{}}}}'
        )

    def parts(call):
        spec = {"run": "a && é", "image": call.parent["spec"]["image"], "cpu": 1.0}
        metadata = {"creationTimestamp": None}
        return {"children": [manifest("Part", n, metadata, spec=spec, status={}) for n in "ab"]}

    def revision(image, *claimed):
        patch = f'{{"spec":{{"image":"{image}"}}}}'
        name = f"widgets.meta.test-{hashlib.sha1((uid(parent) + patch).encode()).hexdigest()}"
        of_type = {
            "metacontroller.k8s.io/apiGroup": "meta.test",
            "metacontroller.k8s.io/resource": "widgets",
        }
        children = [{"apiGroup": "meta.test", "kind": "Part", "names": claimed}]
        metadata = {"labels": {**label, **of_type}, **owned}
        return manifest(
            "ControllerRevision", name, metadata, parentPatch=json.loads(patch), children=children
        )

    left = [rig.create(revision("2", "a")), rig.create(revision("1", "b"))]
    for name, image in ("a", "2"), ("b", "1"):
        record = part_record(name, image)
        metadata = {"labels": label, "annotations": {RECORD: record}, **owned}
        left.append(rig.create(manifest("Part", name, metadata, spec=json.loads(record)["spec"])))
    by = {DECORATED_BY: names["decorator"]}
    # Equal as JSON, though not as text.
    spaced = json.dumps(config_map("a", {"namespace": ns, "annotations": by}, v="1"), indent=1)
    left.append(
        rig.create(config_map("a", {"annotations": {**by, RECORD: spaced}, **owned}, v="1"))
    )

    strategy = {"method": "RollingRecreate", "statusChecks": {"conditions": [{"type": "Ready"}]}}
    rig.composite(
        rule("Part", updateStrategy=strategy), name=names["composite"], sync=parts, finalize={}
    )
    attach = rig.hook("attach", {"attachments": [config_map("a", v="1")]})
    rig.decorator(rule("ConfigMap", "Recreate"), name=names["decorator"], sync=attach, finalize={})
    rig.start()
    rig.poke(parent), rig.poke(parent, "attach")
    assert [rig.read(obj) for obj in left] == left
    assert rig.finalizers(parent) == finalizers
    written = {(write.resource, write.subresource or None) for write in rig.writes()}
    assert written == {
        ("widgets", "status"),
        ("compositecontrollers", None),
        ("decoratorcontrollers", None),
    }

    rig.patch(left[2], {"status": {"conditions": [{"type": "Ready"}]}}, "/status")
    eventually(
        lambda: rig.field(left[3], "metadata", "annotations") == {RECORD: part_record("b", "2")}
    )
    (latest,) = rig.list("ControllerRevision")
    assert (uid(latest), latest["children"]) == (
        uid(left[0]),
        [{"apiGroup": "meta.test", "kind": "Part", "names": ["a", "b"]}],
    )

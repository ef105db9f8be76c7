"""Rolling updates and their ControllerRevisions."""

import hashlib

import pytest

import finis
from finis.controllers.metacontroller import _rollout
from finis.controllers.metacontroller._spec import ChildStrategy
from tests.metacontroller.rig import config_map, finalizer, manifest, reference, rule, uid
from tests.support import eventually

READY = {"type": "Ready", "status": "True", "reason": "Fine"}
HOOKS_OWN = {"type": "Mine", "status": "True"}


def parts(call):
    """Highest first, so that the hook's order is not the order of names."""
    spec = call.parent["spec"]
    wanted = {key: spec[key] for key in ("image", "note") if key in spec}
    children = [manifest("Part", f"p{n}", spec=wanted) for n in reversed(range(spec["replicas"]))]
    status = {"image": spec["image"], "conditions": [HOOKS_OWN]}
    return {"children": [*children, config_map("shared", v=spec["image"])], "status": status}


def roll(rig, method, *checks, paths=("spec.image",), **spec):
    strategy = {"method": method, "statusChecks": {"conditions": checks}}
    return rig.composite(
        rule("Part", updateStrategy=strategy),
        rule("ConfigMap", "InPlace"),
        parent=rig.parents(revisionHistory={"fieldPaths": paths}),
        **{"sync": parts, **spec},
    )


def images(rig):
    return [part["spec"]["image"] for part in rig.list("Part")]


def claims(rig):
    return {
        revision["parentPatch"]["spec"]["image"]: [
            name for entry in revision.get("children", ()) for name in sorted(entry["names"])
        ]
        for revision in rig.list("ControllerRevision")
    }


def updated(rig, parent, reason, text=""):
    def condition():
        found = (rig.field(parent, "status", "conditions") or [{}])[-1]
        assert found.get("reason") == reason and text in found["message"], found
        return found

    return eventually(condition)


def report(rig, name, **status):
    rig.patch(rig.get("Part", name), {"status": status}, "/status")


@pytest.mark.parametrize("method", ["RollingRecreate", "RollingInPlace"])
def test_one_child_at_a_time_behind_status_checks(rig, method):
    roll(rig, method, READY)
    parent = rig.parent(spec={"image": "<1>", "replicas": 3})
    condition = updated(rig, parent, "OnLatestRevision")
    patch = '{"spec":{"image":"\\u003c1\\u003e"}}'
    name = f"widgets.meta.test-{hashlib.sha1((uid(parent) + patch).encode()).hexdigest()}"
    assert condition == {
        "type": "Updated",
        "status": "True",
        "reason": "OnLatestRevision",
        "message": f"latest ControllerRevision: {name}",
    }
    assert rig.field(parent, "status", "conditions")[0] == HOOKS_OWN
    revision = rig.get("ControllerRevision", name)
    assert revision["parentPatch"] == {"spec": {"image": "<1>"}}
    assert revision["children"] == [
        {"apiGroup": "meta.test", "kind": "Part", "names": ["p2", "p1", "p0"]}
    ]
    assert revision["metadata"]["ownerReferences"] == [reference(parent)]
    assert revision["metadata"]["labels"] == {
        "controller-uid": uid(parent),
        "metacontroller.k8s.io/apiGroup": "meta.test",
        "metacontroller.k8s.io/resource": "widgets",
    }
    before = uid(rig.get("Part", "p2"))

    rig.proxy.forget()
    rig.patch(parent, {"spec": {"image": "2"}})
    assert updated(rig, parent, "RolloutWaiting", "p2 has no condition Ready")["status"] == "False"
    assert (images(rig), claims(rig)) == (["<1>", "<1>", "2"], {"<1>": ["p0", "p1"], "2": ["p2"]})
    assert (uid(rig.get("Part", "p2")) == before) == (method == "RollingInPlace")
    assert [write.resource for write in rig.writes()[:3]] == [*["controllerrevisions"] * 2, "parts"]
    progress = rig.writes(resource="widgets")[0].json["status"]["conditions"][-1]
    assert (progress["reason"], progress["message"]) == ("RolloutProgressing", "updating Part p2")
    # What does not roll, and the status, follow the latest at once.
    assert (
        rig.get("ConfigMap", "shared")["data"]["v"] == rig.field(parent, "status", "image") == "2"
    )

    # A child that is lost comes back on its own revision.
    rig.delete(rig.get("Part", "p0"))
    assert rig.wait("Part", "p0")["spec"]["image"] == "<1>"
    report(rig, "p2", conditions=[{**READY, "status": "False"}])
    updated(rig, parent, "RolloutWaiting", "status 'False'")
    report(rig, "p2", conditions=[{**READY, "reason": "Other"}])
    updated(rig, parent, "RolloutWaiting", "reason 'Other'")
    if method == "RollingInPlace":
        report(rig, "p2", conditions=[READY], observedGeneration=1)
        updated(rig, parent, "RolloutWaiting", "observed generation 1")
    assert images(rig) == ["<1>", "<1>", "2"]
    report(rig, "p2", conditions=[READY], observedGeneration=2)
    updated(rig, parent, "RolloutWaiting", "p1 has no condition")
    report(rig, "p1", conditions=[READY])
    updated(rig, parent, "OnLatestRevision")
    eventually(lambda: images(rig) == ["2"] * 3)
    assert claims(rig) == {"2": ["p0", "p1", "p2"]}
    assert rig.events(parent) == []


def test_other_fields_scaling_and_rolling_back(rig):
    roll(rig, "RollingInPlace", {"type": "Ready"})
    parent = rig.parent(spec={"image": "1", "replicas": 3})
    updated(rig, parent, "OnLatestRevision")
    rig.patch(parent, {"spec": {"image": "2"}})
    updated(rig, parent, "RolloutWaiting")
    rig.patch(parent, {"spec": {"replicas": 4, "note": "everywhere"}})
    eventually(
        lambda: [part["spec"].get("note") for part in rig.list("Part")] == ["everywhere"] * 4
    )
    assert images(rig) == ["1", "1", "2", "2"]
    rig.patch(parent, {"spec": {"replicas": 3, "image": "1"}})
    updated(rig, parent, "RolloutWaiting", "p1")
    assert claims(rig) == {"1": ["p0", "p1"], "2": ["p2"]}
    for name in ("p0", "p1"):
        report(rig, name, conditions=[{"type": "Ready"}])
    eventually(lambda: (images(rig), list(claims(rig))) == (["1"] * 3, ["1"]))


def test_the_whole_spec_rolls_by_default_and_revisions_follow_the_selector(rig):
    def sync(call):
        labels = {"labels": {"app": "web"}}
        return {"children": [config_map(n, labels, v=call.parent["spec"]["image"]) for n in "ab"]}

    rig.composite(rule("ConfigMap", "RollingRecreate"), generateSelector=False, sync=sync)
    template = {"metadata": {"labels": {"app": "web", "more": "x"}}}
    spec = {"image": "1", "selector": {"matchLabels": {"app": "web"}}, "template": template}
    parent = rig.parent(spec=spec)
    updated(rig, parent, "OnLatestRevision")
    (revision,) = rig.list("ControllerRevision", "app=web,more=x")
    assert revision["parentPatch"] == {"spec": spec}
    assert revision["children"] == [{"apiGroup": "", "kind": "ConfigMap", "names": ["a", "b"]}]
    rig.patch(revision, {"metadata": {"ownerReferences": None}})
    eventually(lambda: rig.field(revision, "metadata", "ownerReferences") == [reference(parent)])

    rig.patch(parent, {"spec": {"image": "2"}})
    eventually(lambda: [c["data"]["v"] for c in rig.list("ConfigMap", "app=web")] == ["2", "2"])
    assert rig.read(revision) is None
    verbs = [write.verb for write in rig.writes(resource="configmaps")]
    assert verbs[2:] == ["delete", "create", "delete", "create"]


def test_every_revision_must_answer_and_agree_to_finalize(rig):
    def only(image, **reply):
        return lambda call: {
            **parts(call),
            **(reply if call.parent["spec"]["image"] == image else {}),
        }

    controller = roll(rig, "RollingInPlace", READY, finalize=only("2", finalized=True))
    parent = rig.parent(spec={"image": "1", "replicas": 2})
    updated(rig, parent, "OnLatestRevision")
    rig.hooks.replies["sync"] = only("1", children="rubbish")
    rig.patch(parent, {"spec": {"image": "2"}})
    rig.event(parent, "SyncError", "invalid reply")
    assert (images(rig), list(claims(rig))) == (["1", "1"], ["1"])

    rig.hooks.replies["sync"] = only("1", resyncAfterSeconds=0.05)
    rig.poke(parent)
    updated(rig, parent, "RolloutWaiting")
    count = len(rig.hooks.calls())
    eventually(lambda: len(rig.hooks.calls()) > count + 10)

    rig.delete(parent)
    rig.poke(parent, "finalize")
    assert controller["metadata"]["name"] in rig.finalizers(parent)[0]
    rig.hooks.replies["finalize"] = lambda call: {**parts(call), "finalized": True}
    report(rig, "p0", poke=1)
    eventually(lambda: rig.read(parent) is None)


@pytest.mark.parametrize("by_go", [False, True])
@pytest.mark.parametrize("paths", [["spec.image", "spec.replicas"], ["spec"]])
def test_a_change_of_paths_invents_no_parent(rig, paths, by_go):
    controller = roll(rig, "RollingRecreate", READY)
    parent = rig.parent(spec={"image": "1", "replicas": 2})
    updated(rig, parent, "OnLatestRevision")
    rig.patch(parent, {"spec": {"image": "2"}})
    updated(rig, parent, "RolloutWaiting", "no condition")
    rig.stop()
    children = rig.list("Part")
    for revision in rig.list("ControllerRevision") if by_go else ():
        rig.patch(revision, {"metadata": {"annotations": None}})
    rig.patch(controller, {"spec": {"parentResource": {"revisionHistory": {"fieldPaths": paths}}}})
    rig.start()
    rig.poke(parent)
    assert {call.parent["spec"].get("replicas") for call in rig.hooks.calls()} == {2}
    assert (rig.list("Part"), claims(rig)) == (children, {"1": ["p0"], "2": ["p1"]})

    # From now on the added path rolls out too.
    rig.patch(parent, {"spec": {"replicas": 3}})
    rig.poke(parent)
    old = [call.parent["spec"] for call in rig.hooks.calls() if call.parent["spec"]["image"] == "1"]
    assert old[-1] == {"image": "1", "replicas": 2}


def test_paths_and_a_parent_of_the_go_programs_both_change_while_nothing_runs(rig):
    controller = roll(rig, "RollingRecreate", READY)
    parent = rig.parent(spec={"image": "1", "replicas": 2})
    updated(rig, parent, "OnLatestRevision")
    rig.stop()
    rig.patch(rig.list("ControllerRevision")[0], {"metadata": {"annotations": None}})
    rig.patch(controller, {"spec": {"parentResource": {"revisionHistory": None}}})
    rig.patch(parent, {"spec": {"image": "2"}})
    rig.start()
    updated(rig, parent, "RolloutWaiting", "no condition")
    assert {call.parent["spec"].get("replicas") for call in rig.hooks.calls()} == {2}
    assert images(rig) == ["1", "2"]


def test_a_revision_of_the_go_programs_gets_its_paths_at_a_later_pass(rig, monkeypatch):
    roll(rig, "RollingRecreate")
    updated(rig, parent := rig.parent(spec={"image": "1", "replicas": 1}), "OnLatestRevision")
    revision = rig.patch(rig.list("ControllerRevision")[0], {"metadata": {"annotations": None}})
    rig.poke(parent)
    assert rig.read(revision) == revision
    monkeypatch.setattr("finis.controllers.metacontroller._revisions._NOTED_AFTER_SECONDS", 0)
    rig.poke(parent)
    noted = {"finis.dev/field-paths": '["spec.image"]'}
    eventually(lambda: rig.field(revision, "metadata", "annotations") == noted)


def test_claims():
    a, b, c, d, gone = (_rollout.ChildId("", "Pod", "ns", name) for name in "abcde")
    latest = _rollout.Revision("new", {}, [a, gone])
    old = _rollout.Revision("old", {}, [a, b, c])
    wanted = dict.fromkeys((a, b, c, d), ChildStrategy("RollingRecreate"))
    observed = dict.fromkeys((a, b, c), finis.Object.from_dict(manifest("Pod", "any")))
    condition = _rollout.advance([latest, old], wanted, observed, current={a, c})
    assert (latest.claims, old.claims) == ([a, c, d], [b])
    assert condition["message"] == "Pod d does not exist yet"


def test_a_field_that_an_old_revision_lacked_rolls_out_too():
    parent, paths = {"spec": {"new": 1, "deep": {"x": 2}, "other": 3}}, ["spec.new", "spec.deep.x"]
    assert _rollout.make_patch(parent, [*paths, "no.such"]) == {
        "spec": {"new": 1, "deep": {"x": 2}}
    }
    old = _rollout.with_patch(parent, {"spec": {"deep": {"x": 1}}}, paths)
    assert old == {"spec": {"deep": {"x": 1}, "other": 3}}


def test_a_long_type_is_cut_in_the_name():
    resource = finis.Resource(finis.Kind(f"{'g' * 240}/v1", "Thing"), "things", True)
    prefix, _, digest = _rollout.revision_name(resource, "u", {}).partition("-")
    assert (len(prefix), digest) == (212, hashlib.sha1(b"u{}").hexdigest())


def test_a_parent_is_finalized_in_a_namespace_that_takes_no_new_revision(rig):
    roll(rig, "RollingRecreate", finalize={"finalized": True})
    parent = rig.parent(spec={"image": "one", "replicas": 1})
    updated(rig, parent, "OnLatestRevision")
    rig.stop()
    rig.plane.request("DELETE", f"/api/v1/namespaces/{rig.namespace}")
    eventually(lambda: not rig.list("ControllerRevision"))
    eventually(lambda: rig.field(parent, "metadata", "deletionTimestamp"))
    rig.start()
    eventually(lambda: rig.get("Widget", "p") is None)


def test_a_parent_is_finalized_after_its_revision_and_children_were_orphaned(rig):
    roll(rig, "RollingInPlace", finalize={"finalized": True})
    parent = rig.parent(spec={"image": "one", "replicas": 1})
    updated(rig, parent, "OnLatestRevision")
    rig.stop()
    rig.delete(parent, "Orphan")
    eventually(lambda: "orphan" not in rig.finalizers(parent))
    rig.start()
    eventually(lambda: rig.get("Widget", "p") is None)
    assert images(rig) == ["one"]


def test_a_revision_that_the_server_refuses_stops_only_the_rollout(rig):
    def maps(call):
        key = call.parent["spec"]["key"]
        children = [config_map(name, **{key: "1"}) for name in "abc"]
        return {"children": children, "status": {"key": key}, "finalized": True}

    controller = rig.composite(rule("ConfigMap", "RollingRecreate"), sync=maps, finalize=maps)
    parent = rig.parent(spec={"key": "good"})
    last = rig.wait("ConfigMap", "c")
    rig.patch(parent, {"spec": {"key": "no key"}})
    rig.event(parent, "SyncError", "could not be made anew")
    rig.delete(last)
    assert rig.wait("ConfigMap", "c")["data"] == rig.get("ConfigMap", "a")["data"] == {"good": "1"}
    updated(rig, parent, "RolloutWaiting", "ConfigMap a is not updated yet")
    assert rig.finalizers(parent) == [finalizer(controller)]
    rig.delete(parent)
    eventually(lambda: rig.read(parent) is None)

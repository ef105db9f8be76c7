"""DecoratorController: selecting parents, what its hook is sent, and what its reply does."""

import json

import pytest

from tests.metacontroller.rig import (
    DECORATED_BY,
    RECORD,
    config_map,
    manifest,
    reference,
    rule,
    uid,
)
from tests.support import eventually, unique


def names(calls):
    return {call.parent["metadata"]["name"] for call in calls}


def test_the_request_and_the_attachment(rig):
    reply = {"attachments": [config_map("a", v="first"), config_map("a", v="<é>")]}
    controller = rig.decorator(rule("ConfigMap"), rule("Secret"), sync=reply)
    parent, name = rig.parent(spec={"size": 3}), controller["metadata"]["name"]
    child = rig.wait("ConfigMap", "a")

    assert child["data"] == {"v": "<é>"}
    assert child["metadata"]["ownerReferences"] == [reference(parent)]
    assert "labels" not in child["metadata"]
    assert child["metadata"]["annotations"] == {
        DECORATED_BY: name,
        RECORD: '{"apiVersion":"v1","data":{"v":"\\u003cé\\u003e"},"kind":"ConfigMap","metadata":'
        f'{{"annotations":{{"{DECORATED_BY}":"{name}"}},"name":"a","namespace":"{rig.namespace}"}}}}',
    }
    assert [entry["manager"] for entry in child["metadata"]["managedFields"]] == ["metacontroller"]
    # Our own write is shown to the hook, without any other change.
    eventually(lambda: len(rig.hooks.calls()) == 2)
    first, second = rig.hooks.calls()
    assert first.json == {
        "controller": controller,
        "object": parent,
        "attachments": {"ConfigMap.v1": {}, "Secret.v1": {}},
        "related": {},
        "finalizing": False,
    }
    assert second.children == {"ConfigMap.v1": {"a": child}, "Secret.v1": {}}
    assert first.headers.get_all("Content-Type") == ["application/json"]
    assert not {"Transfer-Encoding", "Content-Encoding"} & set(first.headers)
    assert first.text.startswith(b'{"attachments":{"ConfigMap.v1":{},"Secret.v1":{}},"controller"')


def test_selectors_of_several_resources(idle):
    def expression(key, operator, *values):
        return {"key": key, "operator": operator, "values": values}

    labels = {
        "matchLabels": idle.mine,
        "matchExpressions": [expression("tier", "In", "a", "b"), expression("off", "DoesNotExist")],
    }
    annotations = {
        "matchAnnotations": {"url": "https://example.com/a b"},
        "matchExpressions": [expression("mode", "NotIn", "x y"), expression("owner", "Exists")],
    }
    good = {"url": "https://example.com/a b", "owner": ""}
    for name, tier, more, annotated in [
        ("yes", "a", {}, good),
        ("wrong-tier", "c", {}, good),
        ("off", "b", {"off": "1"}, good),
        ("wrong-mode", "a", {}, {**good, "mode": "x y"}),
        ("wrong-url", "a", {}, {**good, "url": "other"}),
        ("no-owner", "a", {}, {"url": good["url"]}),
    ]:
        idle.parent(name, metadata={"labels": {"tier": tier, **more}, "annotations": annotated})
    idle.parent("built-in", "Secret")
    widgets = rule("Widget", labelSelector=labels, annotationSelector=annotations)
    idle.decorator(resources=[widgets, idle.parents("Secret")], sync={})
    idle.start()
    eventually(lambda: names(idle.hooks.calls()) >= {"yes", "built-in"})
    idle.rest()
    assert names(idle.hooks.calls()) == {"yes", "built-in"}


def test_the_last_of_two_rules_for_a_type_counts_with_a_warning(rig):
    rig.parent("first", metadata={"labels": {"n": "1"}})
    last = rig.parent("last", metadata={"labels": {"n": "2"}})
    controller = rig.decorator(resources=[rig.parents(labels={"n": n}) for n in "12"], sync={})
    assert rig.event(controller, "DuplicateResource", "only the last")["type"] == "Warning"
    rig.poke(last)
    assert names(rig.hooks.calls()) == {"last"}


@pytest.mark.parametrize("kind", ["Widget", "Plain"])
def test_labels_annotations_and_status(rig, kind):
    metadata = {"labels": {"drop": "1", "keep": "1"}, "annotations": {"drop": "1", "keep": "1"}}
    parent = rig.parent(kind=kind, metadata=metadata)
    rig.patch(parent, {"status": {"old": 1}}, "/status" if kind == "Widget" else "")
    patch = {"drop": None, "absent": None, "new": "2"}
    reply = {"labels": patch, "annotations": patch, "status": {"new": 2.0}}
    rig.decorator(resources=[rig.parents(kind)], sync=reply)

    eventually(lambda: rig.hooks.last().parent["metadata"]["labels"].get("new"))
    stored = rig.read(parent)
    assert stored["metadata"]["labels"] == {**rig.mine, "keep": "1", "new": "2"}
    assert stored["metadata"]["annotations"] == {"keep": "1", "new": "2"}
    assert json.dumps(stored["status"]) == '{"new": 2}'
    rig.proxy.forget()
    rig.poke(parent)
    rig.hooks.replies["sync"] = {"status": None, "labels": None}
    rig.poke(parent)
    assert rig.writes() == []
    assert rig.field(parent, "status") == {"new": 2}


@pytest.mark.parametrize(
    ("version", "kind", "key"),
    [
        ("v1", "Widget", "a"),
        ("v2", "Widget", "{}/a"),
        ("v1", "Globe", "{}/a"),
        ("v2", "Globe", "{}/a"),
    ],
)
def test_keys_of_attachments(rig, version, kind, key):
    wanted, globe = [config_map("a", {"namespace": rig.namespace})], unique("child")
    if kind == "Globe":
        wanted.append(manifest("Globe", globe))
    sync = rig.hook("sync", {"attachments": wanted}, version)
    rig.decorator(rule("ConfigMap"), rule("Globe"), resources=[rig.parents(kind)], sync=sync)
    rig.parent(unique("p"), kind)
    expected = {
        "ConfigMap.v1": [key.format(rig.namespace)],
        "Globe.meta.test/v1": [globe] if kind == "Globe" else [],
    }
    eventually(lambda: {k: list(v) for k, v in rig.hooks.last().children.items()} == expected)


def test_decorators_share_a_parent_and_never_adopt(rig):
    parent = rig.parent()
    real = rig.create(config_map("real", {"ownerReferences": [reference(parent)]}))
    one = rig.decorator(
        rule("ConfigMap"), sync=rig.hook("one", {"attachments": [config_map("one")]})
    )
    rig.decorator(rule("ConfigMap"), sync=rig.hook("two", {"attachments": [config_map("two")]}))
    lone = rig.create(config_map("lone", {"annotations": {DECORATED_BY: one["metadata"]["name"]}}))
    rig.wait("ConfigMap", "one"), rig.wait("ConfigMap", "two")
    for name in ("one", "two"):
        assert list(rig.poke(parent, name).children["ConfigMap.v1"]) == [name]
    assert (rig.read(real), rig.read(lone)) == (real, lone)


def test_a_parent_that_stops_matching_keeps_its_attachments(rig):
    rig.decorator(rule("ConfigMap"), sync={"attachments": [config_map("a")]})
    parent = rig.parent()
    child = rig.wait("ConfigMap", "a")
    rig.rest()
    rig.hooks.replies["sync"] = {}
    rig.patch(parent, {"metadata": {"labels": None}})
    rig.poke(rig.parent("other"))
    assert uid(rig.read(child)) == uid(child)
    assert all("labels" in call.parent["metadata"] for call in rig.hooks.calls())


@pytest.mark.parametrize("make", ["decorator", "composite"])
def test_ignore_status_changes(rig, make):
    rules = rig.parents(ignoreStatusChanges=True)
    given = {"resources": [rules]} if make == "decorator" else {"parent": rules}
    getattr(rig, make)(**given, sync=lambda call: {"status": {"seen": unique("never the same")}})
    parent = rig.parent(metadata={"finalizers": ["meta.test/hold"]})
    eventually(lambda: rig.field(parent, "status"))
    rig.patch(parent, {"status": {"other": 1}}, "/status")
    rig.rest()
    assert len(rig.hooks.calls()) == 1
    rig.patch(parent, {"spec": {"n": 1}})
    eventually(lambda: rig.hooks.last().parent.get("spec"))
    rig.hooks.replies["sync"] = {}
    rig.poke(parent)
    rig.delete(parent)
    rig.rest()
    rig.patch(parent, {"status": {"late": 1}}, "/status")
    eventually(lambda: any(c.parent.get("status", {}).get("late") for c in rig.hooks.calls()))
    rig.patch(parent, {"metadata": {"finalizers": None}})


def test_timers(rig):
    """Each has a parent and a hook of its own, so that the waits overlap."""
    once = iter([{"resyncAfterSeconds": 1.5}])
    for name, make, spec, reply in [
        ("period", rig.decorator, {"resyncPeriodSeconds": 0}, {}),
        ("composite", rig.composite, {"resyncPeriodSeconds": 1}, {}),
        ("after", rig.decorator, {}, lambda call: {"labels": {"a": "b"}, **next(once, {})}),
        ("never", rig.decorator, {}, {"resyncAfterSeconds": -1}),
    ]:
        rules = rig.parents(labels={"for": name}, ignoreStatusChanges=True)
        given = {"parent": rules} if make == rig.composite else {"resources": [rules]}
        make(**given, **spec, sync=rig.hook(name, reply))
        rig.parent(name, metadata={"labels": {"for": name}})
    calls = rig.hooks.calls
    eventually(lambda: all(len(calls(name)) >= 3 for name in ("period", "composite", "after")))
    assert calls("period")[2].at - calls("period")[1].at >= 1
    # The pass that our own label caused came in between, and did not use the timer up.
    assert calls("after")[2].at - calls("after")[0].at >= 1.5
    assert (len(calls("after")), len(calls("never"))) == (3, 1)


def test_the_cache_flush_interval_syncs_every_parent(idle):
    idle.start(resync_interval=0.2)
    idle.decorator(sync={})
    idle.parent()
    eventually(lambda: len(idle.hooks.calls()) >= 3)

"""The customize hook and related objects."""

from tests.metacontroller.rig import config_map, manifest, rule
from tests.support import eventually, new_namespace, unique

WEB = {"matchLabels": {"app": "web"}}


def from_spec(call):
    return {"relatedResources": call.parent["spec"]["rules"]}


def sees(rig, parent, expected):
    def related():
        seen = rig.hooks.last("sync", parent["metadata"]["name"]).json["related"]
        assert {kind: sorted(objects) for kind, objects in seen.items()} == expected
        return seen or True

    return eventually(related)


def watching(rig, resource):
    return sum(request.open for request in rig.proxy.requests(verb="watch", resource=resource))


def test_rules_add_up_and_changes_wake_the_parent(rig):
    labelled = rig.create(config_map("labelled", {"labels": {"app": "web"}}))
    rig.create(config_map("far", {"labels": {"app": "web"}, "namespace": new_namespace(rig.plane)}))
    controller = rig.decorator(sync={}, customize=from_spec)
    rules = [
        rule("ConfigMap", labelSelector=WEB),
        rule("ConfigMap", names=["named"], namespace=rig.namespace),
        rule("Secret"),
        rule("Namespace", names=["default"]),
    ]
    parent = rig.parent(spec={"rules": rules})
    others = {"Secret.v1": [], "Namespace.v1": []}
    seen = sees(rig, parent, {"ConfigMap.v1": ["labelled"], **others})
    assert seen["ConfigMap.v1"]["labelled"] == labelled
    assert rig.hooks.last("customize").json == {"controller": controller, "parent": parent}

    named = rig.create(config_map("named"))
    sees(rig, parent, {"ConfigMap.v1": ["labelled", "named"], **others})
    rig.patch(labelled, {"metadata": {"labels": None}})
    sees(rig, parent, {"ConfigMap.v1": ["named"], **others})
    rig.delete(named)
    sees(rig, parent, {"ConfigMap.v1": [], **others})
    rig.patch(parent, {"status": {"any": 1}}, "/status")
    eventually(lambda: rig.hooks.last().parent.get("status"))
    assert (len(rig.hooks.calls("customize")), rig.writes()) == (1, [])

    rig.patch(parent, {"metadata": {"labels": {"new": "label"}}})
    eventually(lambda: len(rig.hooks.calls("customize")) == 2)
    rig.patch(parent, {"spec": {"rules": rules[:1]}})
    sees(rig, parent, {"ConfigMap.v1": []})
    eventually(lambda: (watching(rig, "secrets"), watching(rig, "configmaps")) == (0, 1))
    rig.delete(parent)
    eventually(lambda: watching(rig, "configmaps") == 0)


def test_version_two_looks_across_namespaces(rig):
    far, tag = new_namespace(rig.plane), {"tag": unique("tag")}
    for namespace in (far, rig.namespace):
        rig.create(config_map("a", {"namespace": namespace, "labels": tag}))
    rig.composite(sync=rig.hook("sync", {}, "v2"), customize=rig.hook("customize", from_spec, "v2"))
    expression = {"key": "tag", "operator": "In", "values": [tag["tag"]]}
    tagged = {"matchExpressions": [expression]}

    def parent(name, *rules):
        return rig.parent(name, spec={"rules": rules})

    everywhere = parent("everywhere", rule("ConfigMap", labelSelector=tagged))
    sees(rig, everywhere, {"ConfigMap.v1": sorted([f"{far}/a", f"{rig.namespace}/a"])})
    there = parent(
        "there",
        rule("ConfigMap", namespace=far, labelSelector=tagged),
        rule("Namespace", namespace="ignored", names=[far]),
    )
    sees(rig, there, {"ConfigMap.v1": [f"{far}/a"], "Namespace.v1": [far]})
    chosen = parent("chosen", rule("ConfigMap", namespaceSelector=tagged, labelSelector=tagged))
    sees(rig, chosen, {"ConfigMap.v1": []})
    rig.rest()
    rig.patch(manifest("Namespace", far), {"metadata": {"labels": tag}})
    sees(rig, chosen, {"ConfigMap.v1": [f"{far}/a"]})
    rig.patch(manifest("Namespace", far), {"metadata": {"labels": {"tag": None}}})
    sees(rig, chosen, {"ConfigMap.v1": []})


def test_a_cluster_scoped_parent_is_not_confined(rig):
    rig.create(config_map(name := unique("a")))
    rig.decorator(resources=[rig.parents("Globe")], sync={}, customize=from_spec)
    parent = rig.parent(unique("p"), "Globe", spec={"rules": [rule("ConfigMap", names=[name])]})
    sees(rig, parent, {"ConfigMap.v1": [f"{rig.namespace}/{name}"]})


def test_bad_rules(rig):
    rig.decorator(
        sync={}, customize=rig.hook("customize", from_spec, responseUnMarshallMode="strict")
    )
    bad = [
        ("names cannot be combined", rule("Secret", names=["a"], labelSelector=WEB)),
        ("names cannot be combined", rule("Secret", names=["a"], namespaceSelector=WEB)),
        ("namespace cannot be combined", rule("Secret", namespace="a", namespaceSelector=WEB)),
        ("cluster-scoped", rule("Namespace", namespaceSelector=WEB)),
        ("use version v2", rule("Secret", namespace="default")),
        ("use version v2", rule("Secret", namespaceSelector=WEB)),
        ("did you mean 'secrets'", rule("Secret", resource="secret")),
        ("unknown field 'name'", rule("Secret", name="a")),
        (
            "operators",
            rule("Secret", labelSelector={"matchExpressions": [{"key": "a", "operator": "Is"}]}),
        ),
    ]
    parents = [rig.parent(unique("p"), spec={"rules": [stated]}) for _, stated in bad]
    for parent, (cause, _) in zip(parents, bad, strict=True):
        rig.event(parent, "SyncError", cause)
    assert rig.hooks.calls("sync") == []


def test_no_hook_is_called_before_children_and_related_objects_are_listed(rig):
    secret = rig.create(manifest("Secret", "s"))
    parent = rig.parent(spec={"rules": [rule("Secret")]})
    with rig.proxy.fail(403, times=None, verb="list", resource="secrets"):
        with rig.proxy.fail(403, times=None, verb="list", resource="configmaps"):
            controller = rig.decorator(rule("ConfigMap"), sync={}, customize=from_spec)
            rig.event(controller, "CreateError", "cannot list configmaps")
            assert rig.hooks.calls() == []
        rig.event(parent, "SyncError", "cannot list secrets")
        assert rig.hooks.calls("sync") == []
    assert eventually(lambda: rig.hooks.calls("sync"))[0].json["related"] == {
        "Secret.v1": {"s": secret}
    }


def test_a_customize_reply_expires(rig, monkeypatch):
    monkeypatch.setattr("finis.controllers.metacontroller._related._REMEMBERED_SECONDS", 0.2)
    rig.decorator(sync={"resyncAfterSeconds": 0.05}, customize={"relatedResources": None})
    rig.parent()
    eventually(lambda: len(rig.hooks.calls("customize")) > 1)

"""The order of a teardown, as a pure rule."""

from hypothesis import given
from hypothesis import strategies as st

from finis import Object
from finis._deletion.rules.order import waves
from finis._graph.owners import by_owner, dependents

VERSIONS = {
    **dict.fromkeys(["ConfigMap", "Secret", "Service", "ServiceAccount", "Namespace", "Pod"], "v1"),
    **dict.fromkeys(["PersistentVolumeClaim"], "v1"),
    **dict.fromkeys(["Deployment", "ReplicaSet", "StatefulSet"], "apps/v1"),
    **dict.fromkeys(["RoleBinding", "ClusterRoleBinding"], "rbac.authorization.k8s.io/v1"),
    **dict.fromkeys(["Bucket", "Policy"], "storage.test/v1"),
    "Certificate": "certs.test/v1",
    "Installation": "installer.test/v1",
    "ValidatingWebhookConfiguration": "admissionregistration.k8s.io/v1",
    "CustomResourceDefinition": "apiextensions.k8s.io/v1",
}
CONTAINERS = ("Namespace", "CustomResourceDefinition")


def make(kind, name, *, held=False, manager=None, owners=(), finalizers=()):
    references = [{"uid": uid} for uid in owners]
    if manager:
        references.append({"uid": manager, "controller": True})
    metadata = {
        "name": name,
        "uid": name,
        "namespace": None if kind in CONTAINERS or kind.startswith(("Cluster", "Val")) else "shop",
        "finalizers": [*finalizers, *["example.com/cleanup"] * held],
        "ownerReferences": references,
    }
    return Object.from_dict({"apiVersion": VERSIONS[kind], "kind": kind, "metadata": metadata})


def order(named, contents=()):
    return [" ".join(sorted(obj.name for obj in wave)) for wave in waves(named, contents)]


def test_an_operators_manifest():
    assert order(
        [
            make("Namespace", "system"),
            make("CustomResourceDefinition", "crd"),
            make("ServiceAccount", "account"),
            make("ClusterRoleBinding", "binding"),
            make("Secret", "key"),
            make("Service", "service"),
            make("Deployment", "operator"),
            make("ValidatingWebhookConfiguration", "hook"),
            make("Certificate", "certificate"),
            make("ConfigMap", "marked", held=True),
            make("Policy", "policy"),
            make("Bucket", "bucket", held=True),
        ]
    ) == [
        "bucket policy",
        "marked",
        "certificate",
        "hook",
        "operator",
        "account binding key service",
        "crd system",
    ]


def test_objects_that_need_nothing_of_each_other_go_together():
    assert order([make("Secret", "a", held=True), make("Secret", "b")]) == ["a b"]
    assert order([make("ConfigMap", "a", held=True), make("Service", "b")]) == ["a b"]
    assert order([make("ConfigMap", "a"), make("Secret", "b")]) == ["a b"]


def test_credentials_outlive_a_cleanup_whose_controller_is_elsewhere():
    assert order([make("Secret", "key"), make("Bucket", "b", held=True)]) == ["b", "key"]
    assert order([make("Secret", "key"), make("Service", "s", held=True)]) == ["s", "key"]


def test_a_namespace_with_no_cleanup_in_it_is_one_delete():
    claim = make("PersistentVolumeClaim", "claim", finalizers=["kubernetes.io/pvc-protection"])
    contents = [make("Deployment", "web"), make("Bucket", "plain"), claim]
    assert order([make("Namespace", "shop")], contents) == ["shop"]


def test_only_what_needs_its_controller_goes_ahead_of_a_namespace():
    contents = [
        make("Deployment", "operator"),
        make("Secret", "key"),
        make("Certificate", "certificate"),
        make("Bucket", "bucket", held=True),
        make("Policy", "policy"),
        make("Policy", "child", manager="bucket", held=True),
    ]
    assert order([make("Namespace", "shop")], contents) == ["bucket policy", "shop"]


def test_a_held_pod_goes_by_way_of_what_would_replace_it():
    contents = [
        make("Deployment", "web"),
        make("ReplicaSet", "web-1", manager="web"),
        make("Pod", "web-1-a", manager="web-1", held=True),
        make("Deployment", "operator"),
        make("Pod", "operator-a", manager="operator", held=True),
    ]
    assert order([make("Namespace", "shop")], contents) == ["web", "shop"]


def test_what_runs_a_controller_outlives_that_controllers_objects():
    contents = [
        make("Installation", "installation", held=True),
        make("Deployment", "bucket-operator", manager="installation"),
        make("Bucket", "bucket", held=True),
    ]
    assert order([make("Namespace", "shop")], contents) == ["bucket", "installation", "shop"]


def test_a_named_child_outlives_its_parents_cleanup():
    named = [make("Bucket", "child", manager="parent"), make("Bucket", "parent", held=True)]
    assert order(named) == ["parent", "child"]


def test_a_held_claim_goes_with_the_pods_that_would_keep_it():
    named = [
        make("PersistentVolumeClaim", "claim", held=True),
        make("StatefulSet", "database"),
        make("Deployment", "volume-operator"),
    ]
    assert order(named) == ["claim database", "volume-operator"]


@st.composite
def teardowns(draw):
    kinds = draw(st.lists(st.sampled_from(sorted(VERSIONS)), max_size=12))
    names = [f"{draw(st.sampled_from(['app', 'operator']))}{i}" for i in range(len(kinds))]
    named, contents = [], []
    for kind, name in zip(kinds, names, strict=True):
        manager = draw(st.none() | st.sampled_from(names))
        obj = make(kind, name, held=draw(st.booleans()), manager=manager)
        (named if kind in CONTAINERS or draw(st.booleans()) else contents).append(obj)
    return named, contents


@given(teardowns())
def test_in_any_teardown(teardown):
    named, contents = teardown
    planned = waves(named, contents)
    place = {obj.uid: index for index, wave in enumerate(planned) for obj in wave}
    assert len(place) == sum(map(len, planned))
    assert {obj.uid for obj in named} <= place.keys() <= {obj.uid for obj in named + contents}
    assert order(named[::-1], contents[::-1]) == order(named, contents)
    for obj in named:
        if obj.kind.kind in CONTAINERS:
            assert place[obj.uid] == len(planned) - 1
    # A held custom object that stands alone goes before every controller and all RBAC.
    managers = {obj.controller.uid for obj in named + contents if obj.controller}
    for obj in named + contents:
        if obj.kind.kind == "Bucket" and obj.finalizers and not obj.owners:
            for other in named:
                if other.kind.kind in ("Deployment", "Secret", "RoleBinding", *CONTAINERS):
                    assert obj.uid in managers or place[obj.uid] < place[other.uid]


def test_dependents_are_those_that_the_collector_takes():
    objects = [
        make("Pod", "grandchild", owners=["child"]),
        make("Pod", "child", owners=["root"]),
        make("Pod", "of-both", owners=["root", "grandchild"]),
        make("Pod", "shared", owners=["root", "other"]),
        make("Pod", "orphaning", owners=["root"], finalizers=["orphan"]),
        make("Pod", "spared", owners=["orphaning"]),
        make("Pod", "root", owners=["grandchild"]),
    ]
    found = [obj.name for obj in dependents(["root"], by_owner(objects))]
    assert found == ["child", "orphaning", "grandchild", "of-both"]

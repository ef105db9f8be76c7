"""What goes, in what order and at what cost, as pure rules."""

from hypothesis import given
from hypothesis import strategies as st

from finis import Object
from finis._deletion.rules import cost
from finis._deletion.rules.controllers import Controllers
from finis._deletion.rules.options import Options
from finis._deletion.rules.order import order
from finis._deletion.rules.reach import Reach
from finis._deletion.rules.turns import Turns
from finis._graph.cycles import cycles
from finis._graph.graph import Graph
from finis._graph.owners import by_owner, dependents
from finis._graph.releasers import Releaser

HOLD = "cloud.test/cleanup"
PVC, PV, CRD = "PersistentVolumeClaim", "PersistentVolume", "CustomResourceDefinition"
HOOK = "ValidatingWebhookConfiguration"
VERSIONS = {
    **dict.fromkeys(["ConfigMap", "Secret", "Service", "ServiceAccount", "Namespace", "Pod"], "v1"),
    **dict.fromkeys([PVC, PV], "v1"),
    **dict.fromkeys(["Deployment", "ReplicaSet"], "apps/v1"),
    **dict.fromkeys(["RoleBinding"], "rbac.authorization.k8s.io/v1"),
    **dict.fromkeys(["Bucket", "Policy", "ProviderConfig"], "storage.test/v1"),
    "Ingress": "networking.k8s.io/v1",
    "Sync": "sync.test/v1",
    "Installation": "installer.test/v1",
    HOOK: "admissionregistration.k8s.io/v1",
    CRD: "apiextensions.k8s.io/v1",
}
PLURALS = {(v.rpartition("/")[0], kind): f"{kind.lower()}s" for kind, v in VERSIONS.items()}
CLUSTER_SCOPED = ("Namespace", "Installation", CRD, PV, HOOK)


def make(kind, name, *, held=False, manager=None, owners=(), finalizers=(), ns="shop", **body):
    references = [{"uid": uid} for uid in owners]
    if manager:
        references.append({"uid": manager, "controller": True})
    metadata = {
        "name": name,
        "uid": name,
        "namespace": None if kind in CLUSTER_SCOPED else ns,
        "finalizers": [*finalizers, *[HOLD] * held],
        "ownerReferences": references,
        **body.pop("metadata", {}),
    }
    head = {"apiVersion": VERSIONS[kind], "kind": kind}
    return Object.from_dict({**head, "metadata": metadata, **body})


def workload(name, *, claim=None, secret=None, account=None, **options):
    volumes = [{"persistentVolumeClaim": {"claimName": claim}}, {"secret": {"secretName": secret}}]
    pod = {"serviceAccountName": account, "volumes": volumes}
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    return make("Deployment", name, spec={"template": template}, **options)


def storage(claim, policy="Delete", **options):
    spec = {"claimRef": {"uid": claim}, "persistentVolumeReclaimPolicy": policy}
    return [
        make(PVC, claim, spec={"volumeName": f"{claim}-disk"}),
        make(PV, f"{claim}-disk", spec=spec, **options),
    ]


class Case:
    """`controller` releases every finalizer; without one, nothing shows who does."""

    def __init__(self, named, others=(), *, controller=None, options=None, own_rights=()):
        options, graph = options or Options(), Graph(PLURALS)
        for obj in (*named, *others):
            graph.read(obj)
        self.reach = Reach(graph, [graph.objects[obj.uid] for obj in named], options.cascade)
        found = graph.objects.get(controller)
        releaser = Releaser(None, found, (found,) if found else ())
        releasers = {(o.uid, HOLD): releaser for o in (*named, *others) if HOLD in o.finalizers}
        self.order = order(self.reach, Controllers(releasers, {}, False), options, own_rights)
        self.waves = [" ".join(sorted(obj.name for obj in wave)) for wave in self.order.waves]

    def deleted_while(self, *stuck):
        """The steps that start although these objects never go."""
        turns, started = Turns(self.order), []
        turns.end_head_starts()
        while turns.any_ready:
            for uid in turns.take():
                started.append(uid)
                for other in self.reach.doomed.keys() - set(stuck):
                    above = (u for u in self.reach.above(other) if u in self.order.steps)
                    if next(above) == uid:
                        turns.finish(other)
        return sorted(started)

    def impact(self, kept=()):
        marked = {obj.uid: (obj, "keep") for obj in kept}
        entries = cost.impact(self.reach, marked)
        return sorted((e.object.name, e.effect + "!" * e.consent) for e in entries)


def test_an_operators_manifest():
    subject = {"kind": "ServiceAccount", "name": "account"}
    client = {"clientConfig": {"service": {"namespace": "shop", "name": "service"}}}
    named = [
        make(CRD, "buckets.storage.test"),
        make("ServiceAccount", "account"),
        make("RoleBinding", "binding", subjects=[subject], roleRef={"kind": "Role", "name": "r"}),
        make("Secret", "key"),
        make("Secret", "unrelated"),
        make("Service", "service", spec={"selector": {"app": "manager"}}),
        workload("manager", secret="key", account="account"),
        make(HOOK, "hook", webhooks=[client]),
        make("Bucket", "bucket", held=True),
    ]
    case = Case(named, controller="manager")
    assert case.waves == [
        "bucket hook unrelated",
        "buckets.storage.test manager service",
        "account binding key",
    ]
    assert case.deleted_while("bucket") == ["bucket", "hook", "service", "unrelated"]


def test_a_claim_does_not_wait_for_a_pod_that_will_be_replaced():
    spec = {"volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]}
    claim, volume = storage("data", "Retain")
    replaced = make("Pod", "pod", spec=spec, manager="stays")
    assert Case([replaced, claim], [volume]).waves == ["data pod"]
    replicas, pod = (
        make("ReplicaSet", "set", manager="stays"),
        make("Pod", "p", spec=spec, manager="set"),
    )
    assert Case([replicas, claim], [pod, volume]).waves == ["data set"]
    assert Case([make("Pod", "pod", spec=spec), claim], [volume]).waves == ["pod", "data"]


def test_a_crd_waits_a_while_for_the_dependents_of_its_objects():
    named = [make(CRD, "buckets.storage.test"), make("Bucket", "bucket")]
    case = Case(named, [make("Secret", "login", owners=["bucket"])])
    turns = Turns(case.order)
    turns.finish(*turns.take())
    assert not turns.take()
    turns.finish("login")
    assert turns.take() == ["buckets.storage.test"]
    assert case.deleted_while("login") == ["bucket", "buckets.storage.test"]


def test_the_cost_has_what_only_a_terminating_owner_would_still_keep():
    def impact(*finalizers):
        ending = {"deletionTimestamp": "2026-01-01T00:00:00Z"}
        other = make("ConfigMap", "other", held=True, finalizers=finalizers, metadata=ending)
        shared = make("Secret", "shared", owners=["other", "named"])
        return Case([make("ConfigMap", "named")], [other, shared]).impact()

    assert (impact(), impact("orphan")) == ([("shared", "cascade")], [])


def test_an_ingress_has_an_address_of_its_own_if_it_has_a_cleanup():
    status = {"loadBalancer": {"ingress": [{"hostname": "lb.example.com"}]}}
    named = [make("Ingress", f"held={held}", held=held, status=status) for held in (True, False)]
    assert Case(named).impact() == [("held=True", "address")]


def test_what_is_unrelated_goes_at_once():
    assert Case([make("ConfigMap", "a", held=True), make("Service", "b")]).waves == ["a b"]
    assert Case([make("ConfigMap", "a"), make("Secret", "b"), workload("c")]).waves == ["a b c"]


def test_a_cleanup_keeps_what_it_names_at_any_depth_also_by_way_of_what_stays():
    bucket = make("Bucket", "bucket", held=True, spec={"providerConfigRef": {"name": "config"}})
    config = make("ProviderConfig", "config", spec={"configMapRef": {"name": "settings"}})
    settings = make("ConfigMap", "settings")
    assert Case([settings, config, bucket]).waves == ["bucket", "config", "settings"]
    assert Case([settings, bucket], [config]).waves == ["bucket", "settings"]


def test_an_unknown_controller_keeps_workloads_and_credentials_unless_they_must_go_first():
    named = [make("Bucket", "b", held=True), workload("web"), make("Secret", "key")]
    assert Case([*named, make("ConfigMap", "c")]).waves == ["b c", "key web"]
    named = [workload("alertmanager", claim="data"), *storage("data", held=True), workload("csi")]
    assert Case(named).waves == ["alertmanager", "data", "data-disk", "csi"]


def test_a_namespace_with_no_cleanup_in_it_is_one_delete():
    contents = [workload("web", claim="data"), make("Bucket", "plain"), *storage("data")]
    assert Case([make("Namespace", "shop")], contents).waves == ["shop"]


def test_a_named_claim_does_not_wait_for_its_namespace_to_take_its_pods():
    claim, volume = storage("data")
    case = Case([make("Namespace", "shop"), claim], [workload("web", claim="data"), volume])
    assert case.waves == ["web", "data", "shop"]


def test_a_stuck_namespace_holds_back_only_one_that_may_have_its_controller():
    named = [make("Namespace", name) for name in ("shop", "other")]
    bucket = make("Bucket", "logs", held=True)
    web, operator = workload("web", ns="other"), workload("bucket-operator", ns="other")
    assert Case(named, [bucket, workload("a"), web]).deleted_while("logs") == ["logs", "other"]
    assert Case(named, [bucket, operator]).deleted_while("logs") == ["logs", "shop"]
    case = Case(named, [bucket, web], controller="web")
    assert case.deleted_while("logs") == ["logs", "shop"]


def test_contents_go_ahead_by_way_of_their_manager_and_after_their_users():
    contents = [
        workload("web"),
        make("ReplicaSet", "web-1", manager="web"),
        make("Pod", "web-1-a", manager="web-1", held=True),
        make("Bucket", "bucket", held=True),
        make("Sync", "user", spec={"bucketName": "bucket"}),
        workload("operator"),
    ]
    case = Case([make("Namespace", "shop")], contents, controller="operator")
    assert case.waves == ["user web", "bucket", "shop"]


def test_a_volume_goes_ahead_of_a_namespace_only_if_its_provisioner_is_in_it():
    contents = [workload("web", claim="data"), *storage("data", held=True)]
    for place, waves in (("shop", ["web", "data", "shop"]), ("elsewhere", ["shop"])):
        others = [*contents, workload("csi", ns=place)]
        assert Case([make("Namespace", "shop")], others, controller="csi").waves == waves


def test_the_owner_of_a_controller_outlives_that_controllers_objects():
    others = [
        workload("provider", manager="package"),
        make(CRD, "buckets.storage.test", manager="package"),
        make("Bucket", "bucket", held=True),
    ]
    case = Case([make("Installation", "package")], others, controller="provider")
    assert case.waves == ["bucket", "package"]
    assert ("bucket", "cascade!") in case.impact()


def test_a_child_outlives_its_owners_cleanup_controlled_or_not():
    for link in ({"manager": "parent"}, {"owners": ["parent"]}):
        named = [make("Policy", "child", **link), make("Bucket", "parent", held=True)]
        assert Case(named).waves == ["parent", "child"]


def test_an_owner_does_not_wait_for_the_stuck_cleanup_of_its_dependent():
    named = [make("Policy", "top"), make("Bucket", "stuck", held=True, owners=["top"])]
    case = Case(named, [make("ConfigMap", "child", owners=["stuck"])])
    assert case.deleted_while("stuck", "child") == ["stuck", "top"]


def test_the_contents_of_a_stuck_namespace_hold_back_what_they_use_only_for_a_while():
    user = make("Policy", "user", spec={"configMapRef": {"name": "used", "namespace": "far"}})
    stuck = make("ConfigMap", "stuck", held=True)
    case = Case([make("Namespace", "shop"), make("ConfigMap", "used", ns="far")], [user, stuck])
    assert case.waves == ["stuck", "shop", "used"]
    assert "used" in case.deleted_while("stuck", "shop", "user")


def test_a_cycle_is_broken_and_reported_and_keeps_what_its_members_need():
    a = make("Bucket", "a", held=True, spec={"policyRef": {"name": "b"}, "configMapName": "c"})
    b = make("Policy", "b", held=True, spec={"bucketRef": {"name": "a"}})
    case = Case([a, b, make("ConfigMap", "c")])
    assert case.waves == ["a b", "c"]
    assert [[obj.name for obj in cycle] for cycle in case.order.cycles] == [["a", "b"]]
    assert case.deleted_while("b") == ["a", "b"]


def test_without_waiting_only_cleanups_hold_anything_back():
    named = [workload("web", secret="key"), make("Secret", "key")]
    assert Case(named).waves == ["web", "key"]
    assert Case(named, options=Options(wait=False)).waves == ["key web"]
    named.append(make("Bucket", "b", held=True))
    assert Case(named, options=Options(wait=False)).waves == ["b", "key web"]


def test_the_users_own_rights_go_last():
    named = [make("RoleBinding", "mine"), workload("web", secret="key"), make("Secret", "key")]
    assert Case(named, own_rights={"mine"}).waves == ["web", "key", "mine"]


def test_the_cost_of_a_namespace():
    kept = make("Secret", "kept")
    balancer = make("Service", "door", spec={"type": "LoadBalancer"})
    contents = [*storage("a"), *storage("b", "Retain"), balancer, kept]
    assert Case([make("Namespace", "shop")], contents).impact([kept]) == [
        *(("a", "cascade"), ("a-disk", "data"), ("b", "cascade")),
        *(("door", "address"), ("kept", "kept!")),
    ]


def test_a_crd_needs_consent_only_for_what_does_not_go_anyway():
    crd, parent = make(CRD, "buckets.storage.test"), make("Bucket", "parent")
    others = [make("Bucket", "child", manager="parent"), make("Bucket", "theirs", ns="team")]
    assert Case([crd, parent], others).impact() == [("child", "cascade"), ("theirs", "cascade!")]


def test_a_cleanup_reaches_outside_to_any_depth():
    entries = [{"id": id_} for id_ in ("_apps__Namespace", "shop_mine__Secret", "x_gone__Secret")]
    sync = make("Sync", "sync", held=True, status={"inventory": {"entries": entries}})
    claim, volume = storage("data")
    claim = make(PVC, "data", ns="apps", spec=claim["spec"])
    others = [sync, make("Secret", "mine"), make("Namespace", "apps"), claim, volume]
    assert Case([make("Namespace", "shop")], others).impact() == [
        *(("apps", "outside!"), ("data", "outside!"), ("data-disk", "data")),
        *(("data-disk", "outside!"), ("mine", "cascade"), ("sync", "cascade")),
    ]


@st.composite
def teardowns(draw):
    kinds = draw(st.lists(st.sampled_from(sorted(VERSIONS)), min_size=1, max_size=12))
    names = [f"o{i}" for i in range(len(kinds))]
    some = st.none() | st.sampled_from(names)
    named, others = [], []
    for kind, name in zip(kinds, names, strict=True):
        spec = {"thingRef": {"kind": draw(st.sampled_from(kinds)), "name": draw(some)}}
        options = {"held": draw(st.booleans()), "manager": draw(some), "ns": draw(some) or "shop"}
        (named if draw(st.booleans()) else others).append(make(kind, name, spec=spec, **options))
    return named, others, draw(some)


@given(teardowns())
def test_in_any_teardown_every_step_gets_its_turn(teardown):
    named, others, controller = teardown
    case = Case(named, others, controller=controller)
    steps = case.order.steps.keys()
    assert {obj.uid for obj in named} <= steps <= case.reach.doomed.keys()
    assert sorted(" ".join(case.waves).split()) == case.deleted_while() == sorted(steps)


@given(st.dictionaries(st.sampled_from("abcdefg"), st.sets(st.sampled_from("abcdefg"))))
def test_cycles_are_the_nodes_that_reach_each_other(edges):
    reached = {node: {node, *edges.get(node, ())} for node in "abcdefg"}
    for _ in range(3):
        reached = {n: {far for near in r for far in reached[near]} for n, r in reached.items()}
    groups = {frozenset(m for m in reached[n] if n in reached[m]) for n in reached}
    assert set(map(frozenset, cycles(edges))) == {group for group in groups if len(group) > 1}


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

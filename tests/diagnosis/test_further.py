"""Past a third party's finalizer: what its controller visibly waits for, and what stops it."""

import json

import pytest

from finis import kinds, names
from finis._base.kind import Kind
from finis._graph import protection
from tests.diagnosis.world import Attachment, Bucket, World, added_by, ago, causes, owner

Config = Kind("example.com/v1", "ProviderConfig")
Snapshot = Kind("snapshot.storage.k8s.io/v1", "VolumeSnapshot")
READY = {"conditions": [{"type": "Ready", "status": "True"}]}


@pytest.fixture
def world():
    """`bucket-operator` is running."""
    world = World()
    spec = {"holderIdentity": "laptop", "renewTime": ago(1), "leaseDurationSeconds": 15}
    world.add(kinds.Lease, "bucket-operator", spec=spec)
    return world


def held(world, kind, name, finalizer, meta=None, **body):
    written = {"finalizers": [finalizer], "managedFields": added_by("bucket-operator", finalizer)}
    return world.add(kind, name, deleted=600, meta={**written, **(meta or {})}, **body)


def commands(diagnosis):
    return [remedy.command for blocker in diagnosis.blockers for remedy in blocker.remedies]


def test_a_protection_ends_at_what_names_the_object(world):
    config = held(world, Config, "staging", "example.com/in-use", namespace=None)
    user = world.add(Bucket, "uploads", spec={"providerConfigRef": {"name": "staging"}})
    world.add(Bucket, "other", spec={"providerConfigRef": {"name": "production"}})
    world.add(Bucket, "namesake", spec={"secretRef": {"name": "staging"}})
    usage = {"ownerReferences": [{**owner(user.uid), "controller": True}]}
    world.add(
        Kind("example.com/v1", "Usage"), "u", meta=usage, providerConfigRef={"name": "staging"}
    )
    diagnosis = world.why(config)
    assert causes(diagnosis) == [("uploads", "in-use")]
    assert commands(diagnosis) == []


def test_another_finalizer_only_mentions_what_names_the_object(world):
    config = held(world, Config, "staging", "example.com/termination")
    world.add(Bucket, "uploads", spec={"providerConfigRef": {"name": "staging"}})
    (blocker,) = world.why(config).blockers
    assert (blocker.object, blocker.detail) == (
        config.ref,
        "it is still named by Bucket shop/uploads",
    )


def test_a_source_waits_only_for_copies_that_are_not_ready(world):
    finalizer = "snapshot.storage.kubernetes.io/pvc-as-source-protection"
    claim = held(world, kinds.PersistentVolumeClaim, "data", finalizer)
    spec = {"source": {"persistentVolumeClaimName": "data"}}
    for name, ready in (("done", True), ("failing", False)):
        world.add(Snapshot, name, spec=spec, status={"readyToUse": ready})
    assert causes(world.why(claim)) == [("failing", "in-use")]


def test_an_attached_volume_is_not_offered_a_sweep():
    world, finalizer = World(), "external-attacher/disk-example-com"
    volume = held(world, kinds.PersistentVolume, "orders", finalizer)
    for name, of in (("ours", "orders"), ("theirs", "invoices")):
        world.add(Attachment, name, spec={"source": {"persistentVolumeName": of}})
    diagnosis = world.why(volume)
    assert causes(diagnosis) == [("orders", "finalizer"), ("ours", "in-use")]
    assert not any("sweep" in command for command in commands(diagnosis))


def test_a_hold_ends_at_its_holder_and_not_at_a_copy_of_it(world):
    secret = held(world, kinds.Secret, "login", f"{names.HOLD_FINALIZER}bucket-operator")
    record = json.dumps({"uid": "holder", "values": {secret.uid: []}})
    annotations = {f"{names.HOLDS_ANNOTATION}bucket-operator": record}
    for uid in ("holder", "copy"):
        world.add(Bucket, uid, meta={"uid": uid, "annotations": annotations})
    assert causes(world.why(secret)) == [("holder", "in-use")]


def test_a_cleanup_is_followed_to_a_child_that_it_has_deleted(world):
    parent = world.bucket(name="parent")
    below = {"ownerReferences": [owner(parent.uid)]}
    world.bucket("gone-operator", name="stuck", meta=below)
    world.add(Bucket, "untouched", meta=below)
    assert causes(world.why(parent)) == [("parent", "finalizer"), ("stuck", "finalizer")]


@pytest.mark.parametrize(("prune", "expected"), [(True, ["app", "db"]), (False, ["app"])])
def test_a_deployer_is_followed_to_its_inventory(world, prune, expected):
    status = {"inventory": {"entries": [{"id": "far_db_example.com_Bucket", "v": "v1"}]}}
    app = world.bucket(name="app", spec={"prune": prune}, status=status)
    world.bucket(name="db", namespace="far")
    world.bucket(name="unrelated", namespace="far")
    assert [name for name, _ in causes(world.why(app))] == expected


@pytest.mark.parametrize(
    ("allowed", "status", "policy", "blocks"),
    [(0, READY, None, True), (1, READY, None, False), (0, {}, "AlwaysAllow", False)],
)
def test_a_machine_waits_for_the_budgets_of_the_pods_on_its_node(
    world, allowed, status, policy, blocks
):
    world.add(kinds.Node, "worker", spec={"unschedulable": True})
    machine = world.bucket(name="machine", status={"nodeRef": {"name": "worker"}})
    for app, node in (("db", "worker"), ("cache", "elsewhere")):
        meta = {"labels": {"app": app}}
        world.add(kinds.Pod, app, meta=meta, spec={"nodeName": node}, status=status)
        spec = {"selector": {"matchLabels": {"app": app}}, "unhealthyPodEvictionPolicy": policy}
        world.add(kinds.PodDisruptionBudget, app, spec=spec, status={"disruptionsAllowed": allowed})
    expected = [("db", "disruption-budget")] * blocks + [("machine", "finalizer")]
    assert causes(world.why(machine)) == expected


@pytest.mark.parametrize(
    ("annotations", "spec", "undo"),
    [
        ({names.PAUSE_ANNOTATION: "true"}, {}, '{"finis.dev/paused":null}'),
        ({"example.com/paused": ""}, {}, '{"example.com/paused":null}'),
        ({"a.io/pause-reconciliation": "true"}, {}, '{"a.io/pause-reconciliation":null}'),
        ({"a.io/reconciliationLoop": "disabled"}, {}, '{"a.io/reconciliationLoop":null}'),
        ({}, {"suspend": True}, '{"suspend":false}'),
        ({names.PAUSE_ANNOTATION: "yes", "a.io/paused": "false"}, {"paused": False}, None),
    ],
)
def test_a_pause_is_evidence_and_lifting_it_the_remedy(world, annotations, spec, undo):
    diagnosis = world.why(world.bucket(meta={"annotations": annotations}, spec=spec))
    assert ("paused" in str(diagnosis)) == ("will not finish" in str(diagnosis)) == bool(undo)
    assert [undo in command for command in commands(diagnosis)] == [True] * bool(undo)


def test_a_paused_owner_of_the_same_project_pauses_its_parts(world):
    cluster = world.add(Config, "cluster", spec={"paused": True})
    ref = {
        "apiVersion": "example.com/v1",
        "kind": Config.kind,
        "name": "cluster",
        "uid": cluster.uid,
    }
    (command,) = commands(world.why(world.bucket(meta={"ownerReferences": [ref]})))
    assert "providerconfigs.example.com/cluster" in command


def test_a_refusal_by_finis_protect_offers_only_to_lift_the_protection(world):
    settings = world.add(kinds.ConfigMap, "settings")
    rule = {key: ["*"] for key in ("apiGroups", "apiVersions", "operations", "resources")}
    constraints = {"matchConstraints": {"resourceRules": [rule]}}
    world.add(protection.POLICY, names.PROTECT_POLICY, namespace=None, spec=constraints)
    entry = {"object": settings.ref, "type": "configmaps", "reason": "the only copy"}
    meta = {"annotations": {names.PROTECTIONS_ANNOTATION: json.dumps([entry])}}
    world.add(protection.BINDING, f"{names.PROTECT_POLICY}-0", namespace=None, meta=meta)
    world.refusal = (
        "ValidatingAdmissionPolicy 'finis-protect' with binding 'finis-protect-0' denied request"
    )
    diagnosis = world.why(settings)
    assert "the only copy" in diagnosis.blockers[0].detail
    assert commands(diagnosis) == ["finis unprotect configmaps/settings -n shop"]
    assert causes(world.why(world.add(kinds.ConfigMap, "other"))) == [("other", "not-deleting")]


def test_a_service_range_waits_only_for_addresses_that_no_other_range_covers(world):
    ranges, address = (Kind("networking.k8s.io/v1", name) for name in ("ServiceCIDR", "IPAddress"))
    finalizer = "networking.k8s.io/service-cidr-finalizer"
    extra = held(world, ranges, "extra", finalizer, namespace=None, spec={"cidrs": ["10.2.0.0/16"]})
    world.add(ranges, "spare", spec={"cidrs": ["10.2.1.0/24"]})
    for name, ip in (("inside", "10.2.0.7"), ("covered", "10.2.1.7"), ("six", "fd00::7")):
        world.add(kinds.Service, name)
        parent = {"resource": "services", "namespace": "shop", "name": name}
        world.add(address, ip, namespace=None, spec={"parentRef": parent})
    assert causes(world.why(extra)) == [("inside", "in-use")]


def test_a_normal_event_counts_once_the_deletion_has_begun(world):
    bucket = world.bucket()
    for reason, when in (("Created", 900), ("Waiting", 30)):
        about = {"involvedObject": {"uid": bucket.uid}, "lastTimestamp": ago(when)}
        world.add(kinds.Event, reason, type="Normal", reason=reason, **about)
    assert [said.reason for said in world.why(bucket).blockers[0].said] == ["Waiting"]


def test_a_sweep_says_what_a_well_known_finalizer_leaks():
    world = World()
    (blocker,) = world.why(held(world, kinds.Service, "door", "service.k8s.aws/resources")).blockers
    assert "load balancer" in blocker.remedies[-1].risk


@pytest.mark.parametrize(("policy", "kept"), [("Delete", True), ("Retain", False)])
def test_where_going_on_destroys_a_volume_the_first_remedy_keeps_it(policy, kept):
    world = World()
    spec = {"persistentVolumeReclaimPolicy": policy}
    world.add(kinds.PersistentVolume, "disk", spec=spec, status={"phase": "Bound"})
    protection = "kubernetes.io/pvc-protection"
    claim = held(
        world, kinds.PersistentVolumeClaim, "data", protection, spec={"volumeName": "disk"}
    )
    mount = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
    world.add(kinds.Pod, "app", spec={"nodeName": "worker", "volumes": [mount]})
    diagnosis = world.why(claim)
    assert ["Retain" in command for command in commands(diagnosis)] == [True] * kept + [False]
    assert ("First keep the volume's data" in str(diagnosis)) == kept


def test_a_metacontroller_controller_names_its_parents_and_offers_to_drop_its_hook(world):
    kind = Kind("metacontroller.k8s.io/v1alpha1", "CompositeController")
    meta = {"annotations": {names.METACONTROLLER_HOLD: "buckets.example.com"}}
    controller = held(world, kind, "silos", names.METACONTROLLER_HOLD, meta, namespace=None)
    world.add(
        Bucket, "parent", meta={"finalizers": ["metacontroller.io/compositecontroller-silos"]}
    )
    (blocker,) = world.why(controller).blockers
    assert "Bucket shop/parent" in blocker.detail
    assert '{"hooks":{"finalize":null}}' in blocker.remedies[0].command


@pytest.mark.parametrize(("made", "remade"), [(2, True), (9000, False)])
def test_dependents_that_are_made_again_never_pass(made, remade):
    world = World()
    meta = {"finalizers": ["foregroundDeletion"]}
    parent = world.add(Bucket, "traces", deleted=40, meta=meta)
    meta = {"ownerReferences": [owner(parent.uid)], "creationTimestamp": ago(made)}
    world.add(kinds.ConfigMap, "part", meta={**meta, "managedFields": [{"manager": "tracer"}]})
    blockers = world.why(parent).blockers
    assert [(b.cause, b.detail[:6]) for b in blockers] == [("recreated", "tracer")] * remade


def test_an_object_with_no_room_for_a_timestamp_holds_up_its_namespace():
    world = World()
    shop = world.add(kinds.Namespace, "shop", deleted=20, spec={"finalizers": ["kubernetes"]})
    for name, size in (("full", 1_572_000), ("large", 1_200_000)):
        world.add(Bucket, name, meta={"finalizers": ["a.io/b"]}, spec={"history": "x" * size})
    assert causes(world.why(shop)) == [("full", "too-large")]


def test_a_project_is_explained_as_the_namespace_that_it_shows():
    world = World()
    shop = world.add(kinds.Namespace, "shop", deleted=20, spec={"finalizers": ["kubernetes"]})
    kind = Kind("project.example.com/v1", "Project")
    project = world.add(kind, "shop", namespace=None, deleted=20, meta={"uid": shop.uid})
    world.bucket()
    diagnosis = world.why(project)
    assert (diagnosis.object, causes(diagnosis)) == (project.ref, [("logs", "finalizer")])


@pytest.mark.parametrize(("deleted", "overdue"), [(10, False), (600, True)])
def test_an_overdue_deletion_without_a_cause_says_so_and_what_was_reported(deleted, overdue):
    world = World()
    status = {"conditions": [{"type": "Odd", "status": "True", "message": "it went wrong"}]}
    spec = {"finalizers": ["kubernetes"]}
    shop = world.add(kinds.Namespace, "shop", deleted=deleted, spec=spec, status=status)
    world.add(kinds.ConfigMap, "left")
    diagnosis = world.why(shop)
    assert causes(diagnosis) == [("shop", "unexplained")] * overdue
    assert all(text in str(diagnosis) for text in ("shop/left", "it went wrong")) == overdue
    assert "othing blocks" not in str(diagnosis)


@pytest.mark.parametrize("how", ["owned", "orphaned", "mounted", "unrelated"])
def test_the_volume_of_a_claim_that_would_go_next_is_kept_first(how):
    world = World()
    spec = {"persistentVolumeReclaimPolicy": "Delete"}
    world.add(kinds.PersistentVolume, "disk", spec=spec, status={"phase": "Bound"})
    mount = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
    meta = {"finalizers": ["example.com/backup", *["orphan"] * (how == "orphaned")]}
    kind = kinds.Pod if how in ("mounted", "unrelated") else Bucket
    stuck = world.add(kind, "db", deleted=600, meta=meta, spec={"volumes": [mount]})
    below = {"uid": "between", "ownerReferences": [owner(stuck.uid)] * (kind == Bucket)}
    world.add(kinds.ConfigMap, "between", meta=below)
    world.add(
        kinds.PersistentVolumeClaim,
        "data",
        deleted=60 if how == "mounted" else None,
        meta={"ownerReferences": [owner("between")]},
        spec={"volumeName": "disk"},
    )
    first, *_ = commands(world.why(stuck))
    assert ("Retain" in first) == (how in ("owned", "mounted"))


@pytest.mark.parametrize(
    ("entry", "spec", "kept"),
    [
        ("far_data__PersistentVolumeClaim", {}, True),
        ("far_db_example.com_Bucket", {}, True),
        ("_far__Namespace", {"suspend": True}, True),
        ("far_data__PersistentVolumeClaim", {"prune": False}, False),
        ("far_other__PersistentVolumeClaim", {}, False),
    ],
)
def test_the_volume_of_a_claim_that_a_deployer_would_prune_is_kept_first(entry, spec, kept):
    world = World()
    policy = {"persistentVolumeReclaimPolicy": "Delete"}
    world.add(kinds.PersistentVolume, "disk", spec=policy, status={"phase": "Bound"})
    database = world.add(Bucket, "db", namespace="far")
    above = {"apiVersion": Bucket.api_version, "kind": "Bucket", "name": "db", "uid": database.uid}
    claim = {"meta": {"ownerReferences": [above]}, "spec": {"volumeName": "disk"}}
    world.add(kinds.PersistentVolumeClaim, "data", namespace="far", **claim)
    kind = Kind("kustomize.toolkit.fluxcd.io/v1", "Kustomization")
    status = {"inventory": {"entries": [{"id": entry}]}}
    deployer = held(world, kind, "app", "finalizers.fluxcd.io", spec=spec, status=status)
    assert ("Retain" in commands(world.why(deployer))[0]) == kept

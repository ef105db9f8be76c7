"""The decision alone, on shapes that are slow or impossible to hold still in a cluster."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finis import kinds
from finis._base import builtin
from finis._base.objects import Ref
from finis._base.resource import Unseen
from tests.diagnosis.world import (
    FINALIZER,
    Attributes,
    DeviceClaim,
    Slice,
    World,
    ago,
    causes,
    owner,
)

RBAC = 'buckets "logs" is forbidden: User "ann" cannot patch resource "buckets"'


@pytest.fixture
def world():
    return World()


def foreground(world, name, owners=(), finalizers=(), deleted=30):
    meta = {"uid": name, "ownerReferences": list(owners)}
    meta["finalizers"] = [builtin.FOREGROUND, *finalizers]
    return world.add(kinds.ConfigMap, name, deleted=deleted, meta=meta)


def node(world, ready):
    world.add(kinds.Node, "worker", status={"conditions": [{"type": "Ready", "status": ready}]})


def pod(world, deleted=None, grace=30, volumes=(), phase="Running", **meta):
    meta["deletionGracePeriodSeconds"] = None if deleted is None else grace
    spec = {"nodeName": "worker", "volumes": list(volumes)}
    return world.add(
        kinds.Pod, "app", deleted=deleted, meta=meta, spec=spec, status={"phase": phase}
    )


def claim(world, name="data", deleted=50, **meta):
    meta["finalizers"] = [builtin.CLAIM_PROTECTION]
    return world.add(kinds.PersistentVolumeClaim, name, deleted=deleted, meta=meta)


MOUNT = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
NODES = st.integers(0, 6)


@given(st.dictionaries(st.tuples(NODES, NODES), st.booleans()), st.sets(NODES))
def test_any_graph_of_owners_gives_its_reachable_finalizers_and_cycles(edges, held):
    world = World()
    objects = [
        foreground(
            world,
            str(n),
            [owner(str(above), block) for (above, below), block in edges.items() if below == n],
            [FINALIZER] * (n in held),
        )
        for n in range(7)
    ]
    reaches = {edge for edge, block in edges.items() if block}
    for middle in range(7):
        reaches |= {(a, d) for a, b in reaches for c, d in reaches if b == c == middle}
    reachable = {0} | {below for above, below in reaches if above == 0}
    diagnosis = world.why(objects[0])
    assert causes(diagnosis) == sorted(
        [(str(n), "finalizer") for n in reachable & held]
        + [(str(n), "ownership-cycle") for n in reachable if (n, n) in reaches]
    )
    for blocker in diagnosis.blockers:
        assert blocker.remedies
        chain = [0, *(int(ref.name) for ref in blocker.path), int(blocker.object.name)]
        assert chain == [0, 0] or all(edges[link] for link in pairwise(chain))


def test_depth_is_not_bounded_by_the_stack(world):
    top = foreground(world, "0")
    for n in range(1, 1500):
        foreground(world, str(n), [owner(str(n - 1))], [FINALIZER] * (n == 1499))
    diagnosis = world.why(top)
    assert [len(blocker.path) for blocker in diagnosis.blockers] == [1498]
    assert len(str(diagnosis).splitlines()) < 24


@pytest.mark.parametrize(("deleted", "expected"), [(30, []), (900, [("child", "not-deleting")])])
def test_a_live_dependent_is_a_blocker_only_once_the_collector_is_overdue(world, deleted, expected):
    world.add(kinds.Secret, "child", meta={"ownerReferences": [owner("top")]})
    assert causes(world.why(foreground(world, "top", deleted=deleted))) == expected


@pytest.mark.parametrize(
    ("kind", "references"),
    [
        (kinds.Secret, [{**owner("top"), "apiVersion": "v1beta1"}]),
        (kinds.Secret, [owner("top"), {**owner("other"), "kind": "Uninstalled"}]),
        (kinds.ClusterRole, [owner("top")]),
    ],
)
def test_a_dependent_that_the_collector_ignores_blocks_at_once(world, kind, references):
    child = world.add(kind, "child", meta={"ownerReferences": references})
    (blocker,) = world.why(foreground(world, "top")).blockers
    assert (blocker.object, blocker.cause) == (child.ref, "not-deleting")
    assert "blockOwnerDeletion" in blocker.remedies[0].command
    assert "the garbage collector ignores it" in str(world.why(child))


def test_a_live_dependent_with_another_living_owner_never_is(world):
    world.add(kinds.ConfigMap, "other", meta={"uid": "other"})
    meta = {"ownerReferences": [owner("top"), owner("other")], "finalizers": [FINALIZER]}
    world.add(kinds.Secret, "child", meta=meta)
    diagnosis = world.why(foreground(world, "top", deleted=900))
    assert causes(diagnosis) == [("top", "unexplained")]
    assert "That is overdue, and finis cannot tell why." in str(diagnosis)


@pytest.mark.parametrize(
    ("ready", "deleted", "expected", "passing"),
    [
        ("True", -20, ("app", "grace-period"), True),
        ("True", 20, ("app", "grace-period"), False),
        ("False", 20, ("worker", "node-unreachable"), False),
        ("Unknown", -20, ("worker", "node-unreachable"), False),
        (None, 20, ("app", "node-unreachable"), True),
    ],
)
def test_a_pod_waits_for_its_kubelet(world, ready, deleted, expected, passing):
    if ready:
        node(world, ready)
    diagnosis = world.why(pod(world, deleted))
    assert causes(diagnosis) == [expected]
    assert diagnosis.blockers[0].passing == passing
    assert diagnosis.age.total_seconds() == deleted + 30


def test_a_node_that_cannot_be_read_is_not_called_gone(world):
    world.forbidden.add(kinds.Node)
    diagnosis = world.why(pod(world, 20))
    assert causes(diagnosis) == [("app", "grace-period")]
    assert [entry.resource for entry in diagnosis.unseen] == ["Node"]


def test_a_pod_that_has_shut_down_no_longer_waits_for_its_node(world):
    node(world, "Unknown")
    assert causes(world.why(pod(world, 20, 0, finalizers=[FINALIZER]))) == [("app", "finalizer")]


@pytest.mark.parametrize(("deleted", "expected"), [(5, []), (900, [("app", "finalizer")])])
def test_job_tracking_is_a_blocker_only_when_overdue(world, deleted, expected):
    diagnosis = world.why(pod(world, deleted, 0, finalizers=[builtin.JOB_TRACKING]))
    assert causes(diagnosis) == expected
    assert all("--unsafe" in blocker.remedies[0].command for blocker in diagnosis.blockers)


def test_a_pod_that_has_ended_still_holds_its_claim(world):
    pod(world, volumes=[MOUNT], phase="Succeeded")
    assert causes(world.why(claim(world))) == [("app", "in-use")]


@pytest.mark.parametrize(
    ("owner_uid", "deleted", "expected"),
    [("app", None, [("app", "in-use")]), ("stranger", None, []), ("app", 20, [])],
)
def test_an_ephemeral_claim_waits_only_for_its_own_running_pod(world, owner_uid, deleted, expected):
    volume = {"name": "tmp", "ephemeral": {"volumeClaimTemplate": {}}}
    pod(world, deleted, 0, [volume], uid="app", finalizers=[FINALIZER])
    ours = claim(world, "app-tmp", ownerReferences=[{**owner(owner_uid), "controller": True}])
    assert causes(world.why(ours)) == expected


def test_a_pod_that_owns_the_claim_that_it_mounts_is_a_cycle(world):
    claim(world, ownerReferences=[owner("app")])
    held = pod(world, 20, 0, [MOUNT], uid="app", finalizers=[builtin.FOREGROUND])
    diagnosis = world.why(held)
    assert causes(diagnosis) == [("app", "ownership-cycle"), ("data", "ownership-cycle")]
    assert "persistentvolumeclaims/data" in diagnosis.blockers[0].remedies[0].command


def volume(world, bound_to, phase="Bound"):
    meta = {"finalizers": [builtin.VOLUME_PROTECTION, builtin.CSI_RECLAIM, "external-attacher/x"]}
    spec = {"claimRef": {"namespace": "shop", "name": "data", "uid": bound_to}}
    status = {"phase": phase}
    return world.add(
        kinds.PersistentVolume, "disk", deleted=60, meta=meta, spec=spec, status=status
    )


def test_a_storage_drivers_finalizers_count_only_once_the_claim_is_gone(world):
    live = claim(world, deleted=None)
    assert causes(world.why(volume(world, live.uid))) == [("data", "in-use")]
    released = World()
    claim(released, deleted=None)
    assert causes(released.why(volume(released, "old", "Released"))) == [("disk", "finalizer")] * 2


def test_a_claim_that_its_namespace_has_not_reached_leads_to_the_pod_in_the_way(world):
    world.add(kinds.Namespace, "shop", deleted=60)
    node(world, "Unknown")
    pod(world, 20)
    diagnosis = world.why(volume(world, claim(world, deleted=None).uid))
    assert causes(diagnosis) == [("worker", "node-unreachable")]


def test_devices_and_attribute_classes_wait_for_their_users(world):
    user = pod(world)
    reserved = {"reservedFor": [{"resource": "pods", "name": "app", "uid": user.uid}]}
    meta = {"finalizers": [builtin.DEVICE_PROTECTION]}
    gpu = world.add(DeviceClaim, "gpu", deleted=60, meta=meta, status=reserved)
    assert causes(world.why(gpu)) == [("app", "in-use")]
    world.add(kinds.PersistentVolumeClaim, "data", spec={"volumeAttributesClassName": "fast"})
    world.add(kinds.PersistentVolumeClaim, "other", spec={"volumeAttributesClassName": "slow"})
    fast = world.add(
        Attributes, "fast", deleted=60, meta={"finalizers": [builtin.CLASS_PROTECTION]}
    )
    assert causes(world.why(fast)) == [("data", "in-use")]


def test_kubernetes_own_controller_may_be_the_one_that_is_down(world):
    spec = {"holderIdentity": "x", "renewTime": ago(900), "leaseDurationSeconds": 15}
    world.add(kinds.Lease, "kube-controller-manager", namespace="kube-system", spec=spec)
    (blocker,) = world.why(claim(world)).blockers
    assert (blocker.cause, blocker.owner.manager) == ("finalizer", "kube-controller-manager")
    namespace = world.add(kinds.Namespace, "empty", deleted=60, spec={"finalizers": ["kubernetes"]})
    assert [blocker.finalizer for blocker in world.why(namespace).blockers] == ["kubernetes"]


def test_a_namespaces_stale_conditions_are_not_believed(world):
    stale = [
        {"type": f"Namespace{type_}", "status": "True", "message": "conversion webhook for x"}
        for type_ in ("DeletionDiscoveryFailure", "DeletionContentFailure", "FinalizersRemaining")
    ]
    spec, status = {"finalizers": ["kubernetes"]}, {"conditions": stale}
    namespace = world.add(kinds.Namespace, "shop", deleted=600, spec=spec, status=status)
    assert causes(world.why(namespace)) == [("shop", "unexplained")]


def test_an_api_that_is_down_is_named_by_discovery_alone_and_proves_no_absence(world):
    world.forbidden.add(kinds.APIService)
    world.broken = [Unseen("stats.example.com/v1", "its API is unavailable")]
    namespace = world.add(kinds.Namespace, "shop", deleted=60, spec={"finalizers": ["kubernetes"]})
    assert causes(world.why(namespace)) == [("v1.stats.example.com", "api-unavailable")]
    assert world.why(Ref("stats.example.com/v1", "Stat", "shop", "x")).exists is None
    assert world.why(Ref("other.example.com/v1", "Stat", "shop", "x")).exists is False


def test_a_namesake_is_not_the_object_asked_about(world):
    diagnosis = world.why(world.bucket().ref._replace(uid="earlier"))
    assert (diagnosis.exists, diagnosis.object.uid, diagnosis.blockers) == (False, None, ())


def webhook(world, **fields):
    rule = {"apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*"], "operations": ["*"]}
    client = {"service": {"namespace": "system", "name": "guard"}}
    hook = {"name": "guard.example.com", "rules": [rule], "clientConfig": client, **fields}
    world.add(kinds.ValidatingWebhookConfiguration, "guard", webhooks=[hook])


def serving(world, ready=True):
    world.add(kinds.Service, "guard", namespace="system")
    meta = {"labels": {"kubernetes.io/service-name": "guard"}}
    endpoints = [{"conditions": {"ready": ready}}]
    world.add(Slice, "guard-1", namespace="system", meta=meta, endpoints=endpoints)


@pytest.mark.parametrize(
    ("ready", "fields", "cause"),
    [
        (False, {}, "admission-webhook"),
        (True, {}, "finalizer"),
        (False, {"failurePolicy": "Ignore"}, "finalizer"),
        (False, {"matchConditions": [{"name": "x", "expression": "false"}]}, "finalizer"),
        (False, {"objectSelector": {"matchLabels": {"a": "b"}}}, "finalizer"),
        (False, {"namespaceSelector": {"matchLabels": {"a": "b"}}}, "finalizer"),
    ],
)
def test_without_a_dry_run_only_a_certain_outage_counts(world, ready, fields, cause):
    world.refusal = RBAC
    world.add(kinds.Namespace, "shop")
    webhook(world, **fields)
    serving(world, ready)
    assert [blocker.cause for blocker in world.why(world.bucket()).blockers] == [cause]


def test_a_selector_that_cannot_be_checked_makes_no_outage_certain(world):
    world.refusal = RBAC
    world.forbidden.add(kinds.Namespace)
    webhook(world, namespaceSelector={"matchLabels": {"a": "b"}})
    assert causes(world.why(world.bucket())) == [("logs", "finalizer")]


def test_a_denial_of_our_dry_run_does_not_outweigh_a_running_controller(world):
    world.refusal = 'admission webhook "guard.example.com" denied the request: operators only'
    webhook(world)
    serving(world)
    bucket = world.bucket()
    assert causes(world.why(bucket)) == [("guard", "admission-webhook")]
    world.add(kinds.Deployment, "bucket-operator", status={"readyReplicas": 1})
    assert causes(world.why(bucket)) == [("logs", "finalizer")]


def test_a_webhook_whose_configuration_cannot_be_read_goes_by_its_own_name(world):
    world.forbidden.add(kinds.ValidatingWebhookConfiguration)
    world.refusal = 'Internal error occurred: failed calling webhook "guard.example.com": refused'
    (blocker,) = world.why(world.bucket()).blockers
    assert (blocker.object.name, blocker.object.uid) == ("guard.example.com", None)
    assert blocker.remedies == ()


def test_a_live_object_is_told_what_a_delete_would_wait_for(world):
    pod(world, volumes=[MOUNT])
    assert "would wait for Pod shop/app" in str(world.why(claim(world, deleted=None)))
    world.bucket(deleted=None)
    diagnosis = world.why(world.add(kinds.Namespace, "shop"))
    assert causes(diagnosis) == [("shop", "not-deleting")]
    assert f"finalizer {FINALIZER} on Bucket shop/logs" in diagnosis.blockers[0].detail

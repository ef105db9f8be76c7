"""Whether a finalizer's controller is alive, gone or unknown, and what it last said."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finis import kinds, names
from tests.diagnosis.world import FINALIZER, World, added_by, ago

POD = "bucket-operator-6d9f7c5b8-x2x4q"


def lease(renewed, holder=f"{POD}_1", writer="bucket-operator", name="1a2b.example.com", slow=0):
    spec = {"holderIdentity": holder, "renewTime": ago(renewed), "leaseDurationSeconds": 15}
    meta = {"managedFields": [{"manager": writer, "time": ago(renewed - slow)}]}
    return lambda w: w.add(kinds.Lease, name, namespace="system", meta=meta, spec=spec)


def deployment(name="bucket-operator", *, replicas=1, ready=0, image="app", namespace="system"):
    template = {"spec": {"containers": [{"name": "main", "image": f"example.com/{image}:1"}]}}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    status = {"readyReplicas": ready}
    return lambda w: w.add(kinds.Deployment, name, namespace=namespace, spec=spec, status=status)


def event(when, reporter="bucket-operator", **fields):
    fields = {"lastTimestamp": ago(when), "source": {"component": reporter}, **fields}
    return lambda w: w.add(kinds.Event, f"event-{when}", **fields)


def pod(name=POD):
    waiting = {"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "restartCount": 41}
    meta, status = {"labels": {"app": "bucket-operator"}}, {"containerStatuses": [waiting]}
    return lambda w: w.add(kinds.Pod, name, namespace="system", meta=meta, status=status)


def blind(kind):
    return lambda w: w.forbidden.add(kind)


def terminating(namespace):
    return lambda w: w.add(kinds.Namespace, namespace, deleted=600)


def blocker_with(*traces, manager="bucket-operator", **bucket):
    world = World()
    for trace in traces:
        trace(world)
    (blocker,) = world.why(world.bucket(manager, **bucket)).blockers
    return blocker


CASES = {
    "no trace at all": ("unknown", []),
    "holds its Lease from outside the cluster": ("alive", [lease(3, "laptop_1")]),
    "a Lease known by its name": ("alive", [lease(3, "x", "other", "bucket-operator-lock")]),
    "a Lease known by its holder": ("alive", [lease(3, writer="other")]),
    "another controller's Lease": ("unknown", [lease(3, "x", "other", "other.example.com")]),
    "ready, without a Lease": ("alive", [deployment(ready=1)]),
    "ready, under a release's prefix": ("alive", [deployment("prod-bucket-operator", ready=1)]),
    "ready, known by its image": ("alive", [deployment("ops", ready=1, image="bucket-operator")]),
    "only its webhook is ready": ("unknown", [deployment("bucket-operator-webhook", ready=1)]),
    "only its product is ready": ("gone", [lease(900), deployment("bucket", ready=1)]),
    "Lease lapsed, nothing else": ("gone", [lease(900)]),
    "Lease just lapsed, and its Pod is gone": ("gone", [lease(16)]),
    "Lease just lapsed outside the cluster": ("unknown", [lease(16, "laptop_1")]),
    "Lease long lapsed outside the cluster": ("gone", [lease(900, "laptop_1")]),
    "one Lease lapsed, another held": ("alive", [lease(900), lease(3, name="new")]),
    "its domain's Lease is held": ("unknown", [lease(900), lease(3, "x", "y", "b.example.com")]),
    "scaled to zero": ("unknown", [lease(900), deployment(replicas=0)]),
    "crash-looping": ("unknown", [lease(900), deployment(), pod()]),
    "a bare Pod remains": ("unknown", [lease(900), pod()]),
    "reinstalled under a similar name": ("unknown", [lease(900), deployment("bucket-manager")]),
    "its namespace is going": ("gone", [lease(900), deployment(), terminating("system")]),
    "Deployments cannot be read": ("unknown", [lease(900), blind(kinds.Deployment)]),
    "Pods cannot be read": ("unknown", [lease(900), blind(kinds.Pod)]),
    "ready where the user may read": (
        "alive",
        [deployment(ready=1, namespace="shop"), blind(kinds.Deployment)],
    ),
    "spoke a moment ago": ("alive", [event(20)]),
    "spoke a while ago": ("unknown", [event(400)]),
    "spoke before its Lease lapsed": ("gone", [lease(30), event(40)]),
    "spoke after its Lease lapsed": ("unknown", [lease(900), event(400)]),
    "spoke, then was scaled to zero": ("unknown", [event(20), deployment(replicas=0)]),
    "someone else spoke": ("unknown", [event(20, "kubelet")]),
}


@pytest.mark.parametrize("case", CASES)
def test_state(case):
    state, traces = CASES[case]
    blocker = blocker_with(*traces)
    assert blocker.owner[:2] == ("bucket-operator", state), blocker.owner.evidence
    assert any("finis sweep" in remedy.command for remedy in blocker.remedies) == (state != "alive")


@given(st.lists(st.sampled_from([trace for _, traces in CASES.values() for trace in traces])))
def test_no_other_evidence_outweighs_a_held_lease_or_an_existing_deployment(traces):
    assert blocker_with(*traces, lease(1, name="held")).owner.state == "alive"
    assert blocker_with(*traces, deployment(namespace="elsewhere")).owner.state != "gone"


@pytest.mark.parametrize(
    ("wrote", "slow", "state"),
    [(700, 0, "unknown"), (950, 0, "gone"), (700, 250, "gone"), (100, 850, "unknown")],
)
def test_a_write_after_the_lease_lapsed_is_a_doubt_even_if_its_clock_is_slow(wrote, slow, state):
    meta = {"managedFields": added_by("bucket-operator", when=wrote)}
    assert blocker_with(lease(900, slow=slow), meta=meta).owner.state == state


@pytest.mark.parametrize(
    "tool", ["kubectl-patch", "helm", "kustomize-controller", "kube-controller-manager"]
)
def test_tools_are_not_controllers(tool):
    traces = (lease(3, writer=tool), deployment(tool, ready=1))
    owner = blocker_with(*traces, manager=tool).owner
    assert owner[:2] == (None, "unknown")
    assert tool in owner.evidence[0]


@pytest.mark.parametrize(("wrote", "state"), [(20, "alive"), (400, "unknown")])
def test_a_fresh_finis_reason_is_a_sign_of_life(wrote, state):
    meta = {"managedFields": added_by("buckets", when=wrote)}
    assert blocker_with(meta=meta).owner.state == "unknown"
    meta["annotations"] = {f"{names.REASON_ANNOTATION}buckets": '{"reason": "Waiting"}'}
    assert blocker_with(meta=meta).owner.state == state


def test_a_deployer_owns_its_own_finalizers():
    running = deployment("kustomize-controller", ready=1)
    found = blocker_with(running, manager="kustomize-controller", finalizer="finalizers.fluxcd.io")
    assert found.owner.state == "alive"


def test_a_finalizer_from_a_manifest_belongs_to_whoever_keeps_the_status():
    status = {"manager": "bucket-operator", "subresource": "status", "time": ago(9000)}
    meta = {"managedFields": [*added_by("kubectl-create"), status]}
    assert blocker_with(deployment(ready=1), meta=meta).owner[:2] == ("bucket-operator", "alive")


@pytest.mark.parametrize(
    ("state", "traces"),
    [
        ("alive", [lease(3, writer="manager")]),
        ("unknown", [lease(900, writer="manager")]),
        ("unknown", [lease(3, writer="manager", name="1a2b.example.org")]),
        ("unknown", [deployment("manager", ready=1), event(1, "manager")]),
        (
            "unknown",
            [lease(3, writer="manager"), lease(900, writer="manager", name="b.example.com")],
        ),
    ],
)
def test_a_default_name_is_never_gone_and_alive_only_by_its_domain(state, traces):
    assert blocker_with(*traces, manager="manager").owner.state == state


def test_a_hold_names_its_controller():
    found = blocker_with(manager="kubectl", finalizer=f"{names.HOLD_FINALIZER}buckets")
    assert found.owner.manager == "buckets"


def test_evidence_and_remedies_fit_the_workload():
    assert (
        "CrashLoopBackOff after 41 restarts" in blocker_with(deployment(), pod()).owner.evidence[2]
    )
    first, allow, last = blocker_with(deployment(replicas=0)).remedies
    assert "default:buckets.example.com" in allow.command
    assert first.command == "kubectl scale deployments.apps/bucket-operator -n system --replicas=1"
    assert last.command == (
        f"finis sweep buckets.example.com/logs -n shop --finalizer {FINALIZER} --terminating"
    )


def test_said_has_the_finis_reason_then_warnings_then_troubled_conditions():
    reason = json.dumps({"reason": "Blocked", "message": "unlock it"})
    meta = {"uid": "ours", "annotations": {f"{names.REASON_ANNOTATION}buckets": reason}}
    conditions = [
        {"type": "Ready", "status": "True", "reason": "Fine"},
        {"type": "Degraded", "status": "False", "reason": "Fine"},
        {"type": "Synced", "status": "False", "reason": "Denied", "message": "403"},
        {"type": f"{names.REASON_CONDITION}audit", "status": "False", "reason": "Waiting"},
    ]
    about = {"involvedObject": {"uid": "ours"}}
    events = [
        event(500, type="Warning", reason="Failed", message="not empty", **about),
        event(700, type="Normal", reason="Started", **about),
        event(502, type="Warning", reason="OfANamesake", involvedObject={"uid": "theirs"}),
    ]
    said = blocker_with(*events, meta=meta, status={"conditions": conditions}).said
    assert [entry.reason for entry in said] == ["Blocked", "Waiting", "Failed", "Denied"]
    assert said[0] == ("buckets", "Blocked", "unlock it")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["conditions", "type", "message", "reason"]), inner)
    ),
)


@given(JSON, JSON)
def test_a_custom_status_or_a_forged_reason_may_hold_anything(status, reason):
    meta = {"annotations": {f"{names.REASON_ANNOTATION}buckets": json.dumps(reason)}}
    said = blocker_with(status=status, meta=meta).said
    assert all(isinstance(text, str) for entry in said for text in entry)

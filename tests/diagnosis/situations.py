"""Stuck deletions. Each builds itself, and returns the object to ask about and what to expect."""

from typing import NamedTuple

from tests.diagnosis.scene import blocker, owned_by
from tests.support import eventually, new_namespace, unique

CLAIM = "kubernetes.io/pvc-protection"
VOLUME = "kubernetes.io/pv-protection"
FOREGROUND = "foregroundDeletion"

# Those of one wave run side by side. Later waves break what every namespace needs to go.
WAVES = {}


class Expect(NamedTuple):
    """`check` gets the first diagnosis, and `remedy` is which of a blocker's to carry out.

    `at_once` is for how many blockers that is done before asking again.
    """

    target: dict
    blockers: list
    check: object = None
    remedy: int = 0
    at_once: int | None = None
    exists: bool | None = True


def situation(wave=0):
    return lambda build: WAVES.setdefault(wave, []).append(build) or build


def kinds_on_path(diagnosis, index=0):
    return [ref["kind"] for ref in diagnosis["blockers"][index]["path"]]


def terminate(s, until="NamespaceFinalizersRemaining"):
    s.delete(s.namespace)
    s.await_condition(s.namespace, until)
    return s.namespace


def unavailable_api(s):
    s.make("v1", "Service", s.name, meta={"namespace": "default"}, spec={"ports": [{"port": 443}]})
    spec = {
        "group": f"stats.{s.group}",
        "version": "v1",
        "groupPriorityMinimum": 10,
        "versionPriority": 10,
    }
    spec |= {"insecureSkipTLSVerify": True, "service": {"namespace": "default", "name": s.name}}
    service = s.make("apiregistration.k8s.io/v1", "APIService", f"v1.stats.{s.group}", spec=spec)
    s.await_condition(service, "Available", "False")
    return service


@situation()
def namespace_with_a_finalizer_that_nobody_releases(s):
    s.crd("Ledger")
    held = s.custom("Ledger", "books", finalizers=[s.finalizer])
    s.custom("Ledger", "drafts")

    def check(diagnosis):
        assert diagnosis["blockers"][0]["owner"]["state"] == "unknown"

    return Expect(terminate(s), [blocker(held, "finalizer", s.finalizer)], check)


@situation()
def object_left_behind_by_a_namespace_that_was_forced_out(s):
    held = s.held("ledger")
    emptied = {**s.read(terminate(s)), "spec": {"finalizers": []}}
    emptied["metadata"].pop("resourceVersion")
    s.plane.request("PUT", f"{s.path(s.namespace)}/finalize", emptied)
    s.await_gone(s.namespace)
    return Expect(held, [("Namespace", None, s.name, None, "namespace-gone", None)])


@situation()
def foreground_deployment_with_one_held_pod(s):
    deployment = s.deployment("front", replicas=2)
    held, other = s.pods(2)
    s.patch(held, {"metadata": {"finalizers": [s.finalizer]}})
    s.delete(deployment, "Foreground")
    s.await_deleting(held)
    s.await_gone(other)

    def check(diagnosis):
        assert kinds_on_path(diagnosis) == ["ReplicaSet"]

    return Expect(deployment, [blocker(held, "finalizer", s.finalizer)], check)


@situation()
def claim_mounted_by_a_scheduled_pod_and_a_pending_one(s):
    _, claim = s.storage()
    user = s.pod("scheduled", s.node(ready=True), claim=claim)
    s.pod("unscheduled", claim=claim)
    return Expect(s.delete(claim), [blocker(user, "in-use", CLAIM)])


@situation()
def crd_with_held_objects_in_two_namespaces(s):
    crd = s.crd("Stream")
    here = s.custom("Stream", "clicks", finalizers=[s.finalizer])
    there = s.custom("Stream", "views", finalizers=[s.finalizer], namespace=new_namespace(s.plane))
    s.custom("Stream", "free")
    s.delete(crd)
    s.await_deleting(here, there)
    return Expect(crd, [blocker(obj, "finalizer", s.finalizer) for obj in (here, there)])


@situation(wave=2)
def empty_namespace_behind_an_unavailable_api(s):
    service = unavailable_api(s)
    terminate(s, "NamespaceDeletionDiscoveryFailure")
    return Expect(s.namespace, [blocker(service, "api-unavailable")])


@situation(wave=1)
def namespace_with_an_object_that_cannot_be_converted(s):
    crd = s.crd("Permit")
    s.custom("Permit", "old")
    s.break_conversion(crd)
    terminate(s, "NamespaceDeletionContentFailure")
    return Expect(s.namespace, [blocker(crd, "conversion-webhook")])


@situation()
def pod_on_a_node_that_is_not_ready(s):
    node = s.node(ready=False)
    return Expect(s.delete(s.pod("store-0", node)), [blocker(node, "node-unreachable")])


@situation()
def operator_deleted_together_with_its_objects(s):
    s.crd("Vault")
    name = unique("vaults")
    deployment = s.deployment(name)
    (pod,) = s.pods(1)
    vaults = [s.custom("Vault", vault) for vault in ("keys", "papers")]
    for vault in vaults:
        s.patch(vault, {"metadata": {"finalizers": [s.finalizer]}}, manager=name)
    s.lease(name, f"{pod['metadata']['name']}_4c1d", renewed=0, lasts=2)
    terminate(s)
    s.await_gone(deployment)

    def check(diagnosis):
        for found in diagnosis["blockers"]:
            assert (found["owner"]["manager"], found["owner"]["state"]) == (name, "gone")

    return Expect(s.namespace, [blocker(v, "finalizer", s.finalizer) for v in vaults], check)


@situation()
def volume_bound_to_a_living_claim(s):
    volume, claim = s.storage()
    return Expect(s.delete(volume), [blocker(claim, "in-use", VOLUME)])


@situation()
def foreground_owner_with_its_own_finalizer_and_dependents_of_every_sort(s):
    owner, other = s.held("owner"), s.config_map("other")
    blocking = s.held("blocking", ownerReferences=[owned_by(owner)])
    loose = s.held("loose", ownerReferences=[owned_by(owner, block=False)])
    s.held("shared", ownerReferences=[owned_by(owner), owned_by(other)])
    # The collector leaves the references of a deleting object alone, so this one does block.
    early = s.delete(s.held("early", ownerReferences=[owned_by(owner), owned_by(other)]))
    s.delete(owner, "Foreground")
    s.await_deleting(blocking, loose)
    return Expect(owner, [blocker(o, "finalizer", s.finalizer) for o in (owner, blocking, early)])


@situation()
def deep_chain_that_forks_and_ends_in_two_finalizers(s):
    top = link = s.config_map("top")
    for depth in range(12):
        link = s.config_map(f"link-{depth}", ownerReferences=[owned_by(link)])
    sides = [s.config_map(side, ownerReferences=[owned_by(link)]) for side in ("left", "right")]
    names = [s.finalizer, f"{s.group}/second"]
    end = s.config_map("end", ownerReferences=list(map(owned_by, sides)), finalizers=names)
    s.delete(top, "Foreground")
    s.await_deleting(end)

    def check(diagnosis):
        assert len(kinds_on_path(diagnosis)) == 13

    return Expect(top, [blocker(end, "finalizer", name) for name in names], check)


@situation()
def namespace_whose_pod_holds_back_the_rest(s):
    node = s.node(ready=False)
    _, claim = s.storage()
    pods = [s.pod("first", node, claim=claim), s.pod("second", node)]
    later = s.held("later")
    s.delete(claim)
    s.delete(s.namespace)
    s.await_deleting(*pods)
    expected = [blocker(node, "node-unreachable")]
    # Before 1.33, a namespace's Pods do not go first.
    if int(s.plane.request("GET", "/version")["minor"]) < 33:
        s.await_deleting(later)
        expected.append(blocker(later, "finalizer", s.finalizer))
    return Expect(s.namespace, expected)


@situation()
def volume_to_claim_to_pod_to_node(s):
    node = s.node(ready=False)
    volume, claim = s.storage()
    for obj in (s.pod("writer", node, claim=claim), claim, volume):
        s.delete(obj)

    def check(diagnosis):
        assert kinds_on_path(diagnosis) == ["PersistentVolumeClaim", "Pod"]

    return Expect(volume, [blocker(node, "node-unreachable")], check)


@situation()
def held_pod_within_its_grace_period(s):
    pod = s.pod("slow", s.node(ready=True), grace=3600, finalizers=[s.finalizer])
    expected = [blocker(pod, "grace-period"), blocker(pod, "finalizer", s.finalizer)]
    return Expect(s.delete(pod), expected)


@situation()
def job_whose_pod_is_on_a_node_that_is_not_ready(s):
    node = s.node(ready=False)
    pod = {"restartPolicy": "Never", "nodeName": node["metadata"]["name"]}
    pod["containers"] = [{"name": "main", "image": "example.com/main"}]
    job = s.make("batch/v1", "Job", "report", spec={"template": {"spec": pod}})
    (made,) = s.pods(1)
    s.delete(job, "Foreground")
    s.await_deleting(made)
    return Expect(job, [blocker(node, "node-unreachable")])


@situation()
def foreground_pod_and_its_ephemeral_claim_wait_only_for_the_kubelet(s):
    wish = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    volume = {"name": "tmp", "ephemeral": {"volumeClaimTemplate": {"spec": wish}}}
    pod = s.pod("scratch", s.node(ready=True), grace=3600, volumes=[volume])
    claim = {**pod, "kind": "PersistentVolumeClaim"}
    claim["metadata"] = {"name": "scratch-tmp", "namespace": s.name}
    eventually(lambda: s.read(claim))
    s.delete(pod, "Foreground")
    s.await_deleting(claim)
    return Expect(pod, [blocker(pod, "grace-period")])


@situation()
def ring_of_three_owners_below_the_target(s):
    top = s.config_map("top")
    ring = [s.held(name) for name in ("a", "b", "c")]
    # Held, so that all are deleting before the collector can see the ring and open it.
    for member in ring:
        s.delete(member)
    for member, owner in zip(ring, ring[1:] + ring[:1], strict=True):
        above = [owned_by(top)] * (member is ring[0])
        s.patch(member, {"metadata": {"ownerReferences": [owned_by(owner), *above]}})
    for member in (*ring, top):
        s.delete(member, "Foreground")
    for member in ring:
        s.patch(member, {"metadata": {"finalizers": [FOREGROUND]}})
    return Expect(top, [blocker(member, "ownership-cycle", FOREGROUND) for member in ring])


@situation()
def cluster_scoped_dependent_of_a_namespaced_owner(s):
    owner = s.config_map("owner")
    meta = {"ownerReferences": [owned_by(owner)]}
    role = s.make("rbac.authorization.k8s.io/v1", "ClusterRole", s.name, meta=meta)
    events = "/api/v1/namespaces/default/events?fieldSelector=involvedObject.name="
    eventually(lambda: s.plane.request("GET", events + s.name)["items"], "the collector to see it")
    s.delete(owner, "Foreground")
    eventually(lambda: s.diagnose(owner)["blockers"])
    return Expect(owner, [blocker(role, "not-deleting")])


@situation()
def namespace_with_finalizers_of_its_own_in_both_lists(s):
    spec = {"finalizers": ["kubernetes", f"{s.group}/in-spec"]}
    s.plane.request("PUT", f"{s.path(s.namespace)}/finalize", {**s.read(s.namespace), "spec": spec})
    s.patch(s.namespace, {"metadata": {"finalizers": [s.finalizer]}})
    s.delete(s.namespace)
    eventually(lambda: s.read(s.namespace)["spec"]["finalizers"] == spec["finalizers"][1:])
    names = (s.finalizer, spec["finalizers"][1])
    # The remedy for the spec holds a resourceVersion, which the other remedy makes stale.
    expected = [blocker(s.namespace, "finalizer", name) for name in names]
    return Expect(s.namespace, expected, at_once=1)


@situation()
def kubernetes_finalizer_on_a_kind_that_it_does_not_serve(s):
    held = s.config_map("copied", finalizers=[CLAIM])
    return Expect(s.delete(held), [blocker(held, "finalizer", CLAIM)])


@situation()
def controller_scaled_to_zero(s):
    name = unique("janitor")
    deployment = s.deployment(name, replicas=0)
    held = s.config_map("held")
    s.patch(held, {"metadata": {"finalizers": [s.finalizer]}}, manager=name)
    s.lease(name, f"{name}-6d9f7c5b8-x2x4q_4c1d", renewed=-3600)

    def check(diagnosis):
        (found,) = diagnosis["blockers"]
        assert found["owner"]["state"] == "unknown"
        s.paste(found["remedies"][0]["command"])
        assert s.read(deployment)["spec"]["replicas"] == 1

    return Expect(s.delete(held), [blocker(held, "finalizer", s.finalizer)], check, remedy=-1)


@situation(wave=1)
def held_object_that_can_be_read_but_not_written(s):
    crd = s.crd("Licence")
    held = s.delete(s.custom("Licence", "old", finalizers=[s.finalizer]))
    s.break_conversion(crd)
    return Expect(held, [blocker(crd, "conversion-webhook")])


@situation(wave=1)
def held_object_whose_broken_version_nobody_needs(s):
    crd = s.crd("Ticket")
    held = s.delete(s.custom("Ticket", "old", finalizers=[s.finalizer]))
    s.break_conversion(crd, storage="v1")
    return Expect(held, [blocker(held, "finalizer", s.finalizer)])


@situation(wave=3)
def namespace_with_four_causes_at_once(s):
    node, service = s.node(ready=False), unavailable_api(s)
    stranded, held = s.pod("stranded", node), s.pod("held", finalizers=[s.finalizer])
    guarded = s.delete(s.held("guarded"))
    hook = s.webhook("configmaps", "UPDATE")
    s.await_refusal(guarded)
    s.delete(s.namespace)
    s.await_deleting(stranded, held)
    expected = [
        blocker(node, "node-unreachable"),
        blocker(service, "api-unavailable"),
        blocker(held, "finalizer", s.finalizer),
        blocker(hook, "admission-webhook", s.finalizer),
    ]
    return Expect(s.namespace, expected)

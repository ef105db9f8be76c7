"""Which workload releases a finalizer, among products that are built in the usual ways."""

from typing import NamedTuple

import pytest

from finis import kinds
from finis._graph import releasers
from finis._graph.inquiry import Inquiry, each
from finis._graph.needs import needs
from tests.diagnosis.world import FINALIZER, Bucket, World, added_by, ago

OWN = "example.com buckets buckets/status"


class Part(NamedTuple):
    """`rules` are "GROUP RESOURCE…" that it may update, and `lease` is who signs its Lease."""

    name: str
    rules: tuple = ()
    lease: str | None = None
    command: str | None = None
    account: str | None = None
    namespace: str = "system"
    lease_name: str | None = None


def grant(world, part, namespace=None):
    rules = [
        {"apiGroups": [group.replace("core", "")], "resources": resources, "verbs": ["patch"]}
        for group, *resources in map(str.split, part.rules)
    ]
    subject = {"kind": "ServiceAccount", "namespace": part.namespace}
    world.add(kinds.ClusterRole, part.name, rules=rules)
    world.add(
        kinds.RoleBinding if namespace else kinds.ClusterRoleBinding,
        part.name,
        namespace=namespace,
        roleRef={"kind": "ClusterRole", "name": part.name},
        subjects=[{**subject, "name": part.account or part.name}],
    )


def run(world, part, state="ready", **pod):
    container = {"name": "main", "image": "example.org/main:1", "command": [part.command or "sh"]}
    pod = {"serviceAccountName": part.account or part.name, "containers": [container], **pod}
    template = {"metadata": {"labels": {"app": part.name}}, "spec": pod}
    spec = {"replicas": int(state != "zero"), "selector": {}, "template": template}
    if part.lease:
        holder = f"{part.name}-6d9f7c5b8-x2x4q_1"
        world.add(
            kinds.Lease,
            part.lease_name or f"lock-of-{part.name}",
            namespace=part.namespace,
            meta={"managedFields": [{"manager": part.lease}]},
            spec={
                "holderIdentity": holder,
                "renewTime": ago(1 if state == "ready" else 600),
                "leaseDurationSeconds": 15,
            },
        )
    if state == "absent":
        return None
    status = {"readyReplicas": int(state == "ready")}
    return world.add(
        kinds.Deployment, part.name, namespace=part.namespace, spec=spec, status=status
    )


def doomed(world, manager, keeper=None, kind=Bucket, finalizer=FINALIZER):
    status = {"manager": keeper or manager, "subresource": "status", "time": ago(9000)}
    meta = {"finalizers": [finalizer], "managedFields": [*added_by(manager, finalizer), status]}
    return world.add(kind, "logs", deleted=300, meta=meta)


def owner_of(world, obj):
    (blocker,) = world.why(obj).blockers
    return blocker.owner


BYSTANDERS = [
    Part("backup", ("* *",), "backup"),
    Part("controller-manager", ("other.dev widgets",), "manager", "/manager", namespace="widgets"),
    Part("mesh", ("core services services/status", "mesh.dev *"), "controller", namespace="mesh"),
]
# How the object was written, and the parts, of which the first cleans up.
PRODUCTS = {
    "scaffolded, beside a peer that may write the kind": (
        {"manager": "manager"},
        [Part("core", (f"{OWN} buckets/finalizers",), "manager"), Part("peer", (OWN,), "manager")],
    ),
    "a webhook and an adapter share its account": (
        {"manager": "silo"},
        [
            Part("silo-operator", (OWN,), "silo", "/silo"),
            Part("silo-admission", account="silo-operator", command="/silo"),
            Part("silo-metrics-apiserver", account="silo-operator"),
        ],
    ),
    "siblings have the same rights": (
        {"manager": "acme-bucket-controller"},
        [Part(f"{n}-controller", ("example.com *",), f"{n}-controller") for n in ("bucket", "dns")],
    ),
    "a sibling runs the same program": (
        {"manager": "silo"},
        [
            Part("silo", ("example.com *",), "silo"),
            Part("silo-rbac", ("example.com buckets/finalizers",), "silo"),
        ],
    ),
    "a helper has its program and account, and there is no Lease": (
        {"manager": "silo-manager"},
        [
            Part("silo-manager", (OWN,), command="silo-manager", account="silo"),
            Part("silo-installer", command="silo-manager", account="silo"),
        ],
    ),
    "its API server adds the finalizer": (
        {"manager": "silo-server", "keeper": "silo-engine"},
        [Part("silo-engine", (OWN,)), Part("silo-server", ("example.com buckets",))],
    ),
    "an add-on's finalizer on the project's kind": (
        {"manager": "controller", "finalizer": "signer.example.com"},
        [
            Part("signer", (OWN,), "controller", namespace="addon"),
            Part("main", (f"{OWN} buckets/finalizers",), "controller"),
        ],
    ),
    "only its Lease tells it from a sibling": (
        {"manager": "controller"},
        [
            Part("controller", (OWN,), "controller", lease_name="loop.bucket"),
            Part("net-controller", (), "controller", account="controller", lease_name="net.route"),
        ],
    ),
    "a built-in kind that others write too": (
        {"manager": "controller", "kind": kinds.Service, "finalizer": "service.edge.io/resources"},
        [Part("balancer", ("core services services/status", "lb.edge.io *"), "controller")],
    ),
}


@pytest.mark.parametrize("state", ["ready", "crashing", "zero", "absent", "uninstalled"])
@pytest.mark.parametrize("product", PRODUCTS)
def test_it_names_the_cleaner_and_never_what_runs_beside_it(product, state):
    written, (cleaner, *siblings) = PRODUCTS[product]
    world = World()
    installed = [] if state == "uninstalled" else [cleaner, *siblings]
    for part in (*BYSTANDERS, *installed):
        grant(world, part)
        run(world, part, state if part is cleaner else "ready")
    owner = owner_of(world, doomed(world, **written))
    found = owner.to_json()["workload"]
    assert (found and found["name"]) == (None if state in ("absent", "uninstalled") else cleaner[0])
    assert (owner.state == "alive") == (state == "ready"), owner.evidence
    assert owner.state != "gone" or found is None


@pytest.mark.parametrize("hidden", [kinds.ClusterRoleBinding, kinds.Deployment, kinds.Lease])
def test_it_never_says_that_there_is_none_where_it_may_not_look(hidden):
    world = World()
    world.forbidden.add(hidden)
    assert "workload" not in owner_of(world, doomed(world, "manager")).to_json()


def test_two_that_fit_alike_are_no_answer():
    world = World()
    for part in (Part("left", (OWN,), "manager"), Part("right", (OWN,), "manager")):
        grant(world, part)
        run(world, part)
    owner = owner_of(world, doomed(world, "manager"))
    assert (owner.state, owner.workload, owner.no_workload) == ("unknown", None, False)


def test_a_bare_pod_that_uses_the_account_is_the_workload():
    world = World()
    grant(world, Part("silo", (OWN,)))
    pod = world.add(kinds.Pod, "by-hand", namespace="system", spec={"serviceAccountName": "silo"})
    assert owner_of(world, doomed(world, "silo")).workload == pod.ref


def test_another_teams_copy_is_not_this_ones_controller():
    world = World()
    theirs = Part("silo", (OWN,), "silo", namespace="other")
    grant(world, theirs, "other")
    run(world, theirs)
    owner = owner_of(world, doomed(world, "silo"))
    assert (owner.state, owner.no_workload) == ("unknown", True)


def test_another_drivers_sidecar_is_not_this_ones():
    world = World()
    lease = "external-attacher-leader-tape-example-org"
    part = Part("tape", ("core persistentvolumes",), "csi-attacher", lease_name=lease)
    grant(world, part)
    run(world, part)
    for driver, state in (("tape-example-org", "alive"), ("disk-example-org", "unknown")):
        finalizer = f"external-attacher/{driver}"
        meta = {"finalizers": [finalizer], "managedFields": added_by("csi-attacher", finalizer)}
        volume = world.add(kinds.PersistentVolume, driver, deleted=9, meta=meta)
        assert owner_of(world, volume).state == state


def test_a_copy_in_each_namespace_is_weighed_against_its_own_alone(monkeypatch):
    world, weighed, weigh = World(), [], releasers.weigh
    monkeypatch.setattr(releasers, "weigh", lambda *given: weighed.append(0) or weigh(*given))
    teams = [f"team-{number}" for number in range(40)]
    for team in teams:
        part = Part("bucket-operator", (OWN,), "bucket-operator", namespace=team)
        grant(world, part, team)
        run(world, part)
    held = [world.bucket(name=f"b{n}", namespace=team) for team in teams for n in range(5)]
    found = world.settle(
        lambda evidence: each(lambda o: releasers.releaser(Inquiry(evidence), o, FINALIZER), held)
    )
    assert [one.workload.namespace for one in found] == [obj.namespace for obj in held]
    assert len(weighed) == len(teams)


def test_a_workload_needs_its_account_roles_secrets_and_webhooks():
    world, part = World(), Part("silo", (OWN,))
    grant(world, part)
    grant(world, Part("other", (OWN,)))
    workload = run(world, part, volumes=[{"name": "keys", "secret": {"secretName": "login"}}])
    for name in ("silo", "other"):
        world.add(kinds.Service, name, namespace="system", spec={"selector": {"app": name}})
        hook = {"name": "check", "clientConfig": {"service": {"namespace": "system", "name": name}}}
        world.add(kinds.ValidatingWebhookConfiguration, name, webhooks=[hook])
    found = world.settle(lambda evidence: needs(Inquiry(evidence), workload))
    assert sorted(map(str, found)) == [
        "ClusterRole silo",
        "ClusterRoleBinding silo",
        "Secret system/login",
        "Service system/silo",
        "ServiceAccount system/silo",
        "ValidatingWebhookConfiguration silo",
    ]

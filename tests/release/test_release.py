"""`finis release` against the garbage collector and the namespace controller."""

import pytest

from finis.controllers.release import ARANGODB
from finis.names import RELEASE_FINALIZER
from tests.support import (
    eventually,
    get,
    install_crd,
    start_finis,
)
from tests.support import run_finis as run
from tests.sweep.scene import OTHER, Scene, finalizers_at, owned_by

DRAIN = "example.com/drain"
POD = {"spec": {"containers": [{"name": "c", "image": "none"}]}}
# With no kubelet, a Pod that is bound to a node ends only by force.
BOUND = {"spec": {**POD["spec"], "nodeName": "release-node", "terminationGracePeriodSeconds": 3600}}
CLAIM = {"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}}}
RULE = ("cm", "--child", "secrets", "--finalizer", DRAIN, "--match-label", "parent")
FORCE = (*RULE, "--force-delete", "pods")


@pytest.fixture(scope="module")
def node(control_plane):
    """Kubernetes would force-delete the Pods of a Node that does not exist."""
    if not get(control_plane, "/api/v1/nodes/release-node"):
        control_plane.request("POST", "/api/v1/nodes", {"metadata": {"name": "release-node"}})


@pytest.fixture
def scene(control_plane, namespace, node):
    return Scene(control_plane, namespace)


def release(scene, kubeconfig, *flags, **options):
    return start_finis("release", *flags, "-n", scene.namespace, kubeconfig=kubeconfig, **options)


def held_parent(scene, name):
    parent = scene.add(name)
    eventually(lambda: scene.held(name) == [RELEASE_FINALIZER])
    return parent


def secret(scene, name, *finalizers, owner=None, label=None):
    references = owned_by(owner, controller=True, blockOwnerDeletion=True) if owner else []
    labels = {"parent": label} if label else {}
    return scene.add(name, *finalizers, plural="secrets", ownerReferences=references, labels=labels)


def pod(scene, name, *finalizers, owner, body=BOUND):
    references = owned_by(owner, controller=True, blockOwnerDeletion=True)
    metadata = {"ownerReferences": references, "labels": {"parent": owner["metadata"]["name"]}}
    return scene.add(name, *finalizers, plural="pods", body=body, **metadata)


def delete(scene, name, policy):
    scene.plane.request("DELETE", scene.path(name), {"propagationPolicy": policy})


@pytest.mark.parametrize("policy", ["Background", "Foreground", "Orphan"])
def test_cascade_with_a_late_child_and_a_kill(policy, scene, proxy):
    with release(scene, proxy.kubeconfig, *FORCE) as first:
        parent, sibling = held_parent(scene, "db"), held_parent(scene, "other")
        secret(scene, "owned", DRAIN, owner=parent)
        secret(scene, "both", DRAIN, owner=parent, label="db")
        secret(scene, "labelled", OTHER, DRAIN, label="db")
        secret(scene, "siblings", DRAIN, owner=sibling, label="other")
        secret(scene, "mislabelled", DRAIN, owner=sibling, label="db")
        pod(scene, "member", DRAIN, owner=parent)
        pod(scene, "neighbour", DRAIN, owner=sibling)
        with proxy.pause(times=None, verb="patch", resource="pods") as stopped:
            delete(scene, "db", policy)
            eventually(lambda: stopped.hits)
            first.kill()
            stopped.drop()
    assert scene.held("labelled", "secrets") == [OTHER]
    assert scene.held("member", "pods") == [DRAIN]
    assert RELEASE_FINALIZER in scene.held("db")

    # No watch tells of the late child, and the pass under way has listed its kind already.
    with (
        proxy.hold_watches(resource="secrets"),
        proxy.pause(verb="patch", resource="pods") as mid_pass,
        release(scene, proxy.kubeconfig, *FORCE) as second,
    ):
        eventually(lambda: mid_pass.hits)
        secret(scene, "late", DRAIN, label="db")
        mid_pass.release()
        eventually(lambda: scene.held("db") is None)
        assert scene.held("late", "secrets") == []
        assert second.terminate() == 0

    if policy == "Orphan":
        assert [scene.held(name, "secrets") for name in ("owned", "both")] == [[DRAIN], []]
        assert "deletionTimestamp" not in get(scene.plane, scene.path("member", "pods"))["metadata"]
        assert proxy.count(verb="delete") == 0
    else:
        assert scene.held("member", "pods") is None
        eventually(
            lambda: [scene.held(name, "secrets") for name in ("owned", "both")] == [None] * 2
        )
    assert [scene.held(name, "secrets") for name in ("siblings", "mislabelled")] == [[DRAIN]] * 2
    assert (scene.held("neighbour", "pods"), scene.held("other")) == ([DRAIN], [RELEASE_FINALIZER])


def test_a_child_of_two_parents_is_released_with_the_last(scene, kubeconfig):
    with release(scene, kubeconfig, *RULE):
        first, last = held_parent(scene, "first"), held_parent(scene, "last")
        owners = owned_by(first) + owned_by(last)
        scene.add("shared", DRAIN, plural="secrets", ownerReferences=owners)
        delete(scene, "first", "Background")
        eventually(lambda: scene.held("first") is None)
        assert scene.held("shared", "secrets") == [DRAIN]
        delete(scene, "last", "Background")
        eventually(lambda: scene.held("shared", "secrets") is None)


def test_namespace_deletion_with_a_late_finalizer_and_a_kill(scene, proxy, control_plane):
    path = f"/api/v1/namespaces/{scene.namespace}"
    with release(scene, proxy.kubeconfig, *FORCE) as first:
        parent = held_parent(scene, "db")
        secret(scene, "owned", DRAIN, owner=parent)
        secret(scene, "late", label="db")
        pod(scene, "member", DRAIN, owner=parent)
        with proxy.pause(times=None, verb="patch", resource="pods") as stopped:
            control_plane.request("DELETE", path)
            eventually(lambda: stopped.hits)
            first.kill()
            stopped.drop()
    # Nothing can be created there any more, but what exists can still gain a finalizer.
    scene.set("late", DRAIN, plural="secrets")
    with release(scene, proxy.kubeconfig, *FORCE):
        eventually(lambda: get(control_plane, path) is None)


def test_a_child_made_after_the_parent_was_let_go_does_not_block_it(scene, kubeconfig):
    with release(scene, kubeconfig, *RULE):
        parent = held_parent(scene, "db")
        secret(scene, "slow", OTHER, owner=parent)
        delete(scene, "db", "Foreground")
        eventually(lambda: scene.held("db") == ["foregroundDeletion"])
        secret(scene, "late", DRAIN, owner=parent)
        eventually(lambda: not scene.held("late", "secrets"))
        assert scene.held("slow", "secrets") == [OTHER]
        scene.set("slow", plural="secrets")
        eventually(lambda: scene.held("db") is None)


def test_a_failing_child_holds_the_parent_but_not_the_others(scene, proxy):
    own = {"POD_NAMESPACE": scene.namespace}
    with release(scene, proxy.kubeconfig, *RULE, env=own) as running:
        parent = held_parent(scene, "db")
        running.wait_for("install the controller in another")
        for name in "abc":
            secret(scene, name, DRAIN, owner=parent)
        with proxy.fail(403, times=None, verb="patch", name="a") as refusing:
            scene.delete("db")
            eventually(lambda: refusing.hits >= 3)
            assert [scene.held(name, "secrets") for name in "abc"] == [[DRAIN], [], []]
            notes = get(scene.plane, scene.path("db"))["metadata"]["annotations"]
            assert f"Secret {scene.namespace}/a" in notes["reason.finis.dev/finis-release"]
            assert [name for name, _ in scene.events("ReleaseFailed")] == ["db"]
        with proxy.fail(403, times=None, verb="list", resource="secrets") as blind:
            eventually(lambda: blind.hits >= 1 and scene.events("ReleaseFailed")[1:])
            assert scene.held("db") == [RELEASE_FINALIZER]
        eventually(lambda: scene.held("db") is None)


def test_a_rule_that_succeeds_leaves_the_reason_of_one_that_fails(scene, proxy, kubeconfig):
    second = ("cm", "--child", "secrets", "--finalizer", OTHER, "--parent-finalizer", "a.test/b")
    with release(scene, proxy.kubeconfig, *RULE):
        parent = held_parent(scene, "db")
        secret(scene, "a", DRAIN, owner=parent)
        scene.set("db", RELEASE_FINALIZER, "a.test/b")
        with proxy.fail(403, times=None, verb="patch", name="a"):
            scene.delete("db")
            eventually(lambda: get(scene.plane, scene.path("db"))["metadata"].get("annotations"))
            with proxy.cut(), release(scene, kubeconfig, *second):
                eventually(lambda: scene.held("db") == [RELEASE_FINALIZER])
                assert get(scene.plane, scene.path("db"))["metadata"].get("annotations")


def test_a_pod_with_another_owner_is_not_force_deleted(scene, kubeconfig):
    with release(scene, kubeconfig, *FORCE):
        parent, other = held_parent(scene, "db"), held_parent(scene, "other")
        owners = [*owned_by(parent), *owned_by(other, controller=True)]
        scene.add("shared", plural="pods", body=BOUND, ownerReferences=owners)
        scene.delete("db")
        eventually(lambda: scene.held("db") is None)
    assert "deletionTimestamp" not in get(scene.plane, scene.path("shared", "pods"))["metadata"]


def test_a_labelled_child_may_be_controlled_by_a_descendant_but_not_a_stranger(scene, kubeconfig):
    with release(scene, kubeconfig, *FORCE):
        parent = held_parent(scene, "db")
        between = scene.add("between", plural="serviceaccounts", ownerReferences=owned_by(parent))
        stranger = scene.add("stranger", plural="serviceaccounts")
        secret(scene, "grandchild", DRAIN, OTHER, owner=between, label="db")
        secret(scene, "foreign", DRAIN, owner=stranger, label="db")
        scene.add("unowned", DRAIN, plural="pods", body=POD, labels={"parent": "db"})
        scene.delete("db")
        eventually(lambda: scene.held("db") is None)
    assert scene.held("grandchild", "secrets") == [OTHER]
    assert scene.held("foreign", "secrets") == [DRAIN]
    assert scene.held("unowned", "pods") == []


def test_a_labelled_child_whose_controller_went_first_is_released(scene, kubeconfig):
    with release(scene, kubeconfig, *RULE):
        parent = held_parent(scene, "db")
        for name in ("gone", "replaced"):
            between = scene.add(name, plural="serviceaccounts", ownerReferences=owned_by(parent))
            secret(scene, name, DRAIN, owner=between, label="db")
            scene.delete(name, "serviceaccounts")
        scene.add("replaced", plural="serviceaccounts")
        # What an earlier parent of that name left is not this one's.
        earlier = {**parent, "metadata": {"name": "db", "uid": "earlier"}}
        references = owned_by(earlier, controller=True)
        left = scene.add("left", OTHER, plural="serviceaccounts", ownerReferences=references)
        secret(scene, "left", DRAIN, owner=left, label="db")
        scene.delete("db")
        eventually(lambda: scene.held("db") is None)
    assert not scene.held("gone", "secrets") and not scene.held("replaced", "secrets")
    assert scene.held("left", "secrets") == [DRAIN]


def test_a_child_orphaned_while_its_delete_travels_survives(scene, proxy):
    with release(scene, proxy.kubeconfig, *FORCE):
        pod(scene, "member", owner=held_parent(scene, "db"), body=POD)
        with proxy.pause(verb="delete") as travelling:
            delete(scene, "db", "Background")
            eventually(lambda: travelling.hits)
            delete(scene, "db", "Orphan")
            eventually(lambda: scene.held("db") == [RELEASE_FINALIZER])
        eventually(lambda: scene.held("db") is None)
    assert scene.held("member", "pods") == []


def test_a_stale_cache_of_an_earlier_namespace_releases_nothing(scene, proxy, control_plane):
    path = f"/api/v1/namespaces/{scene.namespace}"
    with release(scene, proxy.kubeconfig, *RULE):
        secret(scene, "first", DRAIN, owner=held_parent(scene, "db"))
        control_plane.request("PATCH", path, {"metadata": {"finalizers": [OTHER]}})
        control_plane.request("DELETE", path)
        eventually(lambda: get(control_plane, path)["spec"] == {})
        with proxy.hold_watches(resource="namespaces"):
            control_plane.request("PATCH", path, {"metadata": {"finalizers": None}})
            eventually(lambda: get(control_plane, path) is None)
            control_plane.request(
                "POST", "/api/v1/namespaces", {"metadata": {"name": scene.namespace}}
            )
            secret(scene, "second", DRAIN, label="db")
            held_parent(scene, "db")
            # A pass on a later parent that ends in a release shows that the first has had its turn.
            secret(scene, "marker", DRAIN, owner=held_parent(scene, "later"))
            scene.delete("later")
            eventually(lambda: scene.held("later") is None)
            assert scene.held("second", "secrets") == [DRAIN]


def test_the_arangodb_preset(scene, kubeconfig, control_plane):
    install_crd(control_plane, "database.arangodb.com/v1", "ArangoDeployment")
    path = scene.path("", "arangodeployments", "/apis/database.arangodb.com/v1")
    manifest = {"apiVersion": "database.arangodb.com/v1", "kind": "ArangoDeployment"}
    labels = {"app": "arangodb", "arango_deployment": "db"}
    claims, exists = "persistentvolumeclaims", "pvc.database.arangodb.com/member-exists"
    with release(scene, kubeconfig, "--preset", "arangodb"):
        parent = control_plane.request("POST", path, {**manifest, "metadata": {"name": "db"}})
        eventually(
            lambda: (
                finalizers_at(control_plane, f"{path}/db")
                == ["database.arangodb.com/remove-child-finalizers"]
            )
        )
        mine = {"labels": labels, "ownerReferences": owned_by(parent, controller=True)}
        scene.add("agent", *ARANGODB.finalizers, plural="pods", body=BOUND, **mine)
        scene.add("plain", plural="pods", body=BOUND, **mine)
        scene.add("data", exists, plural=claims, body=CLAIM, labels=labels)
        scene.add("foreign", exists, plural=claims, body=CLAIM, labels=labels | {"app": "x"})
        control_plane.request("DELETE", f"{path}/db")
        eventually(lambda: get(control_plane, f"{path}/db") is None)
    assert len(ARANGODB.finalizers) == 8
    assert "gateway.database.arangodb.com/tls-keyfile" in ARANGODB.finalizers
    assert (scene.held("agent", "pods"), scene.held("plain", "pods")) == (None, None)
    assert scene.held("data", claims) == ["kubernetes.io/pvc-protection"]
    assert exists in scene.held("foreign", claims)


@pytest.mark.parametrize(
    ("flags", "code", "said"),
    [
        ("cm --child pods", 2, "give PARENT_TYPE"),
        ("cm --preset arangodb", 2, "give it alone"),
        ("cm/a --child pods --finalizer a.io/b", 2, "give a TYPE"),
        ("cm --child pvc --finalizer kubernetes.io/pvc-protection", 2, "Kubernetes' own"),
        ("cm --child pods --finalizer a.io/b --match-label app=db", 2, "the key alone"),
        ("cm --child podz --finalizer a.io/b", 1, "podz"),
        ("cm --child pv --finalizer a.io/b", 1, "cannot be children"),
        ("nodes --child pods --finalizer a.io/b", 1, "run for all namespaces"),
    ],
)
def test_refusals(flags, code, said, kubeconfig):
    done = run("release", *flags.split(), "-n", "absent", kubeconfig=kubeconfig)
    assert (done.returncode, said in done.stderr) == (code, True), done.stderr

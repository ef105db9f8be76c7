"""`finis sweep --watch`, and the Admiralty preset."""

import pytest
import yaml

from finis.controllers.sweep._admiralty import finalizer_of
from finis.testing import FaultProxy
from tests.support import (
    create,
    eventually,
    install_crd,
    new_namespace,
    path_of,
    start_finis,
    unique,
    user_with_role,
)
from tests.sweep.scene import OLD, OTHER, Scene, entries, finalizers_at, names

ADMIRALTY = "multicluster.admiralty.io/v1alpha1"
GONE = "multicluster.admiralty.io/gone"


@pytest.fixture
def targets(control_plane):
    """Makes a Target, or a ClusterTarget, and gives its path and its finalizer."""
    install_crd(control_plane, ADMIRALTY, "Target")
    install_crd(control_plane, ADMIRALTY, "ClusterTarget", namespaced=False)
    paths = []

    def add(namespace=None):
        kind, name = "Target" if namespace else "ClusterTarget", unique("cluster")
        target = {"apiVersion": ADMIRALTY, "kind": kind, "metadata": {"name": name}}
        paths.append(path_of(control_plane, create(control_plane, target, namespace)))
        return paths[-1], finalizer_of(namespace, name)

    yield add
    for path in paths:
        if finalizers_at(control_plane, path) is not None:
            control_plane.request("DELETE", path)


def test_watch_follows_every_kind_by_metadata_alone(scene, proxy, journal, control_plane, cli):
    elsewhere = Scene(control_plane, new_namespace(control_plane))
    elsewhere.add("a", OLD)
    own = "kubernetes.io/pvc-protection"
    flags = ("--finalizer", OLD, "--finalizer", "*-protection", "--watch", "--journal", journal)
    assert "--yes" in cli("sweep", "cm", *flags, code=2, kubeconfig=proxy.kubeconfig).stderr
    scene.add("before", OLD, OTHER)
    # A Lease would be watched whole.
    with start_finis(
        "sweep", *flags, "--yes", "--no-lease", kubeconfig=proxy.kubeconfig
    ) as watching:
        eventually(lambda: scene.held("before") == [OTHER])
        scene.add("token", OLD, own, plural="secrets")
        eventually(lambda: scene.held("token", "secrets") == [own])
        watching.wait_for(f"Kubernetes itself releases {own}")

        kind = install_crd(control_plane, f"{unique('late')}.example.com/v1", "Late")
        metadata = {"name": "late", "finalizers": [OLD]}
        late = {"apiVersion": kind.api_version, "kind": "Late", "metadata": metadata}
        path = path_of(control_plane, create(control_plane, late, scene.namespace))
        eventually(lambda: finalizers_at(control_plane, path) == [])

        with proxy.fail(403, times=None, verb="patch") as refusing:
            scene.add("retried", OLD)
            eventually(lambda: refusing.hits >= 3)
        eventually(lambda: scene.held("retried") == [])
        assert watching.terminate() == 0
    assert elsewhere.held("a") == [OLD]
    assert names(entries(journal)) == ["before", "late", "retried", "token"]
    reads = proxy.requests(verb="watch") + proxy.requests(verb="read", resource="secrets")
    assert reads
    assert all("PartialObjectMetadata" in request.headers["Accept"] for request in reads)


def test_watch_with_dry_run_only_logs(scene, proxy):
    scene.add("a", OLD)
    flags = ("cm", "--finalizer", OLD, "--watch", "--dry-run")
    with start_finis("sweep", *flags, kubeconfig=proxy.kubeconfig) as watching:
        watching.wait_for(f"ConfigMap {scene.namespace}/a: would remove {OLD}")
    assert proxy.count(verb="write") == 0


def test_admiralty_once(scene, targets, cli, proxy):
    sweep = ("sweep", "--preset", "admiralty", "--yes")
    scene.add("a", GONE, OTHER)
    refused = cli(*sweep, code=2, kubeconfig=proxy.kubeconfig)
    assert "there is no Target or ClusterTarget" in refused.stderr
    assert scene.held("a") == [GONE, OTHER]
    cli(*sweep, "--unsafe", kubeconfig=proxy.kubeconfig)
    assert scene.held("a") == [OTHER]

    known = [targets("default")[1], targets()[1]]
    scene.add("b", GONE, *known, plural="secrets")
    scene.add("c", GONE, plural="serviceaccounts")
    with proxy.fail(403, times=None, resource="clustertargets"):
        failed = cli(*sweep, "--unsafe", code=1, kubeconfig=proxy.kubeconfig)
    assert "so all stay" in failed.stderr
    assert scene.held("b", "secrets") == [GONE, *known]
    cli(*sweep, kubeconfig=proxy.kubeconfig)
    assert (scene.held("b", "secrets"), scene.held("c", "serviceaccounts")) == (known, [GONE])


@pytest.fixture
def least_privileged(cli, control_plane, namespace, tmp_path):
    """A proxy for a user who has just the rules that the preset's Loop declares."""
    source = tmp_path / "sweeper.py"
    source.write_text("from finis.controllers.sweep import *\nsweeper = loop(ADMIRALTY)\n")
    documents = yaml.safe_load_all(cli("manifests", source).stdout)
    [rules] = [each["rules"] for each in documents if each["kind"] == "ClusterRole"]
    assert "*" not in str(rules)
    with FaultProxy(user_with_role(control_plane, None, *rules), namespace=namespace) as proxy:
        yield proxy


def test_admiralty_watch_follows_the_targets(scene, targets, least_privileged, journal):
    proxy = least_privileged
    (first_path, first), (last_path, last) = targets(scene.namespace), targets()
    scene.add("a", first, last, GONE)
    flags = ("--preset", "admiralty", "--watch", "--yes", "--journal", journal)
    with start_finis("sweep", *flags, kubeconfig=proxy.kubeconfig) as watching:
        eventually(lambda: scene.held("a") == [first, last])
        # No watch tells of this target: only reading the list again can save its finalizer.
        with proxy.hold_watches(resource="targets"):
            new_path, new = targets(scene.namespace)
            scene.add("b", new, GONE)
            eventually(lambda: GONE not in scene.held("b"))
            assert scene.held("b") == [new]
        for path in (first_path, new_path):
            scene.plane.request("DELETE", path)
        eventually(lambda: scene.all_held() == {"a": [last], "b": []})
        scene.plane.request("DELETE", last_path)
        watching.wait_for("the list of finalizers in use is empty")
        assert scene.held("a") == [last]
    assert ("b", f"Removed {GONE}") in scene.events("FinalizerSwept")

"""kubectl's command lines, with kubectl as the oracle."""

import os
import subprocess

import pytest

from finis.cli.root import run
from tests.deletion.scene import POD, config_map, manifest, stream
from tests.support import eventually, get

LINES = [
    "-k DIR -n=NAMESPACE --wait=false",
    "-f DIR/maps.yaml -R -l app=shop",
    "-f DIR/m*.yaml --all --wait=true",
    "cm --field-selector metadata.name=ONE",
    "cm -l =app",
    "cm/ONE --dry-run=server",
    "cm/ONE --dry-run=none --cascade=true --wait=false",
    "cm/absent --ignore-not-found=false",
    "cm/ONE --now --grace-period=3",
    "cm/ONE --force --grace-period=3",
]


@pytest.fixture
def outcome(scene, control_plane, capsys, monkeypatch):
    monkeypatch.setenv("PATH", f"{control_plane.binaries}{os.pathsep}{os.environ['PATH']}")

    def outcome(tool, words):
        place = ["-n", scene.namespace, "--kubeconfig", str(control_plane.kubeconfig)]
        args = ["delete", *words, *place, "-o", "name"]
        if tool == "finis":
            return run(args) == 0, sorted(capsys.readouterr().out.split())
        done = subprocess.run([tool, *args], capture_output=True, text=True)
        return done.returncode == 0, sorted(done.stdout.split())

    return outcome


@pytest.mark.parametrize("line", LINES)
def test_the_same_objects_go(scene, outcome, tmp_path, line):
    results = []
    for tool in ("kubectl", "finis"):
        one, two = (
            config_map(f"{tool}-one", metadata={"labels": {"app": "shop"}}),
            config_map(f"{tool}-two"),
        )
        (tmp_path / "maps.yaml").write_text(f"{stream(one)}\n---\n{stream(two)}")
        (tmp_path / "kustomization.yaml").write_text("resources: [maps.yaml]")
        scene.add_all([one, two])
        words = line.replace("ONE", f"{tool}-one").replace("NAMESPACE", scene.namespace).split()
        succeeded, printed = outcome(tool, [word.replace("DIR", str(tmp_path)) for word in words])
        printed = [name.replace(tool, "") for name in printed]
        results.append((succeeded, printed, scene.is_intact(one), scene.is_intact(two)))
    assert results[0] == results[1]


def test_a_whole_cluster_scoped_type_is_refused_beside_a_namespace(scene, outcome):
    labels = {"labels": {"run": scene.namespace}}
    role = manifest("rbac.authorization.k8s.io/v1", "ClusterRole", scene.namespace, metadata=labels)
    made = scene.add(role), scene.add(config_map("a", metadata=labels))
    assert outcome("finis", ["cm,clusterrole", "-l", f"run={scene.namespace}"]) == (False, [])
    assert all(map(scene.is_intact, made))
    assert outcome("finis", [f"clusterrole/{scene.namespace}"])[0]
    assert scene.now(role) is None


@pytest.mark.parametrize("flags", ["--now", "--grace-period=0", "--grace-period 7", "--force"])
def test_pods_get_the_same_grace(scene, outcome, control_plane, flags):
    accounts = f"/api/v1/namespaces/{scene.namespace}/serviceaccounts/default"
    eventually(lambda: get(control_plane, accounts))
    graces = []
    for tool in ("kubectl", "finis"):
        pod = scene.add(manifest("v1", "Pod", tool, held=True, spec={**POD, "nodeName": "down"}))
        assert outcome(tool, [f"pod/{tool}", "--wait=false", *flags.split()])[0]
        graces.append(scene.now(pod)["metadata"]["deletionGracePeriodSeconds"])
        scene.release(pod)
    assert graces[0] == graces[1]

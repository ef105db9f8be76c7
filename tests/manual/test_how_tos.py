"""The how-tos, followed line by line. Only the names change, and a question is answered."""

import json
import shlex

import pytest

import finis
from finis.cli.root import run
from finis.kinds import ConfigMap
from finis.testing import run_cleanup, run_reconcile, running
from tests.support import create, eventually, get, install_crd, path_of, unique
from tests.support.pages import blocks


@pytest.fixture
def finalizer():
    return f"{unique('storage')}.example.com/storage"


@pytest.fixture
def follow(control_plane, namespace, finalizer, capsys, monkeypatch, tmp_path):
    """Runs a page's commands, and gives what each printed."""
    monkeypatch.setenv("KUBECONFIG", str(control_plane.kubeconfig))
    monkeypatch.chdir(tmp_path)

    def follow(page, block=None, **names):
        texts = blocks(f"docs/{page}.md", "sh")
        said = []
        for line in "".join(texts if block is None else [texts[block]]).splitlines():
            for old, new in {"shop": namespace, "example.com/storage": finalizer, **names}.items():
                line = line.replace(old, new)
            program, *words = shlex.split(line)
            if program == "kubectl":
                said.append(control_plane.kubectl(*words))
                continue
            code = run([*words, "--yes"] if words[0] == "sweep" else words)
            said.append("".join(capsys.readouterr()))
            assert code == 0, said[-1]
        return said

    return follow


def uploads(namespace, finalizer):
    metadata = {"name": "uploads", "namespace": namespace, "finalizers": [finalizer]}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}


def test_a_namespace_will_not_go(follow, control_plane, namespace, finalizer):
    path = path_of(control_plane, create(control_plane, uploads(namespace, finalizer), namespace))
    control_plane.request("DELETE", f"/api/v1/namespaces/{namespace}")
    eventually(lambda: "deletionTimestamp" in get(control_plane, path)["metadata"])
    why, sweep, _ = follow("stuck-namespace")
    assert f"--finalizer {finalizer}" in why
    assert "Removed 1 finalizer" in sweep
    assert get(control_plane, f"/api/v1/namespaces/{namespace}") is None


def test_find_what_will_hang(follow, control_plane, namespace, finalizer):
    create(control_plane, uploads(namespace, finalizer), namespace)
    audit, cost = follow("find-what-will-hang")
    assert finalizer in audit
    assert f"ConfigMap {namespace}/uploads" in cost


@pytest.mark.parametrize("keeping", [False, True])
def test_remove_an_operator(
    keeping, follow, control_plane, kubeconfig, namespace, finalizer, tmp_path
):
    labels = {"matchLabels": {"app": "operator"}}
    pod = {"containers": [{"name": "operator", "image": "example.com/operator"}]}
    template = {"metadata": {"labels": labels["matchLabels"]}, "spec": pod}
    operator = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "operator", "namespace": namespace},
        "spec": {"replicas": 0, "selector": labels, "template": template},
    }
    paths = {}
    for name, manifest in {"operator": operator, "objects": uploads(namespace, finalizer)}.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(manifest))
        paths[name] = path_of(control_plane, create(control_plane, manifest, namespace))
    if keeping:
        assert "Removed 1 finalizer" in follow("remove-an-operator", 1)[1]
    else:
        during_cleanup = []

        def cleanup(obj, ctx):
            during_cleanup.append(get(control_plane, paths["operator"]))
            return finis.DONE

        finalizers = [finis.Finalizer(finalizer, cleanup)]
        controller = finis.Controller("uploads", ConfigMap, finalizers=finalizers, when="never")
        with running(controller, kubeconfig=kubeconfig, namespace=namespace):
            follow("remove-an-operator", 0)
        assert "deletionTimestamp" not in during_cleanup[0]["metadata"]
    assert [get(control_plane, path) for path in paths.values()] == [None, None]


def test_my_handler_does_not_run(follow, control_plane, namespace, finalizer):
    kind = install_crd(control_plane, "how-to.example.com/v1", "Pail")
    annotations = {"finis.dev/paused": "true"}
    metadata = {"name": "logs", "annotations": annotations, "finalizers": [finalizer]}
    create(
        control_plane,
        {"apiVersion": kind.api_version, "kind": "Pail", "metadata": metadata},
        namespace,
    )
    described, why = follow("handler-does-not-run", bucket="pail")
    assert "finis.dev/paused" in described
    assert finalizer in why


def test_the_idempotent_cleanup_runs_twice_and_unreconciled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(*blocks("docs/idempotent-cleanup.md", "python"), names)
    disk = {"apiVersion": "example.com/v1", "kind": "Disk", "metadata": {"name": "a"}}
    assert run_cleanup(names["disks"], disk).done
    first = run_reconcile(names["disks"], disk)
    made = run_reconcile(names["disks"], first.object, first.existing)
    assert len(list(tmp_path.iterdir())) == 1
    for _ in range(2):
        assert run_cleanup(names["disks"], made.object, made.existing).done
        assert not any(tmp_path.iterdir())

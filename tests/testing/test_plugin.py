"""The plugin as a user's project meets it: in a pytest of its own, without pytest-asyncio."""

import re
import shutil
import subprocess
import sys

import pytest

import finis
from finis.testing import ControlPlane, running
from tests.support import ROOT, unique


def run_pytest(folder, source, *arguments):
    (folder / "test_user.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:asyncio", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def test_it_imports_nothing_and_takes_no_name_of_the_users(tmp_path):
    source = """
import sys

def test_light(request):
    assert {name for name in sys.modules if name.startswith(("finis.", "aiohttp"))} == {
        "finis.testing", "finis.testing.plugin"
    }
    public = [name for name in vars(sys.modules["finis.testing.plugin"]).values()
              if type(name).__name__ == "FixtureFunctionDefinition"]
    assert public and all(fixture.name.startswith("finis_") for fixture in public)
"""
    assert "1 passed" in (said := run_pytest(tmp_path, source)), said


def test_the_examples_in_the_docs_pass(tmp_path, own_plane):
    shutil.copy(ROOT / "examples/buckets.py", tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL)
    said = run_pytest(tmp_path, "\n\n".join(blocks), f"--finis-kubeconfig={own_plane.kubeconfig}")
    assert "6 passed" in said, said
    assert own_plane.request("GET", "/apis/example.com/v1/buckets")["items"] == []
    namespaces = own_plane.request("GET", "/api/v1/namespaces")["items"]
    ours = [item for item in namespaces if item["metadata"]["name"].startswith("finis-test-")]
    assert all(item["status"]["phase"] == "Terminating" for item in ours)


def test_a_cluster_that_is_not_ours_serves_all_but_the_plane_fixture(tmp_path, kubeconfig):
    source = """
def test_namespace(finis_kube, finis_namespace):
    assert finis_kube.namespace == finis_namespace != "default"

def test_plane(finis_plane):
    pass
"""
    shutil.copy(kubeconfig, tmp_path / "my cluster")
    said = run_pytest(tmp_path, source, "--finis-kubeconfig=my cluster")
    assert "1 passed, 1 error" in said, said
    assert "finis_kubeconfig works on any cluster" in said


@pytest.mark.parametrize(("given", "expected"), [("", "is empty"), ("absent", "absent")])
def test_a_bad_kubeconfig_is_named_without_a_traceback(tmp_path, given, expected):
    said = run_pytest(tmp_path, "def test(finis_kube): pass", f"--finis-kubeconfig={given}")
    assert "1 error" in said
    assert expected in said
    assert "plugin.py" not in said


def test_a_lifespan_that_fails_is_raised_before_the_block(kubeconfig, namespace):
    def lifespan(kube):
        raise LookupError("no database")

    controller = finis.Controller("failing", finis.kinds.ConfigMap, lifespan=lifespan)
    with (
        pytest.raises(LookupError, match="no database"),
        running(controller, kubeconfig=kubeconfig, namespace=namespace),
    ):
        pytest.fail("the block was entered")


def test_attach_says_that_nothing_runs(tmp_path):
    with pytest.raises(finis.testing.PlaneError, match="finis plane up"):
        ControlPlane._attach(tmp_path)


def test_finis_run_touches_no_cluster_scoped_object_of_anothers(tmp_path, control_plane):
    source = """
import finis, finis.sync
from finis.kinds import ClusterRole
from finis.testing import eventually

def role(name):
    metadata = {"name": name, "labels": {LABEL: "yes"}}
    return {"apiVersion": ClusterRole.api_version, "kind": "ClusterRole", "metadata": metadata}

def test_roles(finis_run, finis_kube, finis_kubeconfig):
    seen = set()
    finalizers = [finis.Finalizer("example.com/role", lambda obj, ctx: finis.DONE)]
    finis_run(finis.Controller("roles", ClusterRole, when=LABEL, finalizers=finalizers,
                               reconcile=lambda obj, ctx: seen.add(obj.name)))
    with finis.sync.connect(finis_kubeconfig) as stranger:
        stranger.create(role(f"{LABEL}-meanwhile"))
    finis_kube.create(role(f"{LABEL}-mine"))
    assert eventually(lambda: seen) == {f"{LABEL}-mine"}
"""
    label, path = unique("role"), "/apis/rbac.authorization.k8s.io/v1/clusterroles"
    control_plane.request("POST", path, {"metadata": {"name": label, "labels": {label: "yes"}}})
    given = f"--finis-kubeconfig={control_plane.kubeconfig}"
    assert "1 passed" in (said := run_pytest(tmp_path, f"LABEL = {label!r}\n{source}", given)), said
    left = [
        x["metadata"]
        for x in control_plane.request("GET", f"{path}?labelSelector={label}")["items"]
    ]
    assert [(x["name"], x.get("finalizers")) for x in left] == [
        (label, None),
        (f"{label}-meanwhile", None),
    ]

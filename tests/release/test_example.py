from finis.names import RELEASE_FINALIZER
from tests.support import ROOT, eventually, get, install_crd, start_finis
from tests.sweep.scene import Scene, finalizers_at


def test_a_database_takes_its_held_members_along(control_plane, namespace, kubeconfig):
    scene = Scene(control_plane, namespace)
    install_crd(control_plane, "example.com/v1", "Database")
    path = scene.path("", "databases", "/apis/example.com/v1")
    database = {"apiVersion": "example.com/v1", "kind": "Database", "metadata": {"name": "db"}}
    with start_finis("run", ROOT / "examples/release.py", "-n", namespace, kubeconfig=kubeconfig):
        control_plane.request("POST", path, database)
        eventually(lambda: scene.held("db-1", "pods") == ["example.com/drain"])
        eventually(lambda: finalizers_at(control_plane, f"{path}/db") == [RELEASE_FINALIZER])
        control_plane.request("DELETE", f"{path}/db")
        eventually(lambda: get(control_plane, f"{path}/db") is None)
        assert get(control_plane, scene.path("", "pods"))["items"] == []

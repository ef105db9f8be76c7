from finis.names import RELEASE_FINALIZER
from tests.support import eventually, get
from tests.sweep.scene import Scene, finalizers_at


def a_databases_life(plane, namespace):
    """What examples/release.py, running for that namespace, must bring about."""
    scene = Scene(plane, namespace)
    path = scene.path("", "databases", "/apis/example.com/v1")
    database = {"apiVersion": "example.com/v1", "kind": "Database", "metadata": {"name": "db"}}
    plane.request("POST", path, database)
    eventually(lambda: scene.held("db-1", "pods") == ["example.com/drain"])
    eventually(lambda: finalizers_at(plane, f"{path}/db") == [RELEASE_FINALIZER])
    plane.request("DELETE", f"{path}/db")
    eventually(lambda: get(plane, f"{path}/db") is None)
    assert get(plane, scene.path("", "pods"))["items"] == []

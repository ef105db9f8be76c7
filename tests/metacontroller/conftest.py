"""These tests run on our CRDs, or on those in the file that FINIS_METACONTROLLER_CRDS names."""

import os
from pathlib import Path

import pytest
import yaml

from finis.controllers.metacontroller import crds
from tests.metacontroller.hooks import Hooks
from tests.metacontroller.rig import API, GROUP, Rig
from tests.support import eventually, get, install_crd, path_of

# Its status keeps one field, so observedGeneration is pruned.
TYPED = {
    "type": "object",
    "properties": {"status": {"type": "object", "properties": {"count": {"type": "integer"}}}},
}


@pytest.fixture(scope="session")
def metacontroller_crds(control_plane):
    other = os.environ.get("FINIS_METACONTROLLER_CRDS")
    definitions = (
        list(filter(None, yaml.safe_load_all(Path(other).read_bytes()))) if other else crds()
    )
    for crd in definitions:
        path = path_of(control_plane, crd)
        if stored := get(control_plane, path):
            control_plane.request("PUT", path, {**stored, "spec": crd["spec"]})
        else:
            control_plane.request("POST", path.rpartition("/")[0], crd)
    for crd in definitions:
        path = f"/apis/{API}/{crd['spec']['names']['plural']}"
        eventually(lambda: get(control_plane, path))  # noqa: B023
    install_crd(control_plane, f"{GROUP}/v1", "Widget")
    install_crd(control_plane, f"{GROUP}/v1", "Part")
    install_crd(control_plane, f"{GROUP}/v1", "Plain", status=False)
    install_crd(control_plane, f"{GROUP}/v1", "Typed", schema=TYPED)
    install_crd(control_plane, f"{GROUP}/v1", "Globe", namespaced=False)
    return definitions


@pytest.fixture
def idle(control_plane, metacontroller_crds, namespace, proxy):
    """A rig whose Metacontroller has yet to be started."""
    with Hooks() as hooks:
        rig = Rig(control_plane, namespace, proxy, hooks)
        yield rig
        rig.close()


@pytest.fixture
def rig(idle):
    idle.start()
    return idle

import pytest

from tests.controller.rig import API, Rig
from tests.support import install_crd

ONLY_PHASE = {
    "type": "object",
    "properties": {
        "spec": {"type": "object", "x-kubernetes-preserve-unknown-fields": True},
        "status": {"type": "object", "properties": {"phase": {"type": "string"}}},
    },
}


@pytest.fixture(scope="session")
def kinds(control_plane):
    install_crd(control_plane, API, "Plain", status=False)
    install_crd(control_plane, API, "Strict", schema=ONLY_PHASE)
    status = ONLY_PHASE["properties"]["status"] | {"x-kubernetes-preserve-unknown-fields": True}
    open_status = ONLY_PHASE | {"properties": ONLY_PHASE["properties"] | {"status": status}}
    install_crd(control_plane, API, "Disk", schema=open_status)
    install_crd(control_plane, API, "Zone", namespaced=False)
    install_crd(control_plane, API, "Widget")


@pytest.fixture
def rig(kinds, kube, proxy):
    return Rig(kube, proxy)


@pytest.fixture
def collector(kinds, control_plane):
    """The garbage collector knows Widgets."""
    install_crd(control_plane, API, "Widget", collected=True)


@pytest.fixture(params=["def", "async def"])
def either(request):
    """Makes a plain function a handler of each style. Both call `ctx` in the same way."""

    def handler(function):
        async def coroutine(obj, ctx):
            return function(obj, ctx)

        return function if request.param == "def" else coroutine

    return handler

import pytest

import finis
from tests.deletion.scene import Scene


@pytest.fixture
def scene(control_plane, namespace):
    return Scene(control_plane, namespace)


@pytest.fixture
async def watched(scene, proxy):
    """A client whose requests the proxy sees."""
    async with finis.connect(proxy.kubeconfig) as client:
        yield client

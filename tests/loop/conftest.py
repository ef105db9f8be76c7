import pytest

from tests.loop.replicas import Replicas


@pytest.fixture
def replicas(control_plane, namespace, tmp_path):
    with Replicas(control_plane, namespace, tmp_path) as replicas:
        yield replicas

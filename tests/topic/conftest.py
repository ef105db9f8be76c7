import pytest

from tests.topic.kubelet import Kubelet
from tests.topic.pubsub import Emulator, LocalPubSub, find_emulator
from tests.topic.site import Site


@pytest.fixture
def google():
    """The local Pub/Sub, which asks for tokens."""
    with LocalPubSub() as server:
        yield server


@pytest.fixture(scope="session")
def emulator():
    """Google's emulator where the machine has it, else the local server in its role."""
    with Emulator() if find_emulator() else LocalPubSub(is_emulator=True) as server:
        yield server


@pytest.fixture
def site(control_plane, namespace, google):
    with Site(control_plane, namespace, google) as place:
        yield place


@pytest.fixture
def kubelet(site, tmp_path):
    with Kubelet(site.plane, site.namespace, tmp_path) as running:
        yield running

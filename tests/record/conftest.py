import pytest

from finis._loop.record import ledger
from tests.record.disks import Disk, Site
from tests.support import install_crd, overtaking


@pytest.fixture(scope="session")
def _disks(control_plane):
    install_crd(control_plane, Disk.api_version, Disk.kind)


@pytest.fixture
def site(_disks, kube, proxy, monkeypatch):
    monkeypatch.setattr(ledger, "TEND_SECONDS", 0.1)
    return Site(kube, proxy)


@pytest.fixture
def gate(control_plane, namespace):
    with overtaking.gate(control_plane, namespace) as made:
        yield made

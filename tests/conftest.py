"""Fixtures for the whole suite. CONTRIBUTING.md describes them."""

import os
import random
import signal

import pytest
from hypothesis import HealthCheck, settings

import finis
from finis.testing import ControlPlane, FaultProxy
from finis.testing._binaries import cache_folder
from tests.support import new_namespace
from tests.support.healing import healed_afterwards

settings.register_profile(
    "finis",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("finis")

AMBIENT = ("KUBE", "GOOGLE_", "GCLOUD_", "CLOUDSDK_", "GCE_", "PUBSUB_", "PG", "XDG_")
TERMINAL = {"NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "COLUMNS", "LINES"}
# The folders that share a worker, and so a control plane, in lanes of about equal length. The rest
# are the last. Fixed lanes make the order of tests on each plane the same in every run.
LANES = [
    {"deletion", "diagnosis"},
    {"controller", "metacontroller", "record"},
    {"loop", "run", "manifests", "topic", "release", "retire", "cli"},
    {"sweep", "protect", "audit", "uninstall", "promises", "manual"},
]


def pytest_addoption(parser):
    parser.addoption("--shuffle", metavar="SEED", help="run modules, and their tests, in any order")


def pytest_configure(config):
    config.addinivalue_line("markers", "plane: needs a control plane, so `make quick` skips it")
    config.addinivalue_line("markers", "alone: breaks the cluster, which is healed afterwards")
    config.addinivalue_line("markers", "long: takes minutes, so `make chaos` runs it")
    # A background job inherits SIGINT as ignored, and would pass that on to what the tests start.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if seed := config.getoption("shuffle"):
        # A module's tests stay together, or each would start the module's own plane again.
        def place(name):
            return random.Random(f"{seed} {name}").random()

        items.sort(key=lambda item: (place(item.nodeid.partition("::")[0]), place(item.nodeid)))
    for item in items:
        if {"control_plane", "finis_kubeconfig", "finis_plane", "own_plane"} & set(
            item.fixturenames
        ):
            item.add_marker(pytest.mark.plane)
        lane = next(
            (n for n, lane in enumerate(LANES) if item.path.parent.name in lane), len(LANES)
        )
        item.add_marker(pytest.mark.xdist_group(f"lane-{lane}"))


@pytest.fixture(scope="session", autouse=True)
def _no_ambient_settings(tmp_path_factory):
    """No test, and no process that one starts, sees the developer's clusters or credentials."""
    cache = cache_folder().parent
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(AMBIENT) or name in TERMINAL or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("XDG_CACHE_HOME", str(cache))
        yield


@pytest.fixture(autouse=True)
def _alone(request):
    # A worker runs one test at a time on a plane of its own, so it is enough to undo the damage.
    if request.node.get_closest_marker("alone"):
        with healed_afterwards(request.getfixturevalue("control_plane")):
            yield
    else:
        yield


@pytest.fixture(scope="session")
def control_plane(finis_plane):
    # The system's CAs take each process a tenth of a second to load, and only the plane's download
    # needs them.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", os.devnull)
        yield finis_plane


@pytest.fixture(scope="module")
def own_plane():
    """A plane for one module, with an audit log, that the module may restart or ruin."""
    with ControlPlane(audit=True) as plane:
        yield plane


@pytest.fixture(scope="session")
def kubeconfig(control_plane):
    return control_plane.kubeconfig


@pytest.fixture
def namespace(control_plane):
    return new_namespace(control_plane)


@pytest.fixture
async def kube(kubeconfig, namespace):
    async with finis.connect(kubeconfig, namespace=namespace) as client:
        yield client


@pytest.fixture
def proxy(kubeconfig, namespace):
    with FaultProxy(kubeconfig, namespace=namespace) as proxy:
        yield proxy

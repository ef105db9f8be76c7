"""The pytest plugin. Every pytest run beside finis loads it, so it imports nothing until asked.

Every name starts with `finis`, and no fixture is async, so that no other plugin is needed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from finis._client.sync import SyncClient
    from finis._run.serve import Runnable
    from finis.testing import ControlPlane, Exploration, FaultProxy


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("finis").addoption(
        "--finis-kubeconfig",
        metavar="FILE",
        help="test against this kubeconfig's cluster instead of starting a control plane",
    )


@pytest.fixture(scope="session")
def finis_plane(pytestconfig: pytest.Config) -> Iterator[ControlPlane]:
    """A control plane for the whole session."""
    from finis.testing import ControlPlane

    with contextlib.ExitStack() as stack, _briefly():
        given = _given(pytestconfig)
        if given and given.name != "kubeconfig":
            pytest.fail(
                f"this test needs a control plane of finis's own, and {given} is not the "
                "kubeconfig that `finis plane up` printed; finis_kubeconfig works on any cluster",
                pytrace=False,
            )
        yield ControlPlane._attach(given.parent) if given else stack.enter_context(ControlPlane())


@pytest.fixture(scope="session")
def finis_kubeconfig(request: pytest.FixtureRequest) -> Path:
    """The kubeconfig of `finis_plane`, or the one given with --finis-kubeconfig."""
    return _given(request.config) or request.getfixturevalue("finis_plane").kubeconfig


@pytest.fixture
def finis_kube(pytestconfig: pytest.Config, finis_kubeconfig: Path) -> Iterator[SyncClient]:
    """A blocking client whose namespace is new, and is deleted after the test."""
    from finis import sync
    from finis.kinds import ServiceAccount
    from finis.testing import eventually
    from finis.testing._made import Made

    metadata = {"generateName": "finis-test-"}
    with _briefly(), sync.connect(finis_kubeconfig) as kube:
        created = kube.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        try:
            kube.namespace = created.name
            Made(created, shared=bool(_given(pytestconfig))).observe(kube._client)
            eventually(
                lambda: kube.list(ServiceAccount), "the account without which Pods are refused"
            )
            yield kube
        finally:
            kube.delete(created)


@pytest.fixture
def finis_namespace(finis_kube: SyncClient) -> str:
    """The name of a new namespace: that of `finis_kube`."""
    return finis_kube.namespace


@pytest.fixture
def finis_proxy(finis_kubeconfig: Path, finis_namespace: str) -> Iterator[FaultProxy]:
    """A fault proxy in front of the cluster."""
    from finis.testing import FaultProxy

    with FaultProxy(finis_kubeconfig, namespace=finis_namespace) as proxy:
        yield proxy


@pytest.fixture
def finis_run(
    request: pytest.FixtureRequest, finis_kubeconfig: Path, finis_kube: SyncClient
) -> Iterator[Callable[..., None]]:
    """`finis_run(controller, ...)` runs controllers in `finis_namespace` until the test ends.

    Then it deletes their objects, and waits for the cleanups before it stops them. If the test also
    asks for `finis_proxy`, they talk through it. Of a cluster-scoped kind they see only what the
    test has made: with --finis-kubeconfig, what it has made through `finis_kube`.
    """
    from finis import Controller
    from finis.testing._made import Made
    from finis.testing._running import running_as

    proxied = "finis_proxy" in request.fixturenames
    kubeconfig = request.getfixturevalue("finis_proxy").kubeconfig if proxied else finis_kubeconfig
    namespace = finis_kube.namespace
    made = finis_kube._client._api.observer
    assert isinstance(made, Made)

    def delete_objects(controller: Controller) -> None:
        for obj in filter(made.has, finis_kube.list(controller.kind, namespace=namespace)):
            with _briefly():
                finis_kube.delete_and_wait(obj, cascade="background", timeout=60)

    with contextlib.ExitStack() as stack:

        def run(*controllers: Runnable) -> None:
            stack.enter_context(running_as(made.confine, controllers, kubeconfig, namespace))
            for controller in controllers:
                if isinstance(controller, Controller):
                    stack.callback(delete_objects, controller)

        yield run


@pytest.fixture
def finis_explore(finis_kubeconfig: Path, finis_namespace: str) -> Callable[..., Exploration]:
    """`finis.testing.explore` in `finis_namespace`, for a test that is not async."""
    import asyncio

    from finis.testing import Counterexample, explore

    def run(*arguments: Any, **options: Any) -> Exploration:
        __tracebackhide__ = True
        options = {"kubeconfig": finis_kubeconfig, "namespace": finis_namespace, **options}
        try:
            return asyncio.run(explore(*arguments, **options))
        except Counterexample as found:
            # The steps are the report; our own frames would only bury them.
            raise found.with_traceback(None) from None

    return run


def _given(config: pytest.Config) -> Path | None:
    given = config.getoption("finis_kubeconfig")
    if given == "":
        # Mostly an unset shell variable, and the user believes that their cluster is under test.
        pytest.fail("--finis-kubeconfig is empty: name a file, or leave it out", pytrace=False)
    return given and config.invocation_params.dir / Path(given).expanduser()


@contextlib.contextmanager
def _briefly() -> Iterator[None]:
    """Our errors say all that there is to say, so they fail a test without a traceback."""
    from finis import Error

    try:
        yield
    except Error as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None

"""The pytest plugin. Every pytest run beside finis loads it, so it imports nothing until asked."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from finis.testing import ControlPlane


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("finis")
    group.addoption(
        "--finis-kubeconfig",
        metavar="FILE",
        help="run against this cluster instead of starting a control plane",
    )


@pytest.fixture(scope="session")
def finis_plane(pytestconfig: pytest.Config) -> Iterator[ControlPlane]:
    """A control plane for the whole session."""
    from finis.testing import ControlPlane

    if given := pytestconfig.getoption("finis_kubeconfig"):
        yield ControlPlane.attach(Path(given).parent)
    else:
        with ControlPlane() as plane:
            yield plane

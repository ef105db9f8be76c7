"""Test operators: a real control plane, a proxy that injects faults, and a crash explorer.

Names are imported on first use, since pytest loads this package in every project that has finis.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from finis.testing._binaries import PlaneError
    from finis.testing._plane import ControlPlane
    from finis.testing._proxy import Fault, FaultProxy
    from finis.testing._requests import Request

__all__ = ["ControlPlane", "Fault", "FaultProxy", "PlaneError", "Request"]

_HOMES = {
    "ControlPlane": "_plane",
    "PlaneError": "_binaries",
    "Fault": "_proxy",
    "FaultProxy": "_proxy",
    "Request": "_requests",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

"""Test operators: a real control plane, a proxy that injects faults, and a crash explorer.

Names are imported on first use, since pytest loads this package in every project that has finis.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from finis.testing._binaries import PlaneError
    from finis.testing._plane import ControlPlane

__all__ = ["ControlPlane", "PlaneError"]

_HOMES = {"ControlPlane": "_plane", "PlaneError": "_binaries"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

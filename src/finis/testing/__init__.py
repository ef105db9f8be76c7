"""Test operators: handlers on plain dicts, a real control plane, faults, and a crash explorer.

Names are imported on first use, since pytest loads this package in every project that has finis.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from finis.testing._binaries import PlaneError
    from finis.testing._explorer import Exploration, explore
    from finis.testing._handlers import Result, run_cleanup, run_reconcile
    from finis.testing._life import Counterexample
    from finis.testing._plane import ControlPlane
    from finis.testing._proxy import Fault, FaultProxy
    from finis.testing._requests import Request
    from finis.testing._running import running
    from finis.testing._waiting import eventually, until

__all__ = [
    "ControlPlane",
    "Counterexample",
    "Exploration",
    "Fault",
    "FaultProxy",
    "PlaneError",
    "Request",
    "Result",
    "eventually",
    "explore",
    "run_cleanup",
    "run_reconcile",
    "running",
    "until",
]

_HOMES = {
    "_binaries": "PlaneError",
    "_explorer": "Exploration explore",
    "_handlers": "Result run_cleanup run_reconcile",
    "_life": "Counterexample",
    "_plane": "ControlPlane",
    "_proxy": "Fault FaultProxy",
    "_requests": "Request",
    "_running": "running",
    "_waiting": "eventually until",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        for home, exports in _HOMES.items():
            if name in exports.split():
                return getattr(import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Removing stale finalizers, once or as a controller, with a plan and a journal."""

from finis.controllers.sweep._admiralty import ADMIRALTY
from finis.controllers.sweep._outcome import Outcome
from finis.controllers.sweep._plan import Plan, Removal, carry_out, plan
from finis.controllers.sweep._restore import restore
from finis.controllers.sweep._rule import Sweep
from finis.controllers.sweep._watch import loop

__all__ = [
    "ADMIRALTY",
    "Outcome",
    "Plan",
    "Removal",
    "Sweep",
    "carry_out",
    "loop",
    "plan",
    "restore",
]

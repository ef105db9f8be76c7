"""A delete's plan, as data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from finis._base.objects import Ref
from finis._base.resource import Unseen
from finis._deletion.rules.cost import Impact


@dataclass(frozen=True, slots=True)
class DeletePlan:
    """What a delete would do, as `Client.plan_delete` and `finis delete --dry-run` give it.

    `waves` are the objects that get a DELETE, by their level in the order. `impact` is the cost.
    `cleanups` has each object and finalizer whose cleanup will run, and `unseen` the kinds that
    could not be read.
    """

    waves: tuple[tuple[Ref, ...], ...]
    impact: tuple[Impact, ...]
    cleanups: tuple[tuple[Ref, str], ...]
    warnings: tuple[str, ...]
    unseen: tuple[Unseen, ...]

    @property
    def needs_consent(self) -> bool:
        """Whether `delete_and_wait` raises `Refused` unless it is given `consent=True`."""
        return any(entry.consent for entry in self.impact)

    def to_json(self) -> dict[str, Any]:
        """The plan as `finis delete --dry-run -o json` prints it."""
        return {
            "waves": [[ref.to_json() for ref in wave] for wave in self.waves],
            "impact": [entry.to_json() for entry in self.impact],
            "cleanups": [{"object": r.to_json(), "finalizer": name} for r, name in self.cleanups],
            "warnings": list(self.warnings),
            "unseen": [entry.to_json() for entry in self.unseen],
        }

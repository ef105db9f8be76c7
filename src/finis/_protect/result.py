"""What `protect` and `unprotect` did, or would do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from finis._graph.protection import Protection


@dataclass(frozen=True, slots=True)
class ProtectionChange:
    """What `protect` or `unprotect` did or, with `dry_run`, would do.

    `changed` are the protections that were made, brought up to date or lifted, and `unchanged`
    those that were already as asked. `policy` says what became of the admission policy.
    """

    changed: tuple[Protection, ...] = ()
    unchanged: tuple[Protection, ...] = ()
    policy: Literal["installed", "removed", "unchanged"] = "unchanged"
    warnings: tuple[str, ...] = ()
    dry_run: bool = False

    def to_json(self) -> dict[str, Any]:
        """The change as `-o json` prints it."""
        return {
            "changed": [entry.to_json() for entry in self.changed],
            "unchanged": [entry.to_json() for entry in self.unchanged],
            "policy": self.policy,
            "warnings": list(self.warnings),
            "dryRun": self.dry_run,
        }

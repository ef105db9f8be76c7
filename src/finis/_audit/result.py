"""What an audit found, as data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from finis._base.objects import Ref
from finis._base.resource import Unseen
from finis._diagnosis.result import Diagnosis, Remedy

Check: TypeAlias = Literal[
    "stuck",
    "finalizer",
    "admission",
    "api-unavailable",
    "conversion-webhook",
    "stored-version",
    "released-volume",
    "owner-reference",
    "protection",
]
Severity: TypeAlias = Literal["error", "warning"]


@dataclass(frozen=True, slots=True)
class Finding:
    """One cause of trouble, with all the objects that it concerns.

    `severity` is "error" where the cluster proves the trouble, and "warning" where it may be meant,
    or be taken care of from outside. `evidence` is what was looked at, and `advice` a fix that no
    command can carry out.
    """

    check: Check
    severity: Severity
    objects: tuple[Ref, ...]
    detail: str
    remedies: tuple[Remedy, ...] = ()
    advice: str = ""
    evidence: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """The finding as `-o json` prints it."""
        return {
            "check": self.check,
            "severity": self.severity,
            "objects": [ref.to_json() for ref in self.objects],
            "detail": self.detail,
            "remedies": [remedy.to_json() for remedy in self.remedies],
            "advice": self.advice,
            "evidence": list(self.evidence),
        }


@dataclass(frozen=True, slots=True)
class Audit:
    """The findings, errors first, and what could not be read. `str()` gives it as plain text.

    `stuck` has the diagnosis of each deletion that is overdue.
    """

    findings: tuple[Finding, ...]
    unseen: tuple[Unseen, ...] = ()
    stuck: tuple[Diagnosis, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """The audit as `-o json` prints it."""
        return {
            "findings": [finding.to_json() for finding in self.findings],
            "unseen": [entry.to_json() for entry in self.unseen],
        }

    def __str__(self) -> str:
        from finis._audit.layout import lay_out  # It imports this module.
        from finis._diagnosis.layout import plain

        return plain(lay_out(self))

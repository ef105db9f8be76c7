"""Why an object is still there, as data."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, NamedTuple, TypeAlias

from finis._base.objects import Ref
from finis._base.resource import Unseen
from finis._diagnosis.command import Command

Cause: TypeAlias = Literal[
    "finalizer",
    "in-use",
    "node-unreachable",
    "grace-period",
    "api-unavailable",
    "conversion-webhook",
    "admission-webhook",
    "ownership-cycle",
    "namespace-gone",
    "not-deleting",
    "disruption-budget",
    "recreated",
    "too-large",
    "stored-version",
    "invalid",
    "unexplained",
]


class FinalizerOwner(NamedTuple):
    """Whose a finalizer is, and whether that controller still runs.

    `manager` is None where nothing names the controller. `state` is "unknown" wherever the
    evidence is thin. `workload` runs the controller. `no_workload` is true if finis looked
    everywhere and no workload may do the job; with neither, it could not tell.
    """

    manager: str | None
    state: Literal["alive", "gone", "unknown"]
    evidence: tuple[str, ...] = ()
    workload: Ref | None = None
    no_workload: bool = False

    def to_json(self) -> dict[str, Any]:
        """A blocker's `owner`, as `finis why -o json` prints it."""
        found: dict[str, Any] = {"manager": self.manager, "state": self.state}
        if self.workload or self.no_workload:
            found["workload"] = self.workload.to_json() if self.workload else None
        return {**found, "evidence": list(self.evidence)}


class Said(NamedTuple):
    """What a controller last reported: in a condition, an Event or a finis reason."""

    source: str
    reason: str
    message: str


@dataclass(frozen=True, slots=True)
class Remedy:
    """A command to paste into a shell: what it is for, and what running it risks.

    A `precaution` does not end the wait. It keeps the remedies after it from destroying data.
    """

    purpose: str
    _command: Command
    risk: str
    precaution: bool = False

    @property
    def command(self) -> str:
        """The command line, quoted for a shell."""
        return self._command.text()

    def to_json(self) -> dict[str, str]:
        """The remedy as `finis why -o json` prints it."""
        return {"command": self.command, "risk": self.risk, "purpose": self.purpose}


@dataclass(frozen=True, slots=True)
class Blocker:
    """A root cause: the thing that a person must act on.

    `path` holds the links between the object asked about and this one, without either. `passing`
    is true where the wait should end without anyone's help. `advice` is a fix that no command
    can carry out.
    """

    object: Ref
    cause: Cause
    finalizer: str | None = None
    path: tuple[Ref, ...] = ()
    detail: str = ""
    owner: FinalizerOwner | None = None
    said: tuple[Said, ...] = ()
    remedies: tuple[Remedy, ...] = ()
    advice: str = ""
    passing: bool = False

    def to_json(self) -> dict[str, Any]:
        """The blocker as `finis why -o json` prints it."""
        return {
            "object": self.object.to_json(),
            "cause": self.cause,
            "finalizer": self.finalizer,
            "path": [ref.to_json() for ref in self.path],
            "detail": self.detail,
            "owner": self.owner.to_json() if self.owner else None,
            "said": [said._asdict() for said in self.said],
            "remedies": [remedy.to_json() for remedy in self.remedies],
            "advice": self.advice,
            "passing": self.passing,
        }


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """What keeps one object from going. `str()` gives it as plain text for people.

    `exists` is None where the object itself could not be read. `age` is how long ago its deletion
    was asked for. `notes` are what else a reader should know, such as what a delete would wait for.
    """

    object: Ref
    deleting: bool
    blockers: tuple[Blocker, ...] = ()
    unseen: tuple[Unseen, ...] = ()
    exists: bool | None = True
    age: timedelta | None = None
    notes: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """The diagnosis as `finis why -o json` prints it."""
        return {
            "object": self.object.to_json(),
            "deleting": self.deleting,
            "blockers": [blocker.to_json() for blocker in self.blockers],
            "unseen": [unseen.to_json() for unseen in self.unseen],
            "exists": self.exists,
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        from finis._diagnosis.layout import explain, plain  # It imports this module.

        return plain(explain(self))


class StuckReport(NamedTuple):
    """The deletions that are overdue, oldest first, and the kinds that could not be looked at."""

    stuck: tuple[Diagnosis, ...]
    unseen: tuple[Unseen, ...]


def awaits_release(finalizer: str | None) -> str:
    """The `detail` of a blocker about which there is no more to say. A report leaves it out."""
    return f"it waits for its controller to release {finalizer}"

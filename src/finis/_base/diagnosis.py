"""Why an object is still there, as data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from finis._base.objects import Ref
from finis._base.resource import Unseen


@dataclass(frozen=True, slots=True)
class Blocker:
    """A root cause: the thing that a person must act on."""

    object: Ref
    cause: str
    finalizer: str | None = None
    path: tuple[Ref, ...] = ()
    detail: str = ""

    def to_json(self) -> dict[str, Any]:
        return {
            "object": self.object.to_json(),
            "cause": self.cause,
            "finalizer": self.finalizer,
            "path": [ref.to_json() for ref in self.path],
            "detail": self.detail,
        }


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """What keeps one object from going."""

    object: Ref
    deleting: bool
    blockers: tuple[Blocker, ...] = ()
    unseen: tuple[Unseen, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {
            "object": self.object.to_json(),
            "deleting": self.deleting,
            "blockers": [blocker.to_json() for blocker in self.blockers],
            "unseen": [unseen.to_json() for unseen in self.unseen],
        }

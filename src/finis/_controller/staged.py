"""What one run of a handler has asked for, to be committed when it ends."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from finis._base.errors import SHORTEST_WAIT, Error
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._base.selectors import Selector
from finis._controller.rules.children import Child
from finis._controller.rules.conditions import Status


class Place(NamedTuple):
    """One name in a cluster."""

    kind: Kind
    namespace: str | None
    name: str

    @classmethod
    def of(cls, obj: Object | Child) -> Place:
        return cls(obj.kind, obj.namespace, obj.name)


class Query(NamedTuple):
    """The objects of a kind in one namespace, or for None in all, that a selector matches."""

    kind: Kind
    namespace: str | None
    selector: Selector


class Event(NamedTuple):
    reason: str
    message: str
    warning: bool


@dataclass(slots=True)
class Staged:
    children: dict[Place, Child] = field(default_factory=dict)
    # Those of them that existed already, and have yet to be compared and repaired.
    unchecked: dict[Place, Child] = field(default_factory=dict)
    # Why the server would not take some of them. The handler went on, and the pass fails.
    failures: list[Error] = field(default_factory=list)
    # None until the handler touches it. `base` is what it started as, or was last saved as.
    status: Status | None = None
    base: Status = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    recheck: float | None = None
    # The UIDs that `hold` named, and the Jobs that `job` still has a use for.
    holds: set[str] = field(default_factory=set)
    jobs: set[Place] = field(default_factory=set)
    reads_last_spec: bool = False
    # A call did not get its answer and the handler went on, so it may not have declared everything.
    partial: bool = False

    def recheck_within(self, seconds: float) -> None:
        seconds = max(SHORTEST_WAIT, seconds)
        self.recheck = seconds if self.recheck is None else min(self.recheck, seconds)

    def undeclared(self, made: Iterable[Object]) -> list[Object]:
        """The children to prune, if this run was a complete reconcile."""
        # Without the version: where `owns` has two of a kind, each child is seen under both.
        kept = {(k.group, k.kind, ns, name) for k, ns, name in (*self.children, *self.jobs)}
        return [
            child
            for child in made
            if (child.kind.group, child.kind.kind, child.namespace, child.name) not in kept
            and not child.deleting
        ]

"""How a Context reaches the cluster without doing I/O.

It asks a `World`, which answers from memory, and raises a `Need` for whatever takes a request.
The runtime meets the need and runs the handler again.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from finis._base.kind import Kind
from finis._base.objects import Object
from finis._base.selectors import Selector
from finis._controller.rules.children import Child
from finis._controller.rules.conditions import Status
from finis._controller.rules.jobs import Run

if TYPE_CHECKING:
    from finis._client.client import Client
    from finis._client.sync import SyncClient


class Place(NamedTuple):
    """One name in a cluster."""

    kind: Kind
    namespace: str | None
    name: str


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
    """What one run of a handler asked for."""

    children: dict[Place, Child] = field(default_factory=dict)
    # None until the handler touches it.
    status: Status | None = None
    events: list[Event] = field(default_factory=list)
    recheck: float | None = None
    # The UIDs that `hold` named, and the Jobs that `job` still has a use for.
    holds: set[str] = field(default_factory=set)
    jobs: set[Place] = field(default_factory=set)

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


class World(Protocol):
    @property
    def kube(self) -> Client: ...

    @property
    def sync_kube(self) -> SyncClient: ...

    def namespaced(self, kind: Kind) -> bool | None:
        """None where the kind is not served."""

    def child(self, place: Place) -> Object | None:
        """Whatever has a child's name. Raises the server's refusal, if this pass met one."""

    def made(self, kind: Kind) -> builtins.list[Object]:
        """The children of a kind that this controller made for this object, as last seen."""

    def confirmed(self, kind: Kind) -> builtins.list[Object]:
        """`made`, but an empty answer is the server's own."""

    def get(self, place: Place, *, metadata_only: bool) -> Object | None: ...

    def list(self, query: Query) -> builtins.list[Object]: ...


class Interrupt(BaseException):
    """Ends a handler. No `Exception`, so that an author's `except Exception` lets it through."""


@dataclass(eq=False)
class Pause(Interrupt):
    """The pass is over until a child changes."""

    reason: str


class Need(Interrupt):
    pass


@dataclass(eq=False)
class Fetch(Need):
    wanted: Place | Query
    metadata_only: bool = False


@dataclass(eq=False)
class Discover(Need):
    """Ask the server whether it serves a kind."""

    kind: Kind


@dataclass(eq=False)
class Confirm(Need):
    """Ask the server for the children of a kind."""

    kind: Kind


@dataclass(eq=False, repr=False)
class Create(Need):
    child: Child


@dataclass(eq=False)
class Delete(Need):
    children: Sequence[Object]
    # Whether each should stay until its own dependents, such as Pods, have ended.
    foreground: bool


@dataclass(eq=False, repr=False)
class Record(Need):
    """Change the values in one of the object's UID-bound annotations."""

    annotation: str
    change: Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(eq=False)
class RecordJob(Need):
    """Store how a Job ended, with what its Pod said."""

    name: str
    run: Run
    job: Object


@dataclass(eq=False)
class Hold(Need):
    target: Object


class SaveStatus(Need):
    pass

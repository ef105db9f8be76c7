"""What is known of a cluster, and how a rule asks for more.

A rule that needs an answer which is not there yet raises `Missing`. The caller fetches it and
decides again, so the rules alone say what is read, to any depth, and do no I/O themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import msgspec

from finis._base.kind import Kind
from finis._base.objects import Object
from finis._base.resource import Resource, Unseen
from finis._graph.fields import trim
from finis._graph.references import references

T = TypeVar("T")
Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class Get:
    """One object, with the fields that `trim` keeps."""

    kind: Kind
    namespace: str | None
    name: str


@dataclass(frozen=True, slots=True)
class Listing:
    """A kind's objects in one namespace, or with None in all.

    With `referrers` it is only those that name another object, and each has its `references`.
    """

    kind: Kind
    namespace: str | None = None
    metadata_only: bool = False
    field_selector: str = ""
    referrers: bool = False

    def keep(self, obj: Object) -> Object | None:
        """What the answer holds of an object as the server sent it."""
        if not self.referrers:
            return trim(obj)
        if found := references(obj):
            return Object.from_dict({**trim(obj).to_dict(), "references": found}, obj.kind)
        return None


class Scan(msgspec.Struct, frozen=True):
    """The metadata of every kind. It may leave out objects that can hold up no deletion."""

    namespace: str | None


class Terminating(msgspec.Struct, frozen=True):
    """The metadata of all that is being deleted in one namespace, as of a moment ago."""

    namespace: str


@dataclass(frozen=True, slots=True)
class DryRun:
    """Would the server accept this write? "release" takes `finalizer` off.

    Objects that pass the same `gates` (webhooks and policies) may share one answer. With
    `uniform`, each of those is called for every such object.
    """

    obj: Object = field(compare=False)
    uid: str
    write: Literal["release", "disown", "delete", "finalize"]
    finalizer: str | None
    gates: tuple[str, ...]
    uniform: bool


Question: TypeAlias = Get | Listing | Scan | Terminating | DryRun


class Answer(NamedTuple):
    """What was found, and what failed. A dry run gives the object as it would be, or the error."""

    objects: Sequence[Object] = ()
    unseen: Sequence[Unseen] = ()

    @property
    def one(self) -> Object | None:
        return self.objects[0] if self.objects else None

    @property
    def failure(self) -> str:
        return self.unseen[0].reason if self.unseen else ""


class Missing(Exception):
    """The decision needs answers to these questions first."""

    def __init__(self, questions: Iterable[Question]) -> None:
        super().__init__()
        self.questions = list(dict.fromkeys(questions))


@dataclass(slots=True)
class Evidence:
    """`served` has each kind's versions by group and kind, the preferred one first.

    `broken` are the API versions that discovery could not read, and `flags` the connection options
    that a remedy has to repeat. An answer never changes once it is there.
    """

    now: datetime
    served: Mapping[tuple[str, str], Sequence[Resource]]
    broken: Sequence[Unseen] = ()
    flags: tuple[str, ...] = ()
    answers: dict[Question, Answer] = field(default_factory=dict)
    first_seen: dict[str, Object] = field(default_factory=dict)
    derived: dict[Hashable, tuple[Any, tuple[Unseen, ...]]] = field(default_factory=dict)

    def versions(self, kind: Kind) -> Sequence[Resource]:
        return self.served.get((kind.group, kind.kind), ())


class Inquiry:
    """One line of reasoning over the evidence. It notes what it needed and could not see."""

    __slots__ = ("evidence", "now", "unseen")

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.now = evidence.now
        self.unseen: dict[Unseen, None] = {}

    def need(self, *questions: Question) -> None:
        """Ask for several answers at once, so that they are fetched side by side."""
        if missing := [q for q in questions if q not in self.evidence.answers]:
            raise Missing(missing)

    def peek(self, question: Question) -> Answer:
        """The answer, where a failure is the caller's to explain."""
        self.need(question)
        return self.evidence.answers[question]

    def ask(self, question: Question) -> Answer:
        answer = self.peek(question)
        self.note_unseen(answer.unseen)
        return answer

    def note_unseen(self, unseen: Iterable[Unseen]) -> None:
        self.unseen.update(dict.fromkeys(unseen))

    def once(self, rule: Callable[..., T], *arguments: Hashable) -> T:
        """`rule(inquiry, *arguments)`, worked out once however many objects depend on it."""
        key = (rule, *arguments)
        if key not in self.evidence.derived:
            inner = Inquiry(self.evidence)
            self.evidence.derived[key] = (rule(inner, *arguments), tuple(inner.unseen))
        value: T
        value, unseen = self.evidence.derived[key]
        self.note_unseen(unseen)
        return value


def each(rule: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
    """`map`, but what all the items lack is asked for together."""
    results = []
    missing: dict[Question, None] = {}
    for item in items:
        try:
            results.append(rule(item))
        except Missing as more:
            missing.update(dict.fromkeys(more.questions))
    if missing:
        raise Missing(missing)
    return results


def visible(
    inquiry: Inquiry, wanted: Sequence[Kind], namespace: str | None
) -> tuple[list[Object], bool]:
    """Those in every namespace and True, or else what can be read of this one and False."""
    answers = each(lambda kind: inquiry.ask(Listing(kind)), wanted)
    whole = not any(answer.unseen for answer in answers)
    if not whole and namespace:
        local = each(lambda kind: inquiry.peek(Listing(kind, namespace)), wanted)
        answers = [near if far.unseen else far for far, near in zip(answers, local, strict=True)]
    return [obj for answer in answers for obj in answer.objects], whole

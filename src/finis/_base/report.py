"""A diagnosis laid out for people, as lines that a terminal can colour."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from finis._base.diagnosis import Diagnosis
from finis._base.text import printable

Role: TypeAlias = Literal["", "headline", "object", "cause", "good", "bad", "quiet", "command"]


class Span(NamedTuple):
    text: str
    role: Role = ""


Line: TypeAlias = list[Span]


def explain(diagnosis: Diagnosis) -> list[Line]:
    state = "is terminating" if diagnosis.deleting else "is not being deleted"
    lines = [[Span(f"{diagnosis.object} {state}.", "headline")]]
    return lines + [[Span(f"  {b.object}  {b.detail}")] for b in diagnosis.blockers]


def plain(lines: Iterable[Line]) -> str:
    return "\n".join("".join(printable(span.text) for span in line) for line in lines)

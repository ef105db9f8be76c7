"""The story of one life of an object: its steps, and the one fault that falls among them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple


class Mishap(Enum):
    CRASH = "the operator crashes, and is restarted"
    LOST_REPLY = "the reply to that write is lost"
    DELETE = "the object is deleted"
    CRASH_AND_DELETE = "the operator crashes, and the object is deleted before its restart"


class Point(NamedTuple):
    """A moment that can be found again in another life. It has no names: they may be random."""

    # How many times the user has acted: created, edited or deleted the object.
    phase: int
    label: str
    occurrence: int


class Fault(NamedTuple):
    point: Point
    mishap: Mishap


@dataclass
class Script:
    fault: Fault | None = None
    struck: bool = False
    deleted: bool = False
    steps: list[str] = field(default_factory=list)
    # What could have happened, at each point that this life came to.
    possible: list[Fault] = field(default_factory=list)
    _phase: int = 0
    _reached: Counter[tuple[int, str]] = field(default_factory=Counter)
    _since_write: set[str] = field(default_factory=set)
    # Whether anything may have happened since the last point. If not, a fault before the next step
    # is the same as one after the last.
    _eventful: bool = False

    def told(self) -> list[str]:
        """The steps, less the rounds that an endless loop repeats at their end."""
        steps = list(self.steps)
        while rounds := [n for n in range(1, len(steps)) if steps[-n:] == steps[-2 * n : -n]]:
            del steps[-rounds[0] :]
        return steps

    def user_acts(self, text: str) -> None:
        self.steps.append(text)
        self._phase += 1
        self._since_write.clear()
        self._eventful = True

    def handler_runs(self) -> None:
        self._eventful = True

    def before(self, label: str) -> Mishap | None:
        return self._point(f"before {label}") if self._eventful else None

    def after_handler(self, label: str, text: str) -> Mishap | None:
        # A handler that waits runs any number of times, which are all the same moment.
        if label in self._since_write:
            self._eventful = False
            return None
        self._since_write.add(label)
        self.steps.append(text)
        return self._point(label)

    def after_write(self, label: str, text: str) -> Mishap | None:
        self._since_write.clear()
        self.steps.append(text)
        return self._point(label, Mishap.LOST_REPLY)

    def _point(self, label: str, *also: Mishap) -> Mishap | None:
        self._eventful = False
        self._reached[self._phase, label] += 1
        point = Point(self._phase, label, self._reached[self._phase, label])
        deletes = () if self.deleted else (Mishap.DELETE, Mishap.CRASH_AND_DELETE)
        self.possible += [Fault(point, mishap) for mishap in (Mishap.CRASH, *also, *deletes)]
        if self.fault is None or self.fault.point != point:
            return None
        self.struck = True
        self._since_write.clear()
        self.steps.append(f"FAULT: {self.fault.mishap.value}")
        return self.fault.mishap

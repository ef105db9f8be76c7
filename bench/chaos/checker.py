"""Judging a finished part, from etcd's record, the proxies' and what exists outside.

The replicas' logs are used for one thing that nothing else can know: when each pass began.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bench.chaos.fleet import Pass
from bench.chaos.plan import DRAIN, FOREIGN
from bench.chaos.record import History, Record, Renewal


class Finding(NamedTuple):
    sort: str
    detail: str


class Tenures:
    """When each replica held a Lease, going by what the server stored."""

    def __init__(self, leases: Iterable[list[Renewal]]) -> None:
        self._spans: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for renewals in leases:
            for this, following in itertools.zip_longest(renewals, renewals[1:]):
                end = min(this.time + this.seconds, following.time if following else math.inf)
                self._spans[this.holder].append((this.time, end))
        for spans in self._spans.values():
            spans.sort()

    def holds(self, replica: str, moment: float) -> bool:
        spans = self._spans[replica]
        index = bisect.bisect(spans, (moment, math.inf))
        return index > 0 and moment < spans[index - 1][1]


@dataclass
class Evidence:
    record: Record
    # The controller's own finalizer, and the objects that the workload made for it.
    finalizer: str
    objects: list[History]
    left_behind: list[History]
    # As the workload has them.
    parents: dict[History, History]
    released: dict[str, int]
    dropped: set[str]
    overdue: list[tuple[History, str]]
    # In order of time.
    passes: list[Pass]
    # Which of an object's children stand in one place, so that it may have one at a time.
    place_of: Callable[[History], str | None]


def check(evidence: Evidence) -> list[Finding]:
    findings = [Finding("stuck", f"{obj} {what}") for obj, what in evidence.overdue]
    for obj in evidence.left_behind:
        if obj.gone:
            why = ", after a DELETE overtook its finalizer" * obj.overtook(evidence.finalizer)
            findings.append(Finding("leak", f"{obj} left something behind{why}"))
    findings += _children(evidence)
    findings += _orphaned_children(evidence)
    findings += _foreign_finalizers(evidence)
    findings += _passes(evidence.passes, Tenures(evidence.record.leases.values()))
    return findings


def _children(evidence: Evidence) -> Iterator[Finding]:
    for obj in evidence.objects:
        places = defaultdict(list)
        for child in evidence.record.children[obj.uid]:
            if child not in evidence.parents and (place := evidence.place_of(child)) is not None:
                places[place].append(child)
        for first, second in (p for each in places.values() for p in itertools.pairwise(each)):
            if second.born < (first.gone or math.inf):
                yield Finding("duplicate", f"{obj} had both {first} and {second}")
            elif first.uid not in evidence.dropped and _was_wanted(obj, first.gone, evidence):
                yield Finding("duplicate", f"{obj} lost {first} for no reason, and got {second}")


def _orphaned_children(evidence: Evidence) -> Iterator[Finding]:
    for obj in evidence.objects:
        closing = evidence.record.namespaces[obj.namespace].ending or math.inf
        for child in evidence.record.children[obj.uid]:
            deleted = child.orphaned and child.ending and child.orphaned < child.ending < closing
            if deleted and child.uid not in evidence.dropped:
                yield Finding("destroyed", f"{child} was deleted after {obj} had orphaned it")


def _was_wanted(obj: History, revision: int, evidence: Evidence) -> bool:
    """Whether neither it nor its namespace was being deleted yet, and it had stayed in scope."""
    ends = (obj.ending, evidence.record.namespaces[obj.namespace].ending, obj.left_scope)
    return all(revision < end for end in ends if end)


def _foreign_finalizers(evidence: Evidence) -> Iterator[Finding]:
    for obj in (*evidence.objects, *evidence.parents):
        for revision in obj.losses(FOREIGN):
            if revision <= evidence.released.get(obj.uid, math.inf):
                yield Finding("foreign", f"{obj} lost {FOREIGN} at {revision}")
    for child, parent in evidence.parents.items():
        ends = (parent.ending, evidence.record.namespaces[parent.namespace].ending)
        for revision in child.losses(DRAIN):
            if all(revision < end for end in ends if end):
                yield Finding(
                    "foreign", f"{child} lost {DRAIN} at {revision}, while {parent} lived"
                )


def _passes(passes: list[Pass], tenures: Tenures) -> Iterator[Finding]:
    last: dict[str, str] = {}
    for began in passes:
        what = f"{began.replica} began a pass on {began.key} at {began.time:.3f}"
        other = last.get(began.key, began.replica)
        if not tenures.holds(began.replica, began.time):
            yield Finding("no-lease", f"{what} without a Lease")
            continue
        if other != began.replica and tenures.holds(other, began.time):
            yield Finding("no-lease", f"{what}, while {other} held the Lease for it")
        last[began.key] = began.replica

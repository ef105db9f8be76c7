"""Judging a finished part, from etcd's record, the proxies' and what exists outside.

The replicas' logs are used for one thing that nothing else can know: when each pass began.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bench.chaos.fleet import Pass, Relist
from bench.chaos.plan import FOREIGN
from bench.chaos.record import History, Record, Renewal
from bench.chaos.targets import DRAIN

# The time that a replica gets to finish a cleanup that only it knows of. Longer than any fault
# that leaves it its Lease.
CLEANUP_SECONDS = 8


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

    def last_renewal(self, replica: str) -> float:
        return self._spans[replica][-1][0] if self._spans[replica] else 0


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
    relists: dict[str, list[Relist]]
    # The replicas that ended before the campaign did.
    ended: set[str]


def check(evidence: Evidence) -> tuple[list[Finding], list[str]]:
    """The findings, and apart from them the leaks that are proved to be the admitted gap."""
    tenures = Tenures(evidence.record.leases.values())
    findings = [Finding("stuck", f"{obj} {what}") for obj, what in evidence.overdue]
    admitted = []
    for obj in evidence.left_behind:
        overtaken = obj.overtook(evidence.finalizer)
        if overtaken and (how := _how_the_event_was_lost(obj, evidence, tenures)):
            admitted.append(f"{obj}: a DELETE overtook its finalizer at {obj.gone}, and {how}")
        elif obj.gone:
            why = ", after a DELETE overtook its finalizer" if overtaken else ""
            findings.append(Finding("leak", f"{obj} left something behind{why}"))
    findings += _children(evidence)
    findings += _foreign_finalizers(evidence)
    findings += _passes(evidence.passes, tenures)
    return findings, admitted


def _how_the_event_was_lost(obj: History, evidence: Evidence, tenures: Tenures) -> str | None:
    assert obj.gone
    objects = evidence.record.objects
    replica = next((p.replica for p in reversed(evidence.passes) if p.uid == obj.uid), None)
    if replica is None:
        return None
    # A watch is in order: whoever has seen an object that was created later has passed the event.
    later = (
        p.time
        for p in evidence.passes
        if p.replica == replica
        and (seen := objects.get(p.uid))
        and seen.kind == obj.kind
        and seen.born > obj.gone
    )
    passed = next(later, math.inf)
    for relist in evidence.relists[replica]:
        if relist.after < obj.gone <= relist.until and relist.time < passed:
            return f"{replica} listed again, from {relist.after} to {relist.until}"
    if replica in evidence.ended and tenures.last_renewal(replica) < passed + CLEANUP_SECONDS:
        return f"{replica} died or handed over"
    return None


def _children(evidence: Evidence) -> Iterator[Finding]:
    for obj in evidence.objects:
        children = [c for c in evidence.record.children[obj.uid] if c not in evidence.parents]
        for first, second in itertools.pairwise(children):
            if second.born < (first.gone or math.inf):
                yield Finding("duplicate", f"{obj} had both {first} and {second}")
            elif first.uid not in evidence.dropped and _was_wanted(obj, first.gone, evidence):
                yield Finding("duplicate", f"{obj} lost {first} for no reason, and got {second}")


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

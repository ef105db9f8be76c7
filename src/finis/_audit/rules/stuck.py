"""Deletions that are stuck now, by root cause."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from datetime import timedelta

from finis._audit.result import Finding
from finis._audit.rules.scope import Scope, namespaces
from finis._base.text import duration
from finis._diagnosis import layout
from finis._diagnosis.result import Blocker, Diagnosis
from finis._diagnosis.rules import remedies, survey
from finis._diagnosis.rules.decide import decide
from finis._graph.inquiry import Inquiry


def diagnoses(inquiry: Inquiry, scope: Scope) -> list[Diagnosis]:
    """What `finis stuck` finds. With a namespace, that includes the Namespace itself."""
    objects = [*scope.census.deleting, *namespaces(inquiry, scope.namespace)]
    found = decide(inquiry.evidence, survey.overdue(inquiry, objects, scope.older_than))
    inquiry.note_unseen(entry for diagnosis in found for entry in diagnosis.unseen)
    return found


def check(inquiry: Inquiry, scope: Scope) -> list[Finding]:
    groups: dict[Hashable, list[tuple[Diagnosis, Blocker]]] = {}
    for diagnosis in inquiry.once(diagnoses, scope):
        for blocker in diagnosis.blockers:
            # A Pod within its grace period is no fault, however long that is.
            if not blocker.passing:
                groups.setdefault(layout.cause_of(blocker), []).append((diagnosis, blocker))
    return [_finding(group) for group in groups.values()]


def _finding(group: Sequence[tuple[Diagnosis, Blocker]]) -> Finding:
    first = group[0][1]
    longest = duration(max(diagnosis.age or timedelta() for diagnosis, _ in group))
    held = [diagnosis.object for diagnosis, _ in group]
    return Finding(
        "stuck",
        "error",
        tuple(dict.fromkeys([*held, *(blocker.object for _, blocker in group)])),
        f"terminating for up to {longest}; {first.object}, {layout.label(first)}: {first.detail}",
        remedies.merged(remedy for _, blocker in group for remedy in blocker.remedies),
        first.advice,
        first.owner.evidence if first.owner else (),
    )

"""Protections that have come apart."""

from __future__ import annotations

from finis._audit.result import Finding
from finis._audit.rules.scope import Scope
from finis._diagnosis.command import Command
from finis._diagnosis.result import Remedy
from finis._diagnosis.rules import remedies
from finis._graph.inquiry import Evidence, Inquiry
from finis._protect.rules.gaps import Gap, gaps


def check(inquiry: Inquiry, scope: Scope) -> list[Finding]:
    return [
        Finding("protection", "error", tuple(gap.objects), gap.detail, _fix(inquiry.evidence, gap))
        for gap in gaps(inquiry, scope.namespace)
    ]


def _fix(evidence: Evidence, gap: Gap) -> tuple[Remedy, ...]:
    if gap.protection is None:
        return ()
    if gap.stale:
        return (remedies.unprotect(evidence, gap.protection),)
    ref = gap.protection.object
    options = (f"--reason={gap.protection.reason}", *evidence.flags)
    command = Command(
        ("finis", "protect"), gap.protection.type, (ref.name,), ref.namespace, options
    )
    return (Remedy("Protect it again", command, "What it guards can no longer be deleted."),)

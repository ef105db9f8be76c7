"""Live objects whose finalizer nobody would release."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from finis._audit.result import Finding, Severity
from finis._audit.rules.census import Holders
from finis._audit.rules.scope import Scope, namespaces
from finis._base import builtin
from finis._base.groups import is_custom
from finis._base.objects import Object
from finis._diagnosis.result import Remedy
from finis._diagnosis.rules import foreign, owner, remedies, waits
from finis._graph.fields import dig
from finis._graph.inquiry import Inquiry, each

# Beyond this many names, a command gives the type alone.
_NAMED = 5


class _Trouble(NamedTuple):
    holders: Holders
    verdict: owner.Verdict
    severity: Severity
    why: str


def check(inquiry: Inquiry, scope: Scope) -> list[Finding]:
    everyone = [*scope.census.holders.values(), *_in_namespace_specs(inquiry, scope.namespace)]
    groups: dict[Hashable, list[_Trouble]] = {}
    for trouble in filter(None, each(lambda holders: _trouble(inquiry, holders), everyone)):
        found = trouble.verdict.owner
        cause = (trouble.holders.finalizer, found.manager, found.workload, trouble.why)
        groups.setdefault(cause, []).append(trouble)
    return each(lambda group: _finding(inquiry, group), groups.values())


def _in_namespace_specs(inquiry: Inquiry, name: str | None) -> list[Holders]:
    """A Namespace has a second list of finalizers, and a scan of its contents misses the first."""
    return [
        Holders(finalizer, namespace, [namespace.ref])
        for namespace in namespaces(inquiry, name)
        if not namespace.deleting
        for finalizer in (
            *(f for f in dig(namespace, "spec", "finalizers") or () if f != builtin.NAMESPACE),
            *(f for f in namespace.finalizers if name and not waits.applies(f, namespace)),
        )
    ]


def _trouble(inquiry: Inquiry, holders: Holders) -> _Trouble | None:
    finalizer, obj, _ = holders
    verdict = owner.verdict(inquiry, obj, finalizer)
    found = verdict.owner
    severity: Severity = "error"
    if verdict.denied and verdict.workload:
        why = f"its controller, {verdict.workload}, may not update them"
    elif found.state == "alive":
        return None
    elif verdict.stopped:
        why = f"its controller, {verdict.stopped}, is scaled to zero"
    elif found.state == "gone":
        why = f"its controller, {found.manager}, is gone"
    elif found.workload:
        # It may only be starting.
        severity, why = "warning", f"its controller, {found.workload}, has no ready Pod"
    elif finalizer in builtin.BUILTIN and not waits.applies(finalizer, obj):
        why = "Kubernetes never releases it from this place"
    elif found.no_workload and not _is_newer_builtin(finalizer, obj, found.manager):
        severity = "warning"
        why = (
            "the workloads, RBAC grants and Leases of every namespace show no controller that may "
            "release it; one that runs outside the cluster, as a cloud's does, may not show there"
        )
    else:
        return None
    return _Trouble(holders, verdict, severity, why)


def _is_newer_builtin(finalizer: str, obj: Object, manager: str | None) -> bool:
    """The control plane puts its own finalizers on, and is no workload."""
    unknown = finalizer not in builtin.BUILTIN and builtin.is_builtin_finalizer(finalizer)
    return unknown and manager is None and not is_custom(obj.kind)


def _finding(inquiry: Inquiry, group: list[_Trouble]) -> Finding:
    (finalizer, sample, _), verdict, severity, why = group[0]
    evidence = inquiry.evidence
    fixes = []
    if verdict.stopped:
        fixes.append(remedies.scale_up(evidence, verdict.stopped.ref))
    for trouble in group:
        obj, denied = trouble.holders.sample, trouble.verdict.denied
        if denied and verdict.workload:
            fixes.append(remedies.allow(evidence, denied, obj, cluster_wide=not obj.namespace))
        elif not verdict.workload and finalizer in obj.finalizers:
            fixes.append(_sweep(inquiry, trouble))
    return Finding(
        "finalizer",
        severity,
        tuple(ref for trouble in group for ref in trouble.holders.refs),
        f"a delete would hang on finalizer {finalizer}: {why}",
        tuple(dict.fromkeys(fixes)),
        "" if verdict.denied else _advice(inquiry, sample, finalizer, verdict),
        verdict.owner.evidence,
    )


def _advice(inquiry: Inquiry, obj: Object, finalizer: str, verdict: owner.Verdict) -> str:
    misplaced = finalizer in builtin.BUILTIN and not waits.applies(finalizer, obj)
    return "" if misplaced else foreign.advice(inquiry, obj, verdict)


def _sweep(inquiry: Inquiry, trouble: _Trouble) -> Remedy:
    """The sweep that `why` offers, for objects that are not terminating yet."""
    finalizer, sample, refs = trouble.holders
    orphaned = trouble.severity == "error"
    remedy = remedies.sweep(inquiry.evidence, sample, finalizer, orphaned=orphaned)
    command = remedy._command._replace(
        names=tuple(ref.name for ref in refs) if len(refs) <= _NAMED else (),
        options=tuple(word for word in remedy._command.options if word != "--terminating"),
    )
    return replace(remedy, purpose="Take the finalizer off", _command=command)

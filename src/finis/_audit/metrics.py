"""The latest audit as Prometheus's metric families."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from finis._audit.result import Audit, Check
from finis._base.objects import Ref


class Latest(Collector):
    """It reports nothing until an audit has ended: no value is truer than zero."""

    def __init__(self) -> None:
        self.families: list[Metric] = []

    def collect(self) -> list[Metric]:
        return self.families

    def update(self, audit: Audit, ended: float) -> None:
        self.families = list(_families(audit, ended))


def _families(audit: Audit, ended: float) -> Iterator[Metric]:
    stuck: Counter[tuple[str, ...]] = Counter()
    oldest: dict[tuple[str, ...], float] = {}
    for diagnosis in audit.stuck:
        for cause in {blocker.cause for blocker in diagnosis.blockers} or {"unexplained"}:
            labels = (cause, _namespace(diagnosis.object))
            stuck[labels] += 1
            age = (diagnosis.age or timedelta()).total_seconds()
            oldest[labels] = max(oldest.get(labels, 0), age)
    findings: Counter[tuple[str, ...]] = Counter(
        (finding.check, namespace, finding.severity)
        for finding in audit.findings
        for namespace in {_namespace(ref) for ref in finding.objects}
    )
    for check in get_args(Check):
        findings[check, "", "error"] += 0
    by_cause = "cause namespace"
    yield _gauge("finis_stuck_objects", "Deletions that are overdue.", by_cause, stuck)
    yield _gauge("finis_stuck_oldest_seconds", "The age of the oldest.", by_cause, oldest)
    yield _gauge("finis_audit_findings", "Findings.", "check namespace severity", findings)
    yield _gauge("finis_audit_unseen", "Kinds that could not be read.", "", {(): len(audit.unseen)})
    about = "When the latest audit ended."
    yield _gauge("finis_audit_last_success_timestamp_seconds", about, "", {(): ended})


def _namespace(ref: Ref) -> str:
    """A Namespace counts as being in itself, so that an alert reaches its team."""
    is_namespace = (ref.api_version, ref.kind) == ("v1", "Namespace")
    return ref.name if is_namespace else ref.namespace or ""


def _gauge(name: str, about: str, labels: str, values: Mapping[tuple[str, ...], float]) -> Metric:
    family = GaugeMetricFamily(name, about, labels=labels.split())
    for series, value in values.items():
        family.add_metric(series, value)
    return family

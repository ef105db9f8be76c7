"""The process's numbers as Prometheus's metric families."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from finis._base import metrics
from finis._base.errors import Wait
from finis._loop.runtime import Runtime


class Exposition(Collector):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._counted = metrics.registry()

    def collect(self) -> Iterable[Metric]:
        for family in self._counted.collect():
            # controller-runtime has no such series, and they would double those of the counters.
            family.samples = [s for s in family.samples if not s.name.endswith("_created")]
            yield family
        yield from self._queues()
        yield from self._caches()
        yield self._orphans()
        yield from _terminating(self._runtime.api.transport.server_now())
        if election := self._runtime.election:
            leading: dict[metrics.Labels, float] = {(election.name,): election.leading}
            about = "1 while this replica holds the Lease."
            yield _gauge("leader_election_master_status", about, "name", leading)

    def _queues(self) -> Iterator[Metric]:
        runners, now = self._runtime.runners, time.monotonic()
        ages = {
            name: [now - running.began for running in runner.passes.values()]
            for name, runner in runners.items()
        }
        yield _gauge(
            "controller_runtime_active_workers",
            "Passes that are running.",
            "controller",
            {(name,): len(running) for name, running in ages.items()},
        )
        yield _gauge(
            "controller_runtime_max_concurrent_reconciles",
            "Passes that may run at once.",
            "controller",
            {(name,): self._runtime.settings.workers for name in runners},
        )
        yield _gauge(
            "workqueue_depth",
            "Keys that are due for a pass.",
            "controller name",
            {(name, name): len(runner.queue) for name, runner in runners.items()},
        )
        yield _gauge(
            "workqueue_unfinished_work_seconds",
            "The summed ages of the running passes.",
            "controller name",
            {(name, name): sum(running) for name, running in ages.items()},
        )
        yield _gauge(
            "workqueue_longest_running_processor_seconds",
            "The age of the oldest running pass.",
            "controller name",
            {(name, name): max(running, default=0) for name, running in ages.items()},
        )

    def _orphans(self) -> Metric:
        counts: dict[metrics.Labels, float] = {
            (name,): len(orphans)
            for name, runner in self._runtime.runners.items()
            if runner.ledger and (orphans := runner.ledger.orphans()) is not None
        }
        about = "Objects that went without their cleanup, and wait for a person to decide."
        return _gauge("finis_orphans", about, "controller", counts)

    def _caches(self) -> Iterator[Metric]:
        sizes: Counter[metrics.Labels] = Counter()
        up: dict[metrics.Labels, bool] = {}
        for informer in self._runtime.informers:
            kind = informer.source.kind
            labels = (kind.group, kind.kind)
            sizes[labels] += len(informer.store)
            absent = kind._optional and informer.answered.is_set() and informer.resource is None
            up[labels] = up.get(labels, True) and (absent or informer.trouble is None)
        yield _gauge("finis_cached_objects", "Objects in the caches.", "group kind", sizes)
        yield _gauge("finis_watch_up", "0 while a watch is failing.", "group kind", up)


def _terminating(now: datetime) -> Iterator[Metric]:
    ages: dict[metrics.Labels, list[float]] = {}
    for held in metrics.HELD:
        try:
            deleting = [(obj.finalizers, obj.deleting) for obj in held.objects() if obj.deleting]
        except Wait:
            # Not listed yet: no value is truer than zero.
            continue
        for finalizer in held.finalizers:
            ages[held.controller, finalizer] = [
                max((now - since).total_seconds(), 0) for on, since in deleting if finalizer in on
            ]
    yield _gauge(
        "finis_terminating_objects",
        "Deleted objects that wait for a finalizer.",
        "controller finalizer",
        {labels: len(found) for labels, found in ages.items()},
    )
    yield _gauge(
        "finis_terminating_oldest_seconds",
        "How long the oldest of them has waited.",
        "controller finalizer",
        {labels: max(found, default=0) for labels, found in ages.items()},
    )


def _gauge(name: str, about: str, labels: str, values: Mapping[metrics.Labels, float]) -> Metric:
    family = GaugeMetricFamily(name, about, labels=labels.split())
    for series, value in values.items():
        family.add_metric(series, value)
    return family

"""The counters and histograms that finis serves. To add one, declare it here.

prometheus-client does the counting, from the first call of `registry`. Until then an update does
nothing, so a process that serves no metrics never spends the 60 ms that the import takes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from finis._base.objects import Object

if TYPE_CHECKING:
    import prometheus_client

Labels = tuple[str, ...]

_PASS_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 600)
_LIFE_SECONDS = (0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 21600, 86400)

_counts: list[Count] = []
_histograms: list[Histogram] = []


class Count:
    metric: prometheus_client.Counter | None = None

    def __init__(self, name: str, about: str, *labels: str) -> None:
        self.name, self.about, self.labels = name, about, labels
        _counts.append(self)

    def add(self, *labels: str, amount: int = 1) -> None:
        if self.metric:
            self.metric.labels(*labels).inc(amount)


class Histogram:
    metric: prometheus_client.Histogram | None = None

    def __init__(self, name: str, about: str, bounds: Sequence[float], *labels: str) -> None:
        self.name, self.about, self.bounds, self.labels = name, about, bounds, labels
        _histograms.append(self)

    def observe(self, seconds: float, *labels: str) -> None:
        if self.metric:
            self.metric.labels(*labels).observe(seconds)


@cache
def registry() -> prometheus_client.CollectorRegistry:
    """Start counting. The registry is finis's own, since a host may use the same names in its."""
    import prometheus_client

    ours = prometheus_client.CollectorRegistry()
    for count in _counts:
        count.metric = prometheus_client.Counter(
            count.name, count.about, count.labels, registry=ours
        )
    for timed in _histograms:
        timed.metric = prometheus_client.Histogram(
            timed.name, timed.about, timed.labels, buckets=timed.bounds, registry=ours
        )
    return ours


# The names and labels of controller-runtime and client-go, so that their dashboards work.
PASSES = Count("controller_runtime_reconcile_total", "Passes, by result.", "controller", "result")
ERRORS = Count("controller_runtime_reconcile_errors_total", "Passes that failed.", "controller")
TIMEOUTS = Count(
    "controller_runtime_reconcile_timeouts_total", "Passes that ran out of time.", "controller"
)
PASS_TIME = Histogram(
    "controller_runtime_reconcile_time_seconds", "Time a pass took.", _PASS_SECONDS, "controller"
)
ADDS = Count("workqueue_adds_total", "Keys that became due.", "controller", "name")
RETRIES = Count("workqueue_retries_total", "Keys put back with a delay.", "controller", "name")
QUEUE_TIME = Histogram(
    "workqueue_queue_duration_seconds",
    "Time a key was due before its pass began.",
    _PASS_SECONDS,
    "controller",
    "name",
)
WORK_TIME = Histogram(
    "workqueue_work_duration_seconds", "Time a pass took.", _PASS_SECONDS, "controller", "name"
)
REQUESTS = Count(
    "rest_client_requests_total", "Requests to the API server.", "code", "host", "method"
)

LEAKS = Count(
    "finis_possible_leaks_total",
    "Objects that vanished with a finalizer on them and were not cleaned up.",
    "controller",
    "finalizer",
)
CLEANUP_TIME = Histogram(
    "finis_cleanup_seconds",
    "Time from an object's deletion until a finalizer's cleanup was done.",
    _LIFE_SECONDS,
    "controller",
    "finalizer",
)
READY_TIME = Histogram(
    "finis_ready_seconds",
    "Time from an object's creation until its first complete reconcile.",
    _LIFE_SECONDS,
    "controller",
)
STORMS = Count(
    "finis_storms_total", "Times that an object's own writes kept waking it.", "controller"
)
STALLS = Count(
    "finis_event_loop_blocked_total", "Times that a handler blocked the event loop.", "controller"
)


class Held(NamedTuple):
    """A controller's finalizers, and a way to read the objects that may hold them."""

    controller: str
    finalizers: Sequence[str]
    objects: Callable[[], Iterable[Object]]


HELD: list[Held] = []


def declare(controller: str) -> None:
    """Start a Loop's series at zero, so that their first increase shows."""
    for result in ("success", "error", "requeue", "requeue_after"):
        PASSES.add(controller, result, amount=0)
    for count in (ERRORS, TIMEOUTS, STORMS, STALLS):
        count.add(controller, amount=0)
    for count in (ADDS, RETRIES):
        count.add(controller, controller, amount=0)


def passed(controller: str, result: str, seconds: float) -> None:
    if PASSES.metric:
        PASSES.add(controller, result)
        # Dashboards ask for the time of a pass under both names.
        PASS_TIME.observe(seconds, controller)
        WORK_TIME.observe(seconds, controller, controller)


def possible_leak(controller: str, finalizer: str) -> None:
    LEAKS.add(controller, finalizer)


def cleaned_up(controller: str, finalizer: str, seconds: float) -> None:
    CLEANUP_TIME.observe(max(seconds, 0), controller, finalizer)


def became_ready(controller: str, seconds: float) -> None:
    READY_TIME.observe(max(seconds, 0), controller)


@contextmanager
def terminating(
    controller: str, finalizers: Sequence[str], objects: Callable[[], Iterable[Object]]
) -> Iterator[None]:
    """Meanwhile, each scrape counts the `objects()` that wait for one of these finalizers.

    `objects` may raise `Wait`, as a cache does until it is filled.
    """
    held = Held(controller, finalizers, objects)
    for finalizer in finalizers:
        # A series that first appears at 1 shows no increase, and would raise no alert.
        LEAKS.add(controller, finalizer, amount=0)
    HELD.append(held)
    try:
        yield
    finally:
        HELD.remove(held)

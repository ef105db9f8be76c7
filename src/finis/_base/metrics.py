"""What the process counts, as plain numbers. Only a scrape turns them into Prometheus's types.

That keeps a pass cheap, and keeps prometheus-client out of a process that serves no metrics.
Everything here is called on the event loop.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from finis._base.objects import Object

Labels = tuple[str, ...]

_PASS_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 600)
_LIFE_SECONDS = (0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 21600, 86400)


class Count:
    def __init__(self, name: str, about: str, *labels: str) -> None:
        self.name, self.about, self.labels = name, about, labels
        self.values: Counter[Labels] = Counter()

    def add(self, *labels: str, amount: int = 1) -> None:
        self.values[labels] += amount


class Histogram:
    def __init__(self, name: str, about: str, bounds: Sequence[float], *labels: str) -> None:
        self.name, self.about, self.bounds, self.labels = name, about, bounds, labels
        # For each series: a count for each bound, one for what lies above them all, and the sum.
        self.values: dict[Labels, list[float]] = {}

    def observe(self, seconds: float, *labels: str) -> None:
        series = self.values.get(labels)
        if series is None:
            series = self.values[labels] = [0] * (len(self.bounds) + 2)
        series[bisect_left(self.bounds, seconds)] += 1
        series[-1] += seconds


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
STALLS = Count(
    "finis_event_loop_blocked_total", "Times that a handler blocked the event loop.", "controller"
)

COUNTS = (PASSES, ERRORS, TIMEOUTS, ADDS, RETRIES, REQUESTS, LEAKS, STALLS)
HISTOGRAMS = (PASS_TIME, QUEUE_TIME, CLEANUP_TIME, READY_TIME)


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
    for count in (ERRORS, TIMEOUTS, STALLS):
        count.add(controller, amount=0)
    for count in (ADDS, RETRIES):
        count.add(controller, controller, amount=0)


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

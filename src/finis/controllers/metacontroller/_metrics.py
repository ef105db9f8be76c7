"""The metrics of hook calls, under the Go program's names and labels."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import aiohttp
from prometheus_client import Counter, Gauge, Histogram

_LABELS = ("controller_name", "controller_type", "url")
# The defaults of Prometheus's Go client, which are not those of its Python one.
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class _Family(NamedTuple):
    requests: Counter
    duration: Histogram
    in_flight: Gauge
    dns: Histogram
    tls: Histogram


def _family(hook: str) -> _Family:
    def seconds(name: str, about: str, label: str, *buckets: float) -> Histogram:
        name = f"metacontroller_{hook}_{name}_duration_histogram_seconds"
        return Histogram(name, about, (*_LABELS, label), buckets=buckets)

    prefix = f"metacontroller_{hook}"
    return _Family(
        Counter(f"{prefix}_requests_total", "Answered calls.", (*_LABELS, "code", "method")),
        seconds("request", "Time until the hook answered.", "method", *_SECONDS),
        Gauge(f"{prefix}_in_flight_requests", "Calls that await their answer.", _LABELS),
        seconds("dns", "Time into a call of its name lookup.", "event", 0.005, 0.01, 0.025, 0.05),
        seconds("tls", "Time into a call of its TLS handshake.", "event", 0.05, 0.1, 0.25, 0.5),
    )


_FAMILIES = {hook: _family(hook) for hook in ("sync", "finalize", "customize")}


@dataclass
class Call:
    """One request to a hook. A redirect makes another."""

    family: _Family
    labels: tuple[str, ...]
    secure: bool
    began: float

    def answered(self, code: int) -> None:
        self.family.requests.labels(*self.labels, code, "post").inc()
        self.reached(self.family.duration, "post")

    def reached(self, histogram: Histogram, label: str) -> None:
        histogram.labels(*self.labels, label).observe(time.monotonic() - self.began)


class HookMetrics:
    def __init__(self, hook: str, controller_name: str, controller_type: str, url: str) -> None:
        self._family = _FAMILIES[hook]
        self._labels = controller_name, controller_type, url
        self._in_flight = self._family.in_flight.labels(*self._labels)

    @contextmanager
    def call(self, *, secure: bool) -> Iterator[Call]:
        with self._in_flight.track_inprogress():
            yield Call(self._family, self._labels, secure, time.monotonic())


def tracing() -> aiohttp.TraceConfig:
    """For a session whose requests each pass their `Call` as `trace_request_ctx`."""

    async def step(_: aiohttp.ClientSession, trace: SimpleNamespace, event: object) -> None:
        call: Call = trace.trace_request_ctx
        if isinstance(event, aiohttp.TraceDnsResolveHostStartParams):
            call.reached(call.family.dns, "dns_start")
        elif isinstance(event, aiohttp.TraceDnsResolveHostEndParams):
            call.reached(call.family.dns, "dns_done")
        elif call.secure:
            call.reached(call.family.tls, "tls_handshake_done")

    config = aiohttp.TraceConfig()
    config.on_dns_resolvehost_start.append(step)
    config.on_dns_resolvehost_end.append(step)
    config.on_connection_create_end.append(step)
    return config

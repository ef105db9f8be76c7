"""What a Topic shows of itself: conditions, Events and the time that it took to be ready."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from prometheus_client import Histogram

import finis

TOPIC_EXISTS, PUBLISHER_READY, ADDRESSABLE = _PARTS = (
    "TopicExists",
    "PublisherReady",
    "Addressable",
)

_TRUTH = {"True": True, "False": False}

_ready_seconds = Histogram(
    "finis_topic_ready_seconds",
    "Time from a Topic's creation to a stored status that turned Ready.",
    buckets=(1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800),
)


def find(status: Mapping[str, Any], type: str) -> Mapping[str, Any]:
    """The condition of that type, or an empty one."""
    return next((c for c in status.get("conditions") or () if c.get("type") == type), {})


def truth(condition: Mapping[str, Any]) -> bool | None:
    return _TRUTH.get(condition.get("status", ""))


def mark(
    ctx: finis.Context, type: str, ok: bool | None, reason: str = "", message: str = ""
) -> None:
    # Knative spells the severity "Error", that of a condition which Ready depends on, as "".
    ctx.condition(type, ok, reason, message, severity="")


def mirror(ctx: finis.Context, type: str, source: Mapping[str, Any]) -> None:
    mark(ctx, type, truth(source), source.get("reason") or "", source.get("message") or "")


@contextmanager
def conditions(ctx: finis.Context) -> Iterator[None]:
    """Start each condition as Unknown, and derive Ready however the pass ends."""
    for part in _PARTS:
        if not find(ctx.status, part):
            mark(ctx, part, None)
    try:
        yield
    finally:
        parts = [find(ctx.status, part) for part in _PARTS]
        if unmet := [part for state in (False, None) for part in parts if truth(part) is state]:
            mirror(ctx, "Ready", unmet[0])
        else:
            mark(ctx, "Ready", True)


async def report(outcome: finis.PassOutcome, kube: finis.Client) -> None:
    """Tell what a pass really stored, which its handler cannot know."""
    before, after, error = outcome.before, outcome.after, outcome.error
    if outcome.write_error:
        await kube.event(before, "UpdateFailed", _shown(outcome.write_error), warning=True)
    if error and not isinstance(error, finis.Wait):
        await kube.event(before, "InternalError", _shown(error), warning=True)
    if before.finalizers != (after.finalizers if after else ()):
        edit = "Removed the finalizer of" if before.deleting else "Updated the finalizers of"
        await kube.event(before, "Updated", f"{edit} {before}")
    if not after or after.status == before.status:
        return
    if not (error or outcome.write_error):
        await kube.event(before, "Updated", f"Updated the status of {before}")
    was_ready, is_ready = (truth(find(topic.status, "Ready")) for topic in (before, after))
    if is_ready and not was_ready and after.created:
        _ready_seconds.observe(max(0, (datetime.now(UTC) - after.created).total_seconds()))


def _shown(error: Exception) -> str:
    """Tenants read Events, and a library's text may quote a key. The log has all of it."""
    return str(error) if isinstance(error, finis.Error) else type(error).__name__

"""What controllers last reported about an object."""

from __future__ import annotations

from datetime import datetime
from typing import NamedTuple

import msgspec

from finis import kinds, names
from finis._base.objects import Object
from finis._diagnosis.result import Said
from finis._graph.fields import deleted_at, dig, entries, is_a, moment
from finis._graph.inquiry import Get, Inquiry, Listing

_MOST = 3
_MESSAGES = ("error", "detachError", "failureMessage", "errorMessage", "lastError", "message")
_HEALTHY_WHEN_TRUE = ("Ready", "Available", "Synced", "Healthy", "Established", "Accepted")
_HEALTHY_WHEN_FALSE = ("Degraded", "Failed", "Failure", "Error", "Stalled", "Pressure")


class Report(NamedTuple):
    """An Event."""

    time: datetime
    reporter: str
    warning: bool
    reason: str
    message: str


class Reports(NamedTuple):
    about: dict[str, list[Report]]
    latest: dict[str, datetime]


class _Reason(msgspec.Struct):
    reason: str = ""
    message: str = ""


def sources(obj: Object) -> list[Get | Listing]:
    """What `said` will ask for."""
    events = Listing(kinds.Event, obj.namespace or "default")
    # These have no status, and their data is none of our business.
    if is_a(obj, kinds.Secret) or is_a(obj, kinds.ConfigMap):
        return [events]
    return [events, Get(obj.kind, obj.namespace, obj.name)]


def reports(inquiry: Inquiry, namespace: str | None) -> Reports:
    """A namespace's Events, newest first by object, and when each controller last wrote one."""
    found = Reports({}, {})
    # Events about cluster-scoped objects are filed under "default".
    for event in inquiry.ask(Listing(kinds.Event, namespace or "default")).objects:
        body = event.to_dict()
        times = (dig(body, "series", "lastObservedTime"), body.get("lastTimestamp"))
        time = moment(times[0] or times[1] or body.get("eventTime")) or event.created
        reporter = body.get("reportingComponent") or dig(body, "source", "component") or ""
        if time:
            texts = (body.get("reason") or "", body.get("message") or "")
            report = Report(time, reporter, body.get("type") == "Warning", *texts)
            found.about.setdefault(dig(body, "involvedObject", "uid"), []).append(report)
            found.latest[reporter] = max(time, found.latest.get(reporter, time))
    for about in found.about.values():
        about.sort(reverse=True)
    return found


def said(inquiry: Inquiry, obj: Object) -> tuple[Said, ...]:
    """A finis controller's reason, Warning Events, other Events since the deletion began, and
    conditions that tell of trouble.
    """
    questions = sources(obj)
    inquiry.need(*questions)
    whole = inquiry.ask(questions[1]).one if questions[1:] else None
    status = dig(whole, "status") if whole and whole.uid == obj.uid else None
    ours = _annotated(obj)
    others = []
    conditions = entries(status, "conditions")
    for entry in sorted(conditions, key=lambda c: str(c.get("lastTransitionTime")), reverse=True):
        type_ = str(entry.get("type"))
        words = (str(entry.get("reason") or ""), str(entry.get("message") or ""))
        if type_.startswith(names.REASON_CONDITION):
            if entry.get("status") == "False":
                ours.append(Said(type_.removeprefix(names.REASON_CONDITION), *words))
        elif any(words) and _is_news(obj, type_, str(entry.get("status"))):
            others.append(Said(f"condition {type_}", *words))
    for key in _MESSAGES:
        text = dig(status, key, "message") or dig(status, key)
        if isinstance(text, str) and text:
            others.append(Said(f"status.{key}", str(dig(status, "reason") or ""), text))
    about = inquiry.once(reports, obj.namespace).about.get(obj.uid, ())
    began = deleted_at(obj)

    def events(*, warning: bool) -> list[Said]:
        found = (
            Said(f"Event from {r.reporter}" if r.reporter else "Event", r.reason, r.message)
            for r in about
            if r.warning == warning and (warning or (began and r.time >= began))
        )
        return list(dict.fromkeys(found))[:_MOST]

    # Controllers often say the same in a condition and in an Event.
    distinct: dict[str, Said] = {}
    for entry_ in (*ours, *events(warning=True), *events(warning=False), *others[:_MOST]):
        distinct.setdefault(entry_.message or entry_.reason, entry_)
    return tuple(distinct.values())


def _annotated(obj: Object) -> list[Said]:
    found = []
    for key, value in obj.annotations.items():
        if key.startswith(names.REASON_ANNOTATION):
            try:
                reason = msgspec.json.decode(value, type=_Reason)
            except msgspec.DecodeError:
                reason = _Reason(message=value)
            controller = key.removeprefix(names.REASON_ANNOTATION)
            found.append(Said(controller, reason.reason, reason.message))
    return found


def _is_news(obj: Object, type_: str, status: str) -> bool:
    # Those of a Pod are its kubelet's, and those of a Namespace go stale.
    if is_a(obj, kinds.Pod) or is_a(obj, kinds.Namespace):
        return False
    return not type_.endswith(_HEALTHY_WHEN_TRUE if status == "True" else _HEALTHY_WHEN_FALSE)

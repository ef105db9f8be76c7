"""Conditions, and the one that says why a controller's last pass stopped short."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from finis._base.objects import Object
from finis.names import REASON_ANNOTATION, REASON_CONDITION

Status = dict[str, Any]

READY = "Ready"
# The reasons with which finis itself sets Ready to False.
FAILING = "ReconcileFailed"
DELETING = "Deleting"


class Reason(NamedTuple):
    reason: str
    message: str

    def to_text(self) -> str:
        return msgspec.json.encode(self._asdict()).decode()


def conditions_of(status: Mapping[str, Any]) -> list[dict[str, Any]]:
    conditions = status.get("conditions")
    return [c for c in conditions if isinstance(c, dict)] if isinstance(conditions, list) else []


def find_condition(status: Mapping[str, Any], type_: str) -> dict[str, Any] | None:
    return next((c for c in conditions_of(status) if c.get("type") == type_), None)


def put_condition(status: Status, type_: str, condition: dict[str, Any] | None) -> Status:
    """`status` with the condition of that type replaced in place, appended, or for None removed."""
    old, conditions = find_condition(status, type_), conditions_of(status)
    if old == condition:
        return status
    changed = (
        [condition if c is old else c for c in conditions] if old else [*conditions, condition]
    )
    kept = [c for c in changed if c is not None]
    rest = {key: value for key, value in status.items() if key != "conditions"}
    return {**rest, "conditions": kept} if kept else rest


def make_condition(
    stored: Mapping[str, Any],
    type_: str,
    ok: bool | None,
    reason: Reason,
    now: datetime,
    extra: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """A condition whose lastTransitionTime moves only when its stored status does."""
    value = "Unknown" if ok is None else "True" if ok else "False"
    old = find_condition(stored, type_) or {}
    since = old.get("lastTransitionTime") if old.get("status") == value else None
    return {
        "type": type_,
        "status": value,
        **reason._asdict(),
        "lastTransitionTime": since or now.strftime("%Y-%m-%dT%H:%M:%SZ"),
        **(extra or {}),
    }


def unready(wanted: Status, stored: Status, why: Reason, now: datetime) -> Status:
    """`wanted`, with Ready False if it is True. The handler's own False says more, and stays."""
    ready = find_condition(wanted, READY)
    if ready is None or not (ready.get("status") == "True" or ready.get("reason") == FAILING):
        return wanted
    return put_condition(wanted, READY, ready | make_condition(stored, READY, False, why, now))


def recovered(wanted: Status, controller: str, now: datetime) -> Status:
    """`wanted`, with this controller's `unready` undone: a handler may set Ready only once."""
    ready = find_condition(wanted, READY) or {}
    if ready.get("reason") != FAILING or not ready.get("message", "").startswith(f"{controller}: "):
        return wanted
    again = make_condition({}, READY, True, Reason("Reconciled", ""), now)
    return put_condition(wanted, READY, ready | again)


def status_managers(obj: Object) -> set[str]:
    """Who has written its status, as managedFields tell."""
    return {
        entry.get("manager", "")
        for entry in obj["metadata"].get("managedFields") or ()
        if entry.get("subresource") == "status" or "f:status" in (entry.get("fieldsV1") or ())
    }


def reason_in_status(obj: Object, controller: str) -> Reason | None:
    return _reason(find_condition(obj.status, REASON_CONDITION + controller))


def reason_of(obj: Object, controller: str) -> Reason | None:
    """What the object shows now, in either place."""
    text = obj.annotations.get(REASON_ANNOTATION + controller)
    if text is None:
        return reason_in_status(obj, controller)
    try:
        return _reason(msgspec.json.decode(text, type=dict))
    except msgspec.DecodeError:
        return Reason("", text)


def _reason(fields: Mapping[str, Any] | None) -> Reason | None:
    return None if fields is None else Reason(fields.get("reason", ""), fields.get("message", ""))

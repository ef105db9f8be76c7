"""What managedFields say of our earlier writes to a child."""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any

from finis.controllers.metacontroller._gojson import Json
from finis.controllers.metacontroller._settings import COMPONENT

# managedFields spell "this whole list" and "this list, empty" alike. These, which admission fills
# in a Pod, are never owned whole.
_FILLED = ("volumes", "volumeMounts", "initContainers", "env", "imagePullSecrets")


def applied_by(live: Json, manager: str) -> Json:
    """The part of a child that `manager` set by server-side apply, which keeps no other record."""
    for entry in _entries(live):
        if _is(entry, manager, "Apply"):
            part: Json = _part(
                live, entry.get("fieldsV1") or {}, _FILLED if live["kind"] == "Pod" else ()
            )
            return part
    return {}


def has_merged_fields(live: Json) -> bool:
    """Whether a merge of ours still owns part of the body, which no apply could then remove."""
    ours = (entry for entry in _entries(live) if _is(entry, COMPONENT, "Update"))
    return any((e.get("fieldsV1") or {}).keys() - {"f:metadata", "f:status"} for e in ours)


def without_merges(live: Json) -> list[Json]:
    """Its managedFields, with the claims that our merges made given up."""
    return [entry for entry in _entries(live) if not _is(entry, COMPONENT, "Update")]


def _entries(live: Json) -> list[Json]:
    return live["metadata"].get("managedFields") or []


def _is(entry: Json, manager: str, operation: str) -> bool:
    writer = entry.get("manager"), entry.get("operation"), entry.get("subresource") or None
    return writer == (manager, operation, None)


def _part(value: Any, fields: Json, filled: Collection[str]) -> Any:
    """`f:NAME` is a field, `k:{...}` the item of a list with those keys, and `v:...` a value."""
    if fields and isinstance(value, dict):
        named = {name: fields[f"f:{name}"] for name in value if f"f:{name}" in fields}
        return {
            name: _part(value[name], inner, filled)
            for name, inner in named.items()
            if inner or name not in filled
        }
    if fields and isinstance(value, list):
        members = [json.loads(path[2:]) for path in fields if path.startswith("v:")]
        keyed = [(json.loads(p[2:]), inner) for p, inner in fields.items() if p.startswith("k:")]
        return [item for item in value if item in members] + [
            _part(item, inner, filled) | keys
            for item in value
            for keys, inner in keyed
            if isinstance(item, dict) and all(item.get(k) == v for k, v in keys.items())
        ]
    return value

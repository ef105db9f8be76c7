"""The three-way merge: what a hook now wants, laid over what others have set since."""

from __future__ import annotations

from typing import Any

from finis.controllers.metacontroller._gojson import Json, encode

MERGE_KEYS = ("containerPort", "port", "mountPath", "name", "uid", "ip", "path")


def merge(live: Any, last: Any, desired: Any) -> Any:
    """`live` with `desired` set, less what only `last` had. No argument is changed."""
    if isinstance(live, dict) and isinstance(desired, dict | None):
        return _merge_objects(live, last if isinstance(last, dict) else {}, desired or {})
    if isinstance(live, list) and isinstance(desired, list | None):
        return _merge_lists(live, last if isinstance(last, list) else [], desired or [])
    return desired


def _merge_objects(live: Json, last: Json, desired: Json) -> Json:
    merged = {key: value for key, value in live.items() if key in desired or key not in last}
    for key, value in desired.items():
        merged[key] = merge(live.get(key), last.get(key), value)
    return merged


def _merge_lists(*lists: list[Any]) -> list[Any]:
    for key in MERGE_KEYS:
        if all(isinstance(item, dict) and key in item for items in lists for item in items):
            keyed = [{_text(item[key]): item for item in items} for items in lists]
            # Items that share a value, as port 53 does for TCP and UDP, would overwrite each other.
            if list(map(len, keyed)) == list(map(len, lists)):
                return list(_merge_objects(*keyed).values())
    return lists[-1]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else encode(value)

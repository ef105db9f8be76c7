"""The three-way merge: what a hook now wants, laid over what others have set since."""

from __future__ import annotations

from collections import deque
from typing import Any

from finis.controllers.metacontroller._gojson import Json, encode

MERGE_KEYS = ("containerPort", "port", "mountPath", "name", "uid", "ip", "path")
# Others add entries to these, which a hook that stops sending the field must not take along.
_SHARED = ("labels", "annotations", "finalizers", "ownerReferences", "data", "binaryData")


def merge(live: Any, last: Any, desired: Any, *, reorder: bool = True) -> Any:
    """`live` with `desired` set, less what only `last` had. No argument is changed.

    The hook's items of a list take the hook's order, or without `reorder` keep the live one.
    """
    if isinstance(live, dict) and isinstance(desired, dict | None):
        return _merge_objects(live, last if isinstance(last, dict) else {}, desired or {}, reorder)
    if isinstance(live, list) and isinstance(desired, list | None):
        return _merge_lists(live, last if isinstance(last, list) else [], desired or [], reorder)
    return desired


def by_key(*lists: list[Any]) -> list[Json] | None:
    """Each list as a map, if one of `MERGE_KEYS` tells the items of all of them apart."""
    for key in MERGE_KEYS:
        if all(isinstance(item, dict) and key in item for items in lists for item in items):
            keyed = [{_text(item[key]): item for item in items} for items in lists]
            # Items that share a value, as port 53 does for TCP and UDP, would overwrite each other.
            if list(map(len, keyed)) == list(map(len, lists)):
                return keyed
    return None


def _merge_objects(live: Json, last: Json, desired: Json, reorder: bool) -> Json:
    def merged_at(key: str) -> Any:
        values = live.get(key), last.get(key), desired.get(key)
        if key == "finalizers" and all(isinstance(value, list | None) for value in values):
            return _merge_sets(*(value or [] for value in values))
        return merge(*values, reorder=reorder)

    merged = {key: value for key, value in live.items() if key in desired or key not in last}
    for key in _SHARED:
        if key in last and key not in desired and (others := merged_at(key)):
            merged[key] = others
    return merged | {key: merged_at(key) for key in desired}


def _merge_sets(live: list[Any], last: list[Any], desired: list[Any]) -> list[Any]:
    kept = [item for item in live if item in desired or item not in last]
    return kept + [item for item in desired if item not in kept]


def _merge_lists(live: list[Any], last: list[Any], desired: list[Any], reorder: bool) -> list[Any]:
    keyed = by_key(live, last, desired)
    if keyed is None:
        return desired
    stored, dropped, wanted = keyed
    # Each of the hook's items takes the place of one of them, so that others' items stay put.
    waiting = deque(wanted if reorder else ())
    order = []
    for key in stored:
        if key in wanted and reorder:
            while waiting[0] not in stored:
                order.append(waiting.popleft())
            order.append(waiting.popleft())
        elif key in wanted or key not in dropped:
            order.append(key)
    return [
        merge(stored.get(key), dropped.get(key), wanted[key], reorder=reorder)
        if key in wanted
        else stored[key]
        for key in dict.fromkeys((*order, *wanted))
    ]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else encode(value)

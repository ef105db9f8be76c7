"""Which status to write, given what is stored and what the server is known to drop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from finis._controller.rules.conditions import Status, conditions_of, find_condition, put_condition

# Keys from the top of the status; None stands for every item of a list.
Path = tuple[str | None, ...]
# True where any value is dropped (a schema prunes it), False where only an empty one was (Go's
# omitempty does that).
Dropped = Mapping[Path, bool]


def rebase(base: Status, wanted: Status, stored: Status) -> Status:
    """Carry the changes from `base` to `wanted` over to a status that someone changed meanwhile."""
    if stored == base:
        return wanted
    merged = _merge(base, wanted, stored)
    if conditions_of(wanted) or conditions_of(base):
        merged = {**merged, "conditions": conditions_of(stored)}
        for condition in (*conditions_of(base), *conditions_of(wanted)):
            type_ = condition.get("type", "")
            if (ours := find_condition(wanted, type_)) != find_condition(base, type_):
                merged = put_condition(merged, type_, ours)
        if not merged.get("conditions") and "conditions" not in stored:
            merged.pop("conditions", None)
    return merged


def _merge(base: Status, wanted: Status, stored: Status) -> Status:
    merged = {key: value for key, value in stored.items() if key in wanted or key not in base}
    for key, value in wanted.items():
        if key in base and base[key] == value:
            continue
        before, theirs = base.get(key, {}), stored.get(key)
        nested = isinstance(value, dict) and isinstance(before, dict) and isinstance(theirs, dict)
        merged[key] = _merge(before, value, stored[key]) if nested else value
    return merged


def without_dropped(value: Any, dropped: Dropped, path: Path = ()) -> Any:
    """`value` less its nulls and what the server would drop, to compare with what is stored."""
    if isinstance(value, list):
        return [without_dropped(item, dropped, (*path, None)) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        always = dropped.get((*path, key))
        if item is not None and not always:
            item = without_dropped(item, dropped, (*path, key))
            if item or always is None:
                kept[key] = item
    return kept


def find_dropped(sent: Any, stored: Any, path: Path = ()) -> Iterator[tuple[Path, bool]]:
    """The fields of a write that its reply lacks."""
    if isinstance(sent, dict) and isinstance(stored, dict):
        for key, value in sent.items():
            if key in stored:
                yield from find_dropped(value, stored[key], (*path, key))
            else:
                yield (*path, key), bool(value)
    elif isinstance(sent, list) and isinstance(stored, list) and len(sent) == len(stored):
        for ours, theirs in zip(sent, stored, strict=True):
            yield from find_dropped(ours, theirs, (*path, None))


def has_path(value: Any, path: Path) -> bool:
    if not path:
        return True
    if path[0] is None:
        return isinstance(value, list) and any(has_path(item, path[1:]) for item in value)
    return isinstance(value, dict) and path[0] in value and has_path(value[path[0]], path[1:])


def field_name(path: Path) -> str:
    return "status" + "".join("[]" if key is None else f".{key}" for key in path)

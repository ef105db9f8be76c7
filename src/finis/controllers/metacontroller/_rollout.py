"""Rolling updates, as decisions: which revision each child belongs to, and which moves next."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import finis
from finis.controllers.metacontroller._gojson import Json, encode
from finis.controllers.metacontroller._spec import ChildStrategy, Fields

_ABSENT = object()


class ChildId(NamedTuple):
    """A child in any version of its kind. `namespace` is None where the kind has none."""

    group: str
    kind: str
    namespace: str | None
    name: str

    @classmethod
    def of(cls, obj: finis.Object) -> ChildId:
        return cls(obj.kind.group, obj.kind.kind, obj.namespace, obj.name)

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace + '/' if self.namespace else ''}{self.name}"


class Claims(Fields, frozen=True):
    api_group: str
    kind: str
    names: tuple[str, ...]


class StoredRevision(Fields, frozen=True):
    """One version of a parent in a rolling update, and the children that are still on it."""

    parent_patch: Json
    children: tuple[Claims, ...] = ()


@dataclass
class Revision:
    name: str
    patch: Json
    claims: list[ChildId]
    stored: finis.Object | None = None
    #: It was stored under other `fieldPaths`, and has to be stored again.
    rebased: bool = False


def make_patch(parent: Json, paths: Sequence[str]) -> Json:
    """The values at the dotted paths, nested as in the parent."""
    return with_patch({}, parent, paths)


def overlaid(parent: Json, patch: Json) -> Json:
    """The parent with the patch's values, and nothing removed."""
    both = (key for key in patch if all(isinstance(d.get(key), dict) for d in (parent, patch)))
    return parent | patch | {key: overlaid(parent[key], patch[key]) for key in both}


def covered(patch: Json, paths: Sequence[str]) -> list[str]:
    """The paths at which the patch has a value."""
    return [path for path in paths if _at(patch, path.split(".")) is not _ABSENT]


def with_patch(parent: Json, patch: Json, paths: Sequence[str]) -> Json:
    """The parent as it was at the paths. One that the patch lacks was absent, and is removed."""
    result = copy.deepcopy(parent)
    for path in paths:
        *steps, last = path.split(".")
        value, holder = _at(patch, path.split(".")), _at(result, steps)
        if value is not _ABSENT:
            holder = result
            for step in steps:
                if not isinstance(holder.get(step), dict):
                    holder[step] = {}
                holder = holder[step]
            holder[last] = copy.deepcopy(value)
        elif isinstance(holder, dict):
            holder.pop(last, None)
    return result


def revision_name(resource: finis.Resource, parent_uid: str, patch: Json) -> str:
    digest = hashlib.sha1((parent_uid + encode(patch)).encode(), usedforsecurity=False)
    prefix = f"{resource.plural}.{resource.kind.group or 'core'}"
    return f"{prefix[:212]}-{digest.hexdigest()}"


def stored_claims(claims: Sequence[ChildId]) -> list[Json]:
    names: dict[tuple[str, str], list[str]] = {}
    for child in claims:
        names.setdefault((child.group, child.kind), []).append(child.name)
    return [{"apiGroup": group, "kind": kind, "names": n} for (group, kind), n in names.items()]


def advance(
    revisions: Sequence[Revision],
    wanted: Mapping[ChildId, ChildStrategy],
    observed: Mapping[ChildId, finis.Object],
    current: Collection[ChildId],
) -> Json:
    """Settle the claims, move at most one child to the latest, and return the `Updated` condition.

    `revisions` starts with the latest. `wanted` holds its children of rolling types, in the hook's
    order, and `current` those observed ones that it would not change.
    """
    latest = revisions[0]
    claimed: dict[ChildId, Revision] = {}
    for revision in revisions:
        for child in revision.claims:
            if child in wanted:
                claimed.setdefault(child, revision)
    for child in wanted:
        if child not in claimed or child in current:
            claimed[child] = latest

    behind = next((child for child in wanted if claimed[child] is not latest), None)
    obstacles = (
        _obstacle(child, observed.get(child), child in current, strategy)
        for child, strategy in wanted.items()
        if claimed[child] is latest
    )
    if behind is None:
        outcome = "True", "OnLatestRevision", f"latest ControllerRevision: {latest.name}"
    elif obstacle := next(filter(None, obstacles), None):
        outcome = "False", "RolloutWaiting", obstacle
    else:
        claimed[behind] = latest
        outcome = "False", "RolloutProgressing", f"updating {behind.kind} {behind.name}"
    for revision in revisions:
        revision.claims = [child for child in wanted if claimed[child] is revision]
    return dict(zip(("type", "status", "reason", "message"), ("Updated", *outcome), strict=True))


def with_condition(status: Json | None, condition: Json) -> Json:
    """In place of one of the same type, or after the others."""
    conditions = (status or {}).get("conditions") or []
    if not isinstance(conditions, list):
        raise finis.InputError("the hook's status.conditions must be a list, to hold `Updated`")
    placed = [condition if _at(c, ["type"]) == condition["type"] else c for c in conditions]
    return {**(status or {}), "conditions": placed if condition in placed else [*placed, condition]}


def _obstacle(
    child: ChildId, live: finis.Object | None, is_current: bool, strategy: ChildStrategy
) -> str | None:
    """Why a child that is on the latest revision holds the next one back, if it does."""
    named = f"{child.kind} {child.name}"
    if live is None:
        return f"{named} does not exist yet"
    if live.deleting:
        return f"{named} is being deleted"
    if not is_current:
        return f"{named} is not updated yet"
    seen = _at(live.status, ["observedGeneration"])
    lags = isinstance(seen, int) and 0 < seen < live.generation
    if lags and strategy.method == "RollingInPlace":
        return f"{named} has observed generation {seen}, not yet {live.generation}"
    conditions = _at(live.status, ["conditions"])
    for check in strategy.status_checks.conditions:
        listed = conditions if isinstance(conditions, list) else ()
        found = next((c for c in listed if _at(c, ["type"]) == check.type), None)
        if found is None:
            return f"{named} has no condition {check.type}"
        for field, expected in (("status", check.status), ("reason", check.reason)):
            if expected is not None and (actual := found.get(field, "")) != expected:
                return f"{named} has {check.type} with {field} {actual!r}, not {expected!r}"
    return None


def _at(value: Any, steps: Sequence[str]) -> Any:
    for step in steps:
        value = value.get(step, _ABSENT) if isinstance(value, dict) else _ABSENT
    return value

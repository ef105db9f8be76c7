"""Finding the few parents that a change to an object may concern, without a look at each."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

import finis

T = TypeVar("T", bound=Hashable)
# A namespace, or None for any; and a label as `key` or `key=value`, "/" and a name, or no text.
_Slot = tuple[str | None, str]


class Index(Generic[T]):
    """Each member is filed under something that every object it is interested in must have."""

    def __init__(self) -> None:
        self._members: dict[_Slot, set[T]] = {}
        self._slots: dict[T, list[_Slot]] = {}

    def by_name(self, member: T, names: Iterable[tuple[str | None, str]]) -> None:
        self.remove(member)
        self._file(member, [(namespace, f"/{name}") for namespace, name in names])

    def by_labels(self, member: T, namespace: str | None, selector: finis.Selector) -> None:
        def crowd(entries: Sequence[str]) -> int:
            return sum(len(self._members.get((namespace, entry), ())) for entry in entries)

        self.remove(member)
        # Selectors tend to share `app=...`, and differ in one other label.
        entries = min(selector.needs(), key=crowd, default=("",))
        self._file(member, [(namespace, entry) for entry in entries])

    def remove(self, member: T) -> None:
        for slot in self._slots.pop(member, ()):
            self._members[slot].remove(member)
            if not self._members[slot]:
                del self._members[slot]

    def candidates(self, obj: finis.Object) -> set[T]:
        """Every member that is interested in this object, and perhaps some more."""
        entries = ("", f"/{obj.name}", *obj.labels, *map("=".join, obj.labels.items()))
        slots = ((namespace, entry) for namespace in {None, obj.namespace} for entry in entries)
        return {member for slot in slots for member in self._members.get(slot, ())}

    def _file(self, member: T, slots: list[_Slot]) -> None:
        for slot in dict.fromkeys(slots):
            self._slots.setdefault(member, []).append(slot)
            self._members.setdefault(slot, set()).add(member)

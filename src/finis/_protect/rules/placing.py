"""Which binding a protection is stored in. The annotations of one object may take 256 KiB.

A protection is one entry, so one write makes or lifts all of it. An entry that outgrows its binding
is copied to a later one, and only an earlier copy is ever dropped. So two commands that tidy up at
once cannot each drop the copy that the other relies on.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from itertools import count
from typing import TypeAlias

import msgspec

from finis._graph.protection import Protection, key
from finis._protect.rules.policy import refusal_line

Entries: TypeAlias = Mapping[int, Mapping[str, Protection]]

# Every delete in the cluster pays for each binding, so they are filled well. New entries leave
# some room for those that are there to grow.
_FOR_NEW = 240_000
_AT_MOST = 255_000
# The most that a guarded object's message adds where it is guarded for several.
_COUNT_OF_OTHERS = 50


class _Binding:
    """Entries, and a bound on their size that still holds when some of them are lifted."""

    def __init__(self, entries: Iterable[Protection]) -> None:
        self.entries: dict[str, Protection] = {}
        self._lines: dict[str, int] = {}
        self._size = 0
        for entry in entries:
            self.take(entry, None)

    def take(self, entry: Protection, limit: int | None) -> bool:
        """Add it, or put it in its namesake's place, if there is room."""
        longer = {}
        for ref in (entry.object, *entry.guards):
            size = len((refusal_line(ref, [entry]) + key(ref)).encode()) + 2
            size += _COUNT_OF_OTHERS * (ref is not entry.object)
            if size > self._lines.get(key(ref), 0):
                longer[key(ref)] = size
        size = self._size + sum(size - self._lines.get(k, 0) for k, size in longer.items())
        size += len(msgspec.json.encode(entry)) + 1
        if old := self.entries.get(key(entry.object)):
            size -= len(msgspec.json.encode(old)) + 1
        if limit is not None and size > limit and self.entries:
            return False
        self.entries[key(entry.object)] = entry
        self._lines.update(longer)
        self._size = size
        return True


def with_entries(stored: Entries, wanted: Iterable[Protection]) -> Entries:
    """The bindings once they hold `wanted`. Nothing is dropped."""
    bindings = {number: _Binding(entries.values()) for number, entries in stored.items()}
    latest = _latest(stored)
    for entry in wanted:
        home = latest.get(key(entry.object), -1)
        if home >= 0 and (
            stored[home][key(entry.object)] == entry or bindings[home].take(entry, _AT_MOST)
        ):
            continue
        for number in count(home + 1):
            if bindings.setdefault(number, _Binding(())).take(entry, _FOR_NEW):
                break
    return {number: binding.entries for number, binding in sorted(bindings.items())}


def without(stored: Entries, keys: Collection[str]) -> Entries:
    """The bindings once every copy of these entries is gone."""
    return {n: {k: e for k, e in some.items() if k not in keys} for n, some in stored.items()}


def without_earlier_copies(stored: Entries, keys: Collection[str]) -> Entries:
    latest = _latest(stored)
    return {
        number: {k: entry for k, entry in some.items() if k not in keys or latest[k] == number}
        for number, some in stored.items()
    }


def _latest(stored: Entries) -> dict[str, int]:
    return {k: number for number in sorted(stored) for k in stored[number]}

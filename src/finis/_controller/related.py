"""What handlers have read: who runs again when it changes, and the bodies fetched for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from finis._base.kind import Kind
from finis._base.objects import Change, Object
from finis._base.selectors import entries
from finis._controller.staged import Place, Query
from finis._loop.key import Key

T = TypeVar("T")
V = TypeVar("V")
# A kind, a namespace, and a label as `key` or `key=value`. Every object has the label "".
_Shelf = tuple[Kind, str | None, str]


class Related:
    def __init__(self, wake: Callable[[Key, Change], None]) -> None:
        self._wake = wake
        self._asked: dict[Key, set[Place | Query]] = {}
        self._readers: dict[Place | Query, set[Key]] = {}
        # By a label that any match has, so that a change is not tried against every selector.
        self._queries: dict[_Shelf, set[Query]] = {}
        self._shelves: dict[Query, list[_Shelf]] = {}
        self._bodies: dict[Place, Object] = {}

    def depend(self, key: Key, on: Place | Query) -> None:
        """Call before reading, so that a change during the read is not lost."""
        self._asked.setdefault(key, set()).add(on)
        self._readers.setdefault(on, set()).add(key)
        if isinstance(on, Query) and on not in self._shelves:
            choices = [
                [(on.kind, on.namespace, label) for label in labels]
                for labels in on.selector.needs() or [("",)]
            ]
            self._shelves[on] = min(
                choices, key=lambda shelves: sum(len(self._queries.get(s, ())) for s in shelves)
            )
            for shelf in self._shelves[on]:
                self._queries.setdefault(shelf, set()).add(on)

    def keep_only(self, key: Key, still: set[Place | Query]) -> None:
        """After a pass: forget what it no longer read."""
        for on in self._asked.pop(key, still) - still:
            _unfile(self._readers, on, key)
            if isinstance(on, Query) and on not in self._readers:
                for shelf in set(self._shelves.pop(on)):
                    _unfile(self._queries, shelf, on)
        if still:
            self._asked[key] = still

    def body(self, metadata: Object) -> Object | None:
        """The whole object, if the one that we have is in exactly this state."""
        kept = self._bodies.get(Place.of(metadata))
        same = kept and (kept.uid, kept.resource_version) == (
            metadata.uid,
            metadata.resource_version,
        )
        return kept if same else None

    def keep_body(self, obj: Object) -> None:
        self._bodies[Place.of(obj)] = obj

    def note(self, change: Change) -> None:
        if not (self._asked or self._bodies):
            return
        obj, place = change.object, Place.of(change.object)
        if change.type == "DELETED" or not self.body(obj):
            self._bodies.pop(place, None)
        keys = set(self._readers.get(place, ()))
        for state in (obj, change.old or obj) if self._queries else ():
            for namespace in {None, place.namespace}:
                for label in ("", *entries(state.labels)):
                    for query in self._queries.get((place.kind, namespace, label), ()):
                        if query.selector.matches(state.labels):
                            keys |= self._readers[query]
        for key in keys:
            self._wake(key, change)


def _unfile(index: dict[T, set[V]], entry: T, value: V) -> None:
    index[entry].remove(value)
    if not index[entry]:
        del index[entry]

"""What handlers have read: who runs again when it changes, and the bodies fetched for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from finis._base.kind import Kind
from finis._base.objects import Change, Object
from finis._base.selectors import Selector
from finis._controller.needs import Place, Query
from finis._loop.key import Key

T = TypeVar("T")


def place_of(obj: Object) -> Place:
    return Place(obj.kind, obj.namespace, obj.name)


class Related:
    def __init__(self, wake: Callable[[Key], None]) -> None:
        self._wake = wake
        self._asked: dict[Key, set[Place | Query]] = {}
        self._by_place: dict[Place, set[Key]] = {}
        # By scope first, so that a change is not tried against every object's own selector.
        self._by_query: dict[tuple[Kind, str | None], dict[Selector, set[Key]]] = {}
        self._bodies: dict[Place, Object] = {}

    def depend(self, key: Key, on: Place | Query) -> None:
        """Call before reading, so that a change during the read is not lost."""
        self._asked.setdefault(key, set()).add(on)
        if isinstance(on, Place):
            self._by_place.setdefault(on, set()).add(key)
        else:
            self._by_query.setdefault(on[:2], {}).setdefault(on.selector, set()).add(key)

    def keep_only(self, key: Key, still: set[Place | Query]) -> None:
        """After a pass: forget what it no longer read."""
        for on in self._asked.pop(key, still) - still:
            if isinstance(on, Place):
                _unfile(self._by_place, on, key)
            else:
                _unfile(self._by_query[on[:2]], on.selector, key)
                if not self._by_query[on[:2]]:
                    del self._by_query[on[:2]]
        if still:
            self._asked[key] = still

    def body(self, metadata: Object) -> Object | None:
        """The whole object, if the one that we have is in exactly this state."""
        kept = self._bodies.get(place_of(metadata))
        same = kept and (kept.uid, kept.resource_version) == (
            metadata.uid,
            metadata.resource_version,
        )
        return kept if same else None

    def keep_body(self, obj: Object) -> None:
        self._bodies[place_of(obj)] = obj

    def note(self, change: Change) -> None:
        if not (self._asked or self._bodies):
            return
        obj, place = change.object, place_of(change.object)
        if change.type == "DELETED" or not self.body(obj):
            self._bodies.pop(place, None)
        keys = set(self._by_place.get(place, ()))
        states = (obj, change.old) if change.old else (obj,)
        for namespace in {None, place.namespace} if self._by_query else ():
            for selector, asking in self._by_query.get((place.kind, namespace), {}).items():
                if any(selector.matches(state.labels) for state in states):
                    keys |= asking
        for key in keys:
            self._wake(key)


def _unfile(index: dict[T, set[Key]], entry: T, key: Key) -> None:
    index[entry].remove(key)
    if not index[entry]:
        del index[entry]

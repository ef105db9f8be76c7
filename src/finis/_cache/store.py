"""The objects of one watch, with this process's own writes shown ahead of it.

A write's reply is shown at once and stays until the watch has caught up with its resourceVersion,
so a pass reads what the last one wrote without waiting and without a request.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import cast

from finis._base.objects import Change, Object
from finis._base.selectors import Selector, entries
from finis._cache.table import Indexer, Name, Table

# A reader that goes through more objects than this will come again, and decode them each time.
_FEW = 16


@dataclass(slots=True)
class _Ahead:
    """What we know of one name that the watch has yet to show."""

    version: int
    written: Object
    gone: bool
    watched: Object | None


class Store:
    def __init__(self) -> None:
        self._shown = Table()
        self._ahead: dict[Name, _Ahead] = {}
        self._cursor = 0

    def __len__(self) -> int:
        return len(self._shown.names())

    def get(self, namespace: str | None, name: str) -> Object | None:
        return self._shown.get((namespace, name))

    def watched(self, namespace: str | None, name: str) -> Object | None:
        """What the watch alone has shown, without the replies that have run ahead of it."""
        ahead = self._ahead.get((namespace, name))
        return ahead.watched if ahead else self._shown.get((namespace, name))

    def all(self) -> Iterable[Object]:
        """One after another, for a reader that comes seldom and keeps none of them."""
        return self._shown.all()

    def matching(self, namespace: str | None, selector: Selector) -> list[Object]:
        """Those of one namespace or of all, in order. Only the smallest index entry is searched."""
        shown = self._shown
        options = [[shown.filed(_labels, entry) for entry in need] for need in selector.needs()]
        if namespace or not options:
            options.append([shown.filed(_namespace, namespace) if namespace else shown.names()])
        names = {name for part in min(options, key=lambda o: sum(map(len, o))) for name in part}
        if len(names) > _FEW:
            shown.stay_decoded()
        return [
            obj
            for obj in shown.named(names)
            if namespace in (None, obj.namespace) and selector.matches(obj.labels)
        ]

    def by(self, indexer: Indexer, value: str) -> list[Object]:
        """The objects that `indexer` files under `value`, in order."""
        return self._shown.named(self._shown.filed(indexer, value))

    def saw(self, obj: Object, *, deleted: bool) -> Change | None:
        """Take one event of the watch."""
        name = (obj.namespace, obj.name)
        self._cursor = _number(obj.resource_version)
        ahead = self._ahead.get(name)
        old = ahead.watched if ahead else self._shown.get(name)
        self._watched(name, None if deleted else obj)
        if deleted:
            return Change("DELETED", obj, old) if old else None
        return Change("MODIFIED" if old else "ADDED", obj, old)

    def advance(self, resource_version: str) -> None:
        """Take a bookmark: the watch has shown everything up to here."""
        self._cursor = _number(resource_version)
        for name, ahead in list(self._ahead.items()):
            self._watched(name, ahead.watched)

    def replace(self, objects: Iterable[Object], resource_version: str) -> Iterator[Change]:
        """Take a whole list, and say what it changes. Read that before the store changes again."""
        cursor = _number(resource_version)
        if cursor < self._cursor:
            # The kind is gone or etcd was restored: the watch will never reach our versions.
            for pending in self._ahead.values():
                pending.version, pending.gone = 0, False
        self._cursor = cursor
        unlisted = self._shown.names() | self._ahead.keys()
        # A new object stands by its name alone, or a first list would be decoded all at once.
        changes: list[Change | Name] = []
        for obj in objects:
            name = (obj.namespace, obj.name)
            unlisted.discard(name)
            changes += self._relisted(name, obj)
        for name in unlisted:
            changes += self._relisted(name, None)
        return (
            change
            if isinstance(change, Change)
            else Change("ADDED", cast("Object", self.watched(*change)), listed=True)
            for change in changes
        )

    def has_seen(self, obj: Object) -> bool:
        """Whether the watch or an earlier reply has got as far as this state."""
        return 0 < _number(obj.resource_version) <= self._known((obj.namespace, obj.name))

    def wrote(self, obj: Object, *, belongs: bool) -> None:
        """Take a write's reply. `belongs` is false where the watch would filter this state out."""
        name = (obj.namespace, obj.name)
        version, ahead = _number(obj.resource_version), self._ahead.get(name)
        # The watch may be past this reply already, even past the object's deletion.
        if version <= self._known(name) or (ahead and ahead.gone and ahead.written.uid == obj.uid):
            return
        if belongs or name in self._shown.names():
            self._run_ahead(name, obj, version, gone=False, show=obj if belongs else None)

    def removed(self, obj: Object, *, belongs: bool) -> None:
        """Hide a UID that is gone from the server, until the watch drops it too."""
        name = (obj.namespace, obj.name)
        version, shown = _number(obj.resource_version), self._shown.get(name)
        if (shown and shown.uid == obj.uid) or (belongs and version > self._known(name)):
            self._run_ahead(name, obj, version, gone=True, show=None)

    def _relisted(self, name: Name, new: Object | None) -> list[Change | Name]:
        old, ahead = self._shown.get(name), self._ahead.get(name)
        changes: list[Change | Name] = []
        if ahead:
            earlier = ahead.watched
            old = ahead.written if ahead.version <= self._cursor else earlier
            if earlier and all(earlier.uid != other.uid for other in (old, new) if other):
                # A reply showed its namesake, and the watch never told of its end.
                changes.append(Change("DELETED", earlier, earlier, listed=True))
        elif old and new and (old.uid, old.resource_version) == (new.uid, new.resource_version):
            return changes
        self._watched(name, new)
        if old and not (new and new.uid == old.uid):
            changes.append(Change("DELETED", old, old, listed=True))
            old = None
        if new:
            changes.append(Change("MODIFIED", new, old, listed=True) if old else name)
        return changes

    def _known(self, name: Name) -> int:
        ahead = self._ahead.get(name)
        return max(self._cursor, ahead.version) if ahead else self._cursor

    def _run_ahead(
        self, name: Name, obj: Object, version: int, *, gone: bool, show: Object | None
    ) -> None:
        earlier = self._ahead.get(name)
        watched = earlier.watched if earlier else self._shown.get(name)
        self._ahead[name] = _Ahead(max(version, self._known(name)), obj, gone, watched)
        self._shown.put(name, show)

    def _watched(self, name: Name, obj: Object | None) -> None:
        if ahead := self._ahead.get(name):
            # Removing the last finalizer answers with the old resourceVersion, so only the UID
            # tells whether the watch has seen that removal.
            lingers = ahead.gone and obj is not None and obj.uid == ahead.written.uid
            if self._cursor < ahead.version or lingers:
                ahead.watched = obj
                return
            del self._ahead[name]
        self._shown.put(name, obj)


def _namespace(obj: Object) -> Iterable[str]:
    return (obj.namespace or "",)


def _labels(obj: Object) -> Iterable[str]:
    return entries(obj.labels)


def _number(resource_version: str) -> int:
    # Those of one resource are ordered integers. An aggregated API whose are not gets no overlay.
    return int(resource_version) if resource_version.isdecimal() else 0

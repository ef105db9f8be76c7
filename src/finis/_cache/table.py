"""Objects of one kind by name and by index, in little memory."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, KeysView

from finis._base.kind import Kind
from finis._base.objects import Object, raw_json

Name = tuple[str | None, str]
Indexer = Callable[[Object], Iterable[str]]

# A changed object is read several times within moments, and then often not for days.
_DECODED = 256


class Table:
    """Decoded metadata weighs about as much as a small object, so most are kept as bytes alone."""

    _kind: Kind

    def __init__(self) -> None:
        self._rows: dict[Name, Object | bytes] = {}
        self._recent: OrderedDict[Name, None] | None = OrderedDict()
        self._indexes: dict[Indexer, _Index] = {}

    def names(self) -> KeysView[Name]:
        return self._rows.keys()

    def get(self, name: Name) -> Object | None:
        row = self._rows.get(name)
        return Object(self._kind, row) if isinstance(row, bytes) else row

    def all(self) -> Iterator[Object]:
        for row in self._rows.values():
            yield Object(self._kind, row) if isinstance(row, bytes) else row

    def named(self, names: Iterable[Name]) -> list[Object]:
        """In order of namespace and name."""
        return [obj for obj in map(self.get, sorted(names)) if obj]

    def filed(self, indexer: Indexer, value: str) -> Collection[Name]:
        """The names that `indexer` files under `value`. An index is built on its first use."""
        index = self._indexes.get(indexer)
        if index is None:
            index = _Index()
            for name, obj in zip(self._rows, self.all(), strict=True):
                index.move(name, set(), set(indexer(obj)))
            self._indexes[indexer] = index
        return index.names(value)

    def put(self, name: Name, obj: Object | None) -> None:
        """Store the state of a name, or for None that it has none."""
        old = self.get(name) if self._indexes else None
        if obj is None:
            self._rows.pop(name, None)
        else:
            self._rows[name], self._kind = obj, obj.kind
            self._touch(name)
        for indexer, index in tuple(self._indexes.items()):
            try:
                index.move(name, set(indexer(old) if old else ()), set(indexer(obj) if obj else ()))
            except Exception:
                # The watch is shared, and must go on. Whoever reads the index next builds it anew
                # and gets the error, rather than an answer that leaves this object out.
                del self._indexes[indexer]

    def stay_decoded(self) -> None:
        """For a reader that goes through all objects, and would decode them all each time."""
        if self._recent is not None:
            self._recent = None
            for name, obj in zip(self._rows, self.all(), strict=True):
                self._rows[name] = obj

    def _touch(self, name: Name) -> None:
        if self._recent is not None:
            self._recent[name] = None
            self._recent.move_to_end(name)
            if len(self._recent) > _DECODED:
                idle, _ = self._recent.popitem(last=False)
                if isinstance(row := self._rows.get(idle), Object):
                    self._rows[idle] = raw_json(row)


class _Index:
    def __init__(self) -> None:
        # Most values, such as an owner's UID, have one name, and a set of one takes 216 bytes.
        self._filed: dict[str, Name | set[Name]] = {}

    def names(self, value: str) -> Collection[Name]:
        found = self._filed.get(value, set())
        return found if isinstance(found, set) else (found,)

    def move(self, name: Name, before: set[str], after: set[str]) -> None:
        for value in before - after:
            found = self._filed[value]
            if isinstance(found, set) and len(found) > 1:
                found.remove(name)
            else:
                del self._filed[value]
        for value in after - before:
            found = self._filed.setdefault(value, name)
            if isinstance(found, set):
                found.add(name)
            elif found != name:
                self._filed[value] = {found, name}

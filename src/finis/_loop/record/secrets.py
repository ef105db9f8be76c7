"""One record: a fixed set of Secrets, written in batches, which several processes may share."""

from __future__ import annotations

import asyncio
import base64
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from finis._base.errors import ApiError, Conflict, Error, Forbidden, InputError, NotFound
from finis._base.resource import Resource
from finis._kube.api import Api
from finis._kube.concurrency import each
from finis._loop.record.entries import Entry, Id, empty_secret, pack, secret_names, unpack
from finis._loop.record.home import mark_home, unmark_home
from finis.kinds import Secret
from finis.names import RECORD_KEY, RECORD_LABEL

SECRETS = Resource(Secret, "secrets", namespaced=True)
# A Secret is filled to the first size before the next is begun. Above the second it takes no new
# entry, so that those in it can still grow.
_SMALL, _FULL = 8_000, 800_000
# A write sends again all that the Secret held. Spacing the writes by those bytes makes their sum
# grow with the time that a burst lasts, and not with the square of its size. An idle record has
# half a second to spend, so a lone object never waits.
_BYTES_A_SECOND, _LEAST_BYTES, _CREDIT_SECONDS = 50_000, 4_000, 0.5
# Or one large object would hold up all others.
_LONGEST_PAUSE = 2
_REFUSED_SECONDS = 10
_ATTEMPTS = 10


@dataclass(eq=False)
class _Page:
    """One Secret, as it was last read or written."""

    name: str
    entries: dict[Id, Entry] = field(default_factory=dict)
    # None while it does not exist.
    metadata: dict[str, Any] | None = None
    size: int = 0
    current: bool = False
    refusal: Error | None = None
    refused_at: float = 0


@dataclass
class _Batch:
    awaited: set[Id] = field(default_factory=set)
    failures: dict[Id, Error] = field(default_factory=dict)
    done: bool = False


class Record:
    """`put` and `drop` change it in memory, and the next write to that Secret takes them along."""

    def __init__(
        self, api: Api, namespace: str, name: str, warn: Callable[[Error], None] | None = None
    ) -> None:
        self.namespace, self.name = namespace, name
        self.loaded, self.loaded_at = False, 0.0
        # Counts the reads, which are what brings other processes' entries.
        self.reads = 0
        self._api, self._warn = api, warn
        young, orphans = secret_names(name)
        self._young, self._orphans = list(map(_Page, young)), list(map(_Page, orphans))
        self._pages = [*self._young, *self._orphans]
        self._homes: dict[Id, _Page] = {}
        self._loops: set[str] = set()
        self._changes: dict[Id, Entry | None] = {}
        self._batch = _Batch()
        self._turn = asyncio.Lock()
        self._free_at = 0.0
        self._said = ""
        self._vouched = False

    def __iter__(self) -> Iterator[Entry]:
        return filter(None, [self.get(id_) for id_ in self._homes.keys() | self._changes.keys()])

    def get(self, id_: Id) -> Entry | None:
        if id_ in self._changes:
            return self._changes[id_]
        home = self._homes.get(id_)
        return home.entries.get(id_) if home else None

    def of(self, uid: str) -> list[Entry]:
        """Each Loop's entry for an object, orphans aside."""
        return [entry for loop in self._loops if (entry := self.get(Id(loop, uid)))]

    def is_saved(self, id_: Id) -> bool:
        return id_ not in self._changes

    @property
    def unsaved(self) -> list[Id]:
        return list(self._changes)

    @property
    def refusals(self) -> list[Error]:
        """Why some of its Secrets could not be read or written."""
        return [page.refusal for page in self._pages if page.refusal]

    def put(self, entry: Entry) -> None:
        self._loops.add(entry.loop)
        self._changes[entry.id] = entry

    def drop(self, id_: Id) -> None:
        if id_ in self._homes:
            self._changes[id_] = None
        else:
            self._changes.pop(id_, None)

    async def load(self, *, again: bool = False) -> None:
        """Read it. A Secret that is forbidden or damaged counts as empty, and is in `refusals`."""

        async def read(page: _Page) -> None:
            try:
                await self._read(page)
            except (Forbidden, InputError) as error:
                self._refused(page, error)

        async with self._turn:
            if again or not self.loaded:
                await each(self._pages, read)
                self.loaded, self.loaded_at = True, time.monotonic()

    async def save(self, *ids: Id) -> None:
        """Store these changes, or raise why not. All who wait at the same time share one write."""
        if not (ids := tuple(id_ for id_ in ids if id_ in self._changes)):
            return
        batch = self._batch
        batch.awaited.update(ids)
        async with self._turn:
            if not batch.done:
                if not batch.awaited.isdisjoint(self._changes):
                    await asyncio.sleep(self._free_at - time.monotonic())
                if batch is self._batch:
                    self._batch = _Batch()
                await self._write_batch(batch)
                batch.done = True
        for id_ in ids:
            if failure := batch.failures.get(id_):
                raise Error(str(failure))

    async def vouch(self) -> None:
        """Try to show `finis orphans` that the controller itself keeps this record."""
        if not self._vouched:
            with suppress(Error):
                await mark_home(self._api, self.namespace, self.name)
                self._vouched = True

    async def remove(self) -> None:
        """Delete its Secrets, unless any has entries."""
        async with self._turn:
            await each(self._pages, self._read)
            if any(self):
                return
            await unmark_home(self._api, self.namespace, self.name)
            for page in self._pages:
                if (found := await self._api.find(SECRETS, self.namespace, page.name)) and (
                    RECORD_KEY not in found.get("data", {})
                ):
                    await self._api.delete(SECRETS, found)

    async def _write_batch(self, batch: _Batch) -> None:
        full = Error(f"the Secrets finis-{self.name}-* in {self.namespace} have no room for it")
        # The fullest of the small ones first, and then the emptiest.
        young = sorted(self._young, key=lambda p: -p.size if p.size < _SMALL else p.size)
        # Orphans that overflow their own Secrets may take half of the others, and no more.
        spare = self._young[len(self._young) // 2 :]
        for orphans, pages in ((False, young), (True, [*self._orphans, *spare])):
            left = {id_ for id_ in batch.awaited if id_.orphan == orphans and id_ in self._changes}
            for page in pages:
                if not (due := {id_ for id_ in left if self._belongs(id_, page)}):
                    continue
                try:
                    written = await self._write(page, orphans)
                except Error as error:
                    batch.failures |= dict.fromkeys(due, error)
                else:
                    left.difference_update(written)
                    for id_ in due:
                        batch.failures.pop(id_, None)
            for id_ in left & self._changes.keys():
                batch.failures.setdefault(id_, full)

    def _belongs(self, id_: Id, page: _Page) -> bool:
        home = self._homes.get(id_)
        return home is page if home else page.size < _FULL

    async def _write(self, page: _Page, orphans: bool) -> Collection[Id]:
        """Store the changes that belong in this Secret and fit. Returns which those were."""
        if page.refusal and time.monotonic() < page.refused_at + _REFUSED_SECONDS:
            raise Error(str(page.refusal))
        attempts = 0
        while True:
            attempts += 1
            try:
                if not page.current:
                    await self._read(page)
                return await self._send(page, orphans)
            except (ApiError, InputError) as error:
                # NotFound on an update says that it was deleted, and on a create its namespace.
                raced = isinstance(error, (Conflict, NotFound) if attempts == 1 else Conflict)
                if raced and attempts < _ATTEMPTS:
                    continue
                if not raced and (isinstance(error, InputError) or 400 <= error.code < 429):
                    self._refused(page, error)
                raise

    async def _send(self, page: _Page, orphans: bool) -> Collection[Id]:
        changes = {
            id_: change
            for id_, change in self._changes.items()
            if id_.orphan == orphans and self._belongs(id_, page)
        }
        while True:
            entries = {id_: entry for id_, entry in (page.entries | changes).items() if entry}
            if (packed := pack(entries.values())) is not None or not changes:
                break
            # The largest wait for another Secret, or for room.
            by_size = sorted(changes, key=lambda id_: len(c.body) if (c := changes[id_]) else 0)
            changes = {id_: changes[id_] for id_ in by_size[: len(by_size) // 2]}
        if packed is not None and changes and entries != page.entries:
            # Before the request, which may land though its reply is lost.
            self._homes |= dict.fromkeys(changes, page)
            page.current = False
            now = time.monotonic()
            cost = min(max(page.size, _LEAST_BYTES) / _BYTES_A_SECOND, _LONGEST_PAUSE)
            self._free_at = max(self._free_at, now - _CREDIT_SECONDS) + cost
            page.metadata = await self._request(page, packed if entries else None)
            page.entries, page.size, page.current = entries, len(packed), True
            page.refusal, self._said = None, ""
        for id_, change in changes.items():
            if id_ in self._changes and self._changes[id_] is change:
                del self._changes[id_]
            if change is None:
                self._homes.pop(id_, None)
        return changes.keys()

    async def _request(self, page: _Page, packed: bytes | None) -> dict[str, Any]:
        api = replace(self._api, metadata_replies=True)
        secret = empty_secret(self.name, self.namespace, page.name)
        if packed:
            secret["data"] = {RECORD_KEY: base64.b64encode(packed).decode()}
        if page.metadata is None:
            reply = await api.create(SECRETS, self.namespace, secret)
        else:
            secret["metadata"] = {k: v for k, v in page.metadata.items() if k != "managedFields"}
            reply = await api.replace(SECRETS, self.namespace, page.name, secret)
        metadata: dict[str, Any] = reply["metadata"]
        return metadata

    async def _read(self, page: _Page) -> None:
        if page.current and page.metadata and page.size > _SMALL:
            head = await self._api.find(SECRETS, self.namespace, page.name, metadata_only=True)
            if head and head.resource_version == page.metadata["resourceVersion"]:
                return
        found = await self._api.find(SECRETS, self.namespace, page.name)
        if found and RECORD_LABEL not in found.labels:
            raise InputError(f"{found} lacks the label {RECORD_LABEL}, so it is left alone")
        packed = base64.b64decode((found and found.get("data", {}).get(RECORD_KEY)) or "")
        entries = {entry.id: entry for entry in unpack(packed, str(found))} if packed else {}
        if found is None:
            # Deleting the Secret is no decision about any of them: they are stored again.
            self._changes = page.entries | self._changes
        self._leave(page, entries)
        self._homes |= dict.fromkeys(entries, page)
        self._loops.update(id_.loop for id_ in entries)
        page.entries, page.size, page.current = entries, len(packed), True
        page.metadata, page.refusal = found["metadata"] if found else None, None
        self.reads += 1

    def _leave(self, page: _Page, staying: Collection[Id]) -> None:
        for id_ in [id_ for id_, home in self._homes.items() if home is page]:
            if id_ not in staying:
                del self._homes[id_]
                if self._changes.get(id_, True) is None:
                    del self._changes[id_]

    def _refused(self, page: _Page, error: Error) -> None:
        # What was on its way there is free to go to another.
        self._leave(page, page.entries)
        page.refusal, page.refused_at, page.current = error, time.monotonic(), False
        if self._warn and (said := str(error).replace(page.name, "")) != self._said:
            self._said = said
            self._warn(error)

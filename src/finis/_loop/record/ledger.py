"""A running Loop's side of the record: it hears each change, and stands before each pass."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING

from finis._base.errors import Error, Wait
from finis._base.kind import Kind
from finis._base.objects import Change, Object, Ref, view
from finis._base.selectors import Selector
from finis._cache.store import Store
from finis._loop.key import Key
from finis._loop.record import youth
from finis._loop.record.cleanup import Cleanup
from finis._loop.record.departures import Departure, Departures, inherited
from finis._loop.record.entries import Entry, Id, Making, entry_for, number
from finis._loop.record.history import FORCED, Verdict
from finis._loop.record.secrets import Record
from finis._loop.writes import current_pass

if TYPE_CHECKING:
    from finis._loop.context import LoopContext
    from finis._loop.runner import Runner

_log = logging.getLogger("finis")
TEND_SECONDS = 5.0
_REREAD_SECONDS = 120
_CLOSING_SECONDS = 2


class Ledger:
    def __init__(self, runner: Runner, cleanup: Cleanup, record: Record) -> None:
        self._runner, self._cleanup, self._record = runner, cleanup, record
        self._name = runner.loop.name
        self._api = runner.context.kube._api
        self._youth = youth.Youth(self._api)
        self._departures = Departures(runner, cleanup, record, self._held)
        # Keys whose running pass began on an object without our finalizers.
        self._bare: set[Key] = set()
        # Each orphan's key, with the namesake that is known not to meet its cleanup.
        self._orphaned: dict[Key, str] = {}
        self._reads = -1

    def saw(self, change: Change) -> None:
        """Take a change to one of the Loop's own objects."""
        obj, old = change.object, change.old
        if not self._is_ours(Key.of(obj)):
            return
        held = self._held(obj)
        if change.type == "DELETED":
            self._went(change, held)
            return
        had = self._held(old) if old and old.uid == obj.uid else ()
        # A list's `old` may be a reply, which began no youth.
        if held and (change.listed or not had):
            now = self._api.transport.server_now()
            self._youth.begin(obj, youth.seconds_held(obj, held, now) if change.listed else 0)
        self._youth.watched(obj)
        lost = tuple(name for name in had if name not in obj.finalizers) if obj.deleting else ()
        if old and not self._is_released(obj, lost):
            # Across a gap in the watch, it may have been released before it was deleted.
            forced = Verdict("orphan", old, FORCED) if old.deleting or held else None
            self._departures.add(Departure(old, lost, forced))
        elif had or held:
            self._follow(obj, held)

    async def handle(self, key: Key, ctx: LoopContext) -> float | None:
        """One pass: first on those that went under this name, then the Loop's own."""
        runner, departures = self._runner, self._departures
        obj = self._cached(key)
        try:
            await self._catch_up()
        except Error:
            # No cleanup waits for the record.
            if not (obj and obj.deleting):
                raise
        if succeeds := key in departures.waiting:
            if (after := await departures.settle(key)) is not None or runner.stopping:
                return after
            # Whether it left an orphan shows at the next read, which this asks for.
            self._orphaned.setdefault(key, "")
        if obj := self._cached(key):
            watched = self._watched(obj)
            if not (watched and watched.uid == obj.uid):
                # Only a reply has shown it. A predecessor's end may yet call for a cleanup.
                return 0.1
            if succeeds or self._orphaned.get(key, obj.uid) != obj.uid:
                await self._await_orphans(key, obj)
                if key in departures.waiting:
                    # It went meanwhile, and the pass that this has asked for comes first.
                    return None
            if not self._held(obj):
                self._bare.add(key)
        try:
            # The Lease may have run out during the waits above.
            runner.runtime.fence()
            return await runner.loop.handle(key, ctx)
        finally:
            self._bare.discard(key)

    async def record(self, obj: Object) -> None:
        key, held = Key.of(obj), self._held(obj)
        if obj.deleting:
            await self._record_deleting(key, obj, held)
        elif held:
            await self._record_living(key, obj, held)
            if running := current_pass.get():
                record = self._record
                running.making = lambda: Making(
                    self._entry(obj, held), record.namespace, record.name
                )

    async def _record_living(self, key: Key, obj: Object, held: tuple[str, ...]) -> None:
        if key in self._bare and self._was_missed(key, obj):
            self._departures.add(Departure(obj, held))
        watched = self._watched(obj)
        if key in self._bare or not (watched and watched.uid == obj.uid and self._held(watched)):
            # The watch has yet to show the finalizer.
            self._bare.discard(key)
            self._youth.begin(obj)
        if obj.uid not in self._youth:
            return
        id_ = Id(self._name, obj.uid)
        known = self._record.get(id_)
        newest = max(self.current(obj) or obj, obj, key=lambda o: number(o.resource_version))
        entry = self._entry(newest, held)
        if not (known and known.body == entry.body):
            self._record.put(entry)
        if self._record.is_saved(id_):
            return
        try:
            async with self._runner.slots.lent():
                await self._record.save(id_)
        except Error as error:
            for uid in await self._youth.outgrown([obj.uid]):
                self._record.drop(Id(self._name, uid))
            # Youth also ends with the object, whose cleanup only this process would know to run.
            if obj.uid in self._youth or not self._is_known(key, obj.uid):
                raise Wait(
                    f"for {youth.WINDOW:g}s after its finalizer was added, a DELETE can still "
                    f"remove it, and it cannot be recorded: {error}",
                    min(max(self._youth.left(obj.uid), 0.5), TEND_SECONDS),
                ) from None
        self._runner.runtime.fence()

    def releasing(self, obj: Object, names: Collection[str]) -> None:
        """This process is about to take these finalizers off."""
        if obj.kind in self._runner.loop.kinds and (held := self._held(obj)):
            self._follow(obj, held)
            watched = self._watched(obj)
            # Otherwise no event is to come that would make us forget it again.
            known = (watched and watched.uid == obj.uid) or Key.of(obj) in self._departures.waiting
            if obj.deleting and known and (ours := {*held} & {*names}):
                self._departures.released.setdefault(obj.uid, set()).update(ours)

    def current(self, obj: Object) -> Object | None:
        """That object as the cache has it."""
        cached = self._cached(Key.of(obj)) if self._is_listed(obj.kind) else None
        return cached if cached and cached.uid == obj.uid else None

    def unfinished(self) -> list[Object]:
        """Objects that are gone and may yet be cleaned up. Raises `Wait` until those are known."""
        if self._reads < 0:
            raise Wait("the record has not been read yet", seconds=1)
        return [each.state for waiting in self._departures.waiting.values() for each in waiting]

    def orphans(self) -> list[Entry] | None:
        """None until the record has been read."""
        return None if self._reads < 0 else [e for e, _ in self._ours() if e.state == "orphan"]

    async def tend(self) -> None:
        """Drop the entries whose time is up, and store what no pass has waited for."""
        while True:
            try:
                unread = time.monotonic() - self._record.loaded_at > _REREAD_SECONDS
                if self._reads >= 0 and (self._orphaned or self._departures.waiting or unread):
                    # Only a read shows what `finis orphans`, or a former leader, has done.
                    await self._record.load(again=True)
                await self._catch_up()
                self._departures.notice_decisions()
                for uid in await self._youth.expire(self._awaits_news):
                    if (entry := self._record.get(Id(self._name, uid))) and entry.state == "young":
                        self._outlived(entry)
                await self._save_all()
            except Error as error:
                _log.debug("%s: cannot tend the record: %s", self._name, error)
            await asyncio.sleep(TEND_SECONDS)

    async def close(self) -> None:
        with suppress(Error, TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS):
                await self._save_all()
        self._departures.report_unrecorded()

    def _awaits_news(self, kind: Kind, ref: Ref) -> bool:
        key = Key(kind, ref.namespace, ref.name)
        return key in self._departures.waiting or self._is_known(key, ref.uid)

    def _is_known(self, key: Key, uid: str | None) -> bool:
        store = self._store(key.kind, key.namespace)
        states = (store.get(key.namespace, key.name), store.watched(key.namespace, key.name))
        return any(state and state.uid == uid for state in states)

    def _was_missed(self, key: Key, obj: Object) -> bool:
        """Whether a list dropped it before the reply came that showed its finalizer."""
        passed = self._store(key.kind, key.namespace).has_seen(obj)
        return passed and not (self._is_known(key, obj.uid) or self._departures.find(key, obj.uid))

    def _outlived(self, entry: Entry) -> None:
        for key in self._keys(entry):
            if self._is_known(key, entry.uid):
                self._record.drop(entry.id)
            elif not self._departures.find(key, entry.uid):
                # Only replies ever showed it, so nothing has told how it went.
                self._take_on(entry, key)

    async def _save_all(self) -> None:
        await self._record.save(*(id_ for id_ in self._record.unsaved if id_.loop == self._name))

    def _went(self, change: Change, held: tuple[str, ...]) -> None:
        obj = change.object
        self._youth.end(obj.uid)
        departures, entry = self._departures, self._record.get(Id(self._name, obj.uid))
        young = entry if change.listed and entry and entry.state == "young" else None
        if young and not {*young.finalizers} <= {*held} and _is_as_new(young, obj):
            # The cache lost the reply that added the finalizer, to a reply about a namesake.
            obj = young.object(obj.kind)
            held = self._held(obj)
        if self._is_released(obj, held):
            if not departures.find(Key.of(obj), obj.uid):
                departures.released.pop(obj.uid, None)
                # Another installation that shares the record may owe it a cleanup.
                if entry and {*entry.finalizers} & {*obj.finalizers} <= {*held}:
                    self._drop_young(obj)
        elif change.listed or self._runner.loop.selector:
            # An object that merely stops matching a selector is shown as deleted too.
            departures.add(Departure(obj, held))
        else:
            verdict = Verdict("orphan", obj, FORCED) if obj.deleting else Verdict("overtaken", obj)
            departures.add(Departure(obj, held, verdict))

    def _is_released(self, obj: Object, names: Collection[str]) -> bool:
        return not names or self._departures.released.get(obj.uid, set()).issuperset(names)

    def _follow(self, obj: Object, held: tuple[str, ...]) -> None:
        """Keep an entry up with its object, for the next write to take along."""
        known = self._record.get(Id(self._name, obj.uid))
        if known and known.state == "young" and not _is_as_new(known, obj):
            if not held:
                self._drop_young(obj)
            elif (entry := self._entry(obj, held)).body != known.body:
                self._record.put(entry)

    def _entry(self, obj: Object, held: tuple[str, ...]) -> Entry:
        return entry_for(self._name, "young", self._cleanup._believed(obj), held)

    def _drop_young(self, obj: Object) -> None:
        id_ = Id(self._name, obj.uid)
        # It stands in for an orphan that could not be stored.
        if self._record.is_saved(id_._replace(orphan=True)):
            self._record.drop(id_)

    async def _record_deleting(self, key: Key, obj: Object, held: tuple[str, ...]) -> None:
        departure = self._departures.find(key, obj.uid)
        if departure and departure.cleaning:
            departure.state = view(obj)
            await self._departures.keep(departure)
            return
        # A cleanup is about to run, so an earlier decision to do without one no longer counts.
        self._departures.released.get(obj.uid, set()).difference_update(held)
        self._follow(obj, held)

    async def _catch_up(self) -> None:
        """Read the record, and take on the entries that an earlier process left in it."""
        if not self._record.loaded:
            await self._record.load()
        if self._reads == self._record.reads:
            return
        first, self._reads = self._reads < 0, self._record.reads
        orphaned, departures = {}, self._departures
        for entry, key in self._ours():
            if entry.state == "orphan":
                orphaned[key] = self._orphaned.get(key, "")
            elif (first or entry.uid not in self._youth) and not departures.find(key, entry.uid):
                self._take_on(entry, key)
        self._orphaned = orphaned
        if first and orphaned:
            said = "%s: objects that went without their cleanup: %d; `finis orphans` lists them"
            _log.warning(said, self._name, len(orphaned))

    def _take_on(self, entry: Entry, key: Key) -> None:
        cached, state = self._cached(key), entry.object(key.kind)
        if not Selector(self._runner.loop.selector).matches(state.labels):
            # Loops that split a kind by their selectors share a record.
            return
        if cached and cached.uid == entry.uid and self._held(cached):
            # The other process's clock is not ours.
            self._youth.begin(cached)
        elif self._held(state) and not self._record.get(entry.id._replace(orphan=True)):
            self._departures.add(inherited(entry, state))
        elif self._held(state):
            self._drop_young(state)

    def _ours(self) -> list[tuple[Entry, Key]]:
        """Shards, and installations that split a kind, share a record."""
        own = (entry for entry in self._record if entry.loop == self._name)
        return [(entry, key) for entry in own for key in self._keys(entry) if self._is_ours(key)]

    def _keys(self, entry: Entry) -> list[Key]:
        kinds = filter(entry.is_of, self._runner.loop.kinds)
        return [Key(kind, entry.namespace, entry.name) for kind in kinds]

    def _is_ours(self, key: Key) -> bool:
        namespaces = self._runner.context.namespaces
        elsewhere = namespaces and key.namespace and key.namespace not in namespaces
        return not elsewhere and self._runner.in_shard(key)

    async def _await_orphans(self, key: Key, namesake: Object) -> None:
        """`finis orphans` claims an orphan, then looks for a namesake. This is the reverse."""
        try:
            await self._record.load(again=True)
        except Error:
            if namesake.deleting:
                return
            raise
        now = self._api.transport.server_now()
        for entry, its_key in self._ours():
            if its_key == key and entry.claimed_until and entry.claimed_until > now:
                raise Wait("`finis orphans` is cleaning up after its predecessor", seconds=2)
        self._orphaned[key] = namesake.uid

    def _held(self, obj: Object) -> tuple[str, ...]:
        try:
            return self._cleanup._on(obj)
        except Exception:
            _log.exception("%s: cannot tell which finalizers on %s are its own", self._name, obj)
            return ()

    def _is_listed(self, kind: Kind) -> bool:
        return kind in self._runner.loop.kinds and self._runner.context.cache(kind).ready

    def _cached(self, key: Key) -> Object | None:
        if key.kind not in self._runner.loop.kinds:
            return None
        return self._runner.context.cache(key.kind).get(key.name, namespace=key.namespace)

    def _watched(self, obj: Object) -> Object | None:
        """The last state under that name that `saw` was told. A reply can be newer."""
        return self._store(obj.kind, obj.namespace).watched(obj.namespace, obj.name)

    def _store(self, kind: Kind, namespace: str | None) -> Store:
        return self._runner.context.cache(kind)._informer_for(namespace).store


def _is_as_new(entry: Entry, obj: Object) -> bool:
    version = obj.resource_version
    return entry.resource_version == version or number(entry.resource_version) > number(version)

"""Objects that went with a Loop's finalizer on them, or lost it: clean up, keep, or forget."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from finis._base import metrics
from finis._base.errors import Error
from finis._base.objects import Object, view
from finis._loop.key import Key
from finis._loop.record.cleanup import Cleanup
from finis._loop.record.entries import Entry, Id, as_deleted, entry_for, with_notes_of
from finis._loop.record.history import Verdict, judge
from finis._loop.record.secrets import Record
from finis.kinds import Secret

if TYPE_CHECKING:
    from finis._loop.runner import Runner

_log = logging.getLogger("finis")
_SUCCEEDED = "a DELETE overtook its finalizer, and a namesake has been reconciled since"


@dataclass
class Departure:
    state: Object
    finalizers: tuple[str, ...]
    # None where the server's history has to tell.
    verdict: Verdict | None = None
    # Whether it comes from the record, and not from this process's watch.
    inherited: bool = False
    cleaning: bool = False
    # Whether the record has had it as overtaken.
    stored: bool = False


class Departures:
    """Each waits for a pass on its key, since one under way may yet finish its cleanup."""

    def __init__(
        self,
        runner: Runner,
        cleanup: Cleanup,
        record: Record,
        held: Callable[[Object], tuple[str, ...]],
    ) -> None:
        self.waiting: dict[Key, list[Departure]] = {}
        # For each UID, the finalizers that this process has set out to remove.
        self.released: dict[str, set[str]] = {}
        self._runner, self._cleanup, self._record, self._held = runner, cleanup, record, held
        self._name = runner.loop.name
        self._api = runner.context.kube._api

    def add(self, departure: Departure) -> None:
        key = Key.of(departure.state)
        self.waiting.setdefault(key, []).append(departure)
        if not departure.inherited:
            self._runner.owed.add(key)
        self._runner.enqueue(key)

    def find(self, key: Key, uid: str) -> Departure | None:
        return next((d for d in self.waiting.get(key, ()) if d.state.uid == uid), None)

    async def settle(self, key: Key) -> float | None:
        """Returns the seconds after which to try again, or None once none of this key's is left."""
        while waiting := self.waiting.get(key):
            departure = waiting[0]
            if not departure.cleaning:
                await self._decide(key, departure)
            # A person may have taken it out of the record, with `finis orphans`.
            if departure.cleaning and (self._entry(departure) or not departure.stored):
                await self.keep(departure)
                self._runner.runtime.fence()
                after = await self._cleanup.run(view(departure.state), self._runner.context)
                if after is not None:
                    return after
                # Stored before a namesake's pass, or a successor would clean up after that one.
                await self._forget(departure)
            waiting.pop(0)
            if not waiting:
                del self.waiting[key]
                self._runner.owed.discard(key)
        return None

    async def keep(self, departure: Departure) -> None:
        """Store that it was overtaken, which the server's history tells for minutes only."""
        state = departure.state
        entry = entry_for(self._name, "overtaken", state, self._held(state))
        known = self._entry(departure)
        if not (known and known.state == "overtaken" and known.body == entry.body):
            self._record.put(replace(entry, since=state.deleting))
        if await self._saved(entry.id):
            departure.stored = True
            if len(self.waiting.get(Key.of(state), ())) == 1:
                self._runner.owed.discard(Key.of(state))

    def notice_decisions(self) -> None:
        for key, waiting in self.waiting.items():
            if waiting[0].stored and not self._entry(waiting[0]):
                self._runner.enqueue(key)

    def report_unrecorded(self) -> None:
        """On the way out."""
        for key in self._runner.owed:
            for departure in self.waiting.get(key, ()):
                if not self._entry(departure) or not self._record.is_saved(self._id(departure)):
                    self._count(departure.state, departure.finalizers, "no record of it is stored")

    async def _decide(self, key: Key, departure: Departure) -> None:
        state, loop = departure.state, self._runner.loop
        done = self.released.get(state.uid, set())
        verdict = departure.verdict
        if done.issuperset(departure.finalizers):
            verdict = Verdict("released", state)
        elif verdict is None:
            verdict = await judge(self._api, state, self._held, metadata_only=loop.metadata_only)
            departure.finalizers = self._held(verdict.state)
        if verdict.fate == "overtaken" and departure.inherited and self._has_successor(key):
            verdict = Verdict("orphan", verdict.state, _SUCCEEDED)
        state, now = verdict.state, self._api.transport.server_now()
        if not (departure.inherited and state is departure.state):
            state = self._cleanup._believed(state)
            if departure.inherited:
                # Another installation may have tidied away its pins, since it is gone.
                state = with_notes_of(departure.state, state, overrule=False)
        if verdict.fate == "overtaken":
            _log.warning("%s: deleted in spite of its finalizer; cleaning up all the same", state)
            departure.state, departure.cleaning = as_deleted(state, now), True
            return
        names = [name for name in departure.finalizers if name not in done]
        if verdict.fate == "orphan" and names:
            await self._orphan(as_deleted(state, now, done), names, verdict.reason)
        cached = self._runner.context.cache(key.kind).get(key.name, namespace=key.namespace)
        if not (cached and cached.uid == state.uid and self._held(cached)):
            await self._forget(departure)

    async def _orphan(self, state: Object, names: list[str], reason: str) -> None:
        entry = entry_for(self._name, "orphan", state, names)
        earlier = self._record.get(entry.id)
        if earlier and set(names) <= set(earlier.finalizers):
            return
        if earlier:
            # Its finalizers were forced off one by one, and each has a cleanup to run.
            names = list(dict.fromkeys([*earlier.finalizers, *names]))
            body = state.to_dict()
            body["metadata"]["finalizers"] = list(dict.fromkeys([*names, *state.finalizers]))
            entry = entry_for(self._name, "orphan", Object.from_dict(body, state.kind), names)
        now = self._api.transport.server_now().replace(microsecond=0)
        await self._record.vouch()
        self._record.put(replace(entry, since=now, reason=reason))
        kept = "`finis orphans` lists it"
        try:
            async with self._runner.slots.lent():
                await self._record.save(entry.id)
        except Error as error:
            kept = f"only this process knows, until it can be recorded: {error}"
        fresh = [name for name in names if not (earlier and name in earlier.finalizers)]
        self._count(state, fresh, f"{reason}; {kept}")

    async def _forget(self, departure: Departure) -> None:
        id_ = self._id(departure)
        # Never before the orphan that takes its place is stored.
        if self._record.is_saved(id_._replace(orphan=True)):
            self._record.drop(id_)
            await self._saved(id_)
        if not any(d is not departure for d in self.waiting[Key.of(departure.state)]):
            self.released.pop(id_.uid, None)

    async def _saved(self, id_: Id) -> bool:
        if not self._record.is_saved(id_):
            with suppress(Error):
                async with self._runner.slots.lent():
                    await self._record.save(id_)
        return self._record.is_saved(id_)

    def _has_successor(self, key: Key) -> bool:
        """Whether this Loop has written to a namesake, whose resource a cleanup could destroy."""
        namesake = self._runner.context.cache(key.kind).get(key.name, namespace=key.namespace)
        writers = (namesake["metadata"].get("managedFields") if namesake else None) or ()
        return any(writer.get("manager") == self._api.field_manager for writer in writers)

    def _count(self, obj: Object, finalizers: tuple[str, ...] | list[str], why: str) -> None:
        _log.warning("%s: possible leak: uid %s went without its cleanup: %s", obj, obj.uid, why)
        for name in finalizers:
            metrics.possible_leak(self._name, name)

    def _id(self, departure: Departure) -> Id:
        return Id(self._name, departure.state.uid)

    def _entry(self, departure: Departure) -> Entry | None:
        return self._record.get(self._id(departure))


def inherited(entry: Entry, state: Object) -> Departure:
    """The departure that an earlier process's entry stands for."""
    # The record lacks a Secret's data, so only the history can give what its cleanup needs.
    whole = state.kind != Secret and state.kind.api_version == entry.api_version
    known = entry.state == "overtaken" and whole
    verdict = Verdict("overtaken", state) if known else None
    return Departure(state, entry.finalizers, verdict, inherited=True)

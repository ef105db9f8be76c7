"""Reconciles that were still under way when another replica may have taken over.

A process that is frozen goes on where it stood, and no Lease stops that. Its handler may make a
resource for an object that the next leader has cleaned up in the meantime. Only this process can
know, so the record's last write comes after its Lease.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import msgspec

from finis._base.errors import Error
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._kube.api import Api
from finis._kube.lookup import look_up
from finis._loop.election import Election
from finis._loop.lease import clock
from finis._loop.record.entries import Entry, Id, Making, as_deleted, entry_for
from finis._loop.record.secrets import Record
from finis._loop.writes import RunningPass

_log = logging.getLogger("finis")
_LATE = "a replica that had been frozen went on with a reconcile, perhaps after its cleanup"
_SECONDS = 30


class _Ended(NamedTuple):
    making: Making
    at: float


class Latecomers:
    """Handlers' threads and the watchdog call this too."""

    def __init__(self, election: Election | None) -> None:
        self._election = election
        self._ended: dict[Id, _Ended] = {}

    def note(self, running: RunningPass) -> None:
        """Its handler has been at work until now."""
        if (making := running.making) and self._election and self._election.overdue:
            made = making()
            self._ended[made.entry.id] = _Ended(made, clock())

    def among(self, running: Iterable[RunningPass]) -> list[Making]:
        """The late ones of these, and those that ended late since the Lease was last renewed."""
        for each in running:
            self.note(each)
        deadline = (self._election and self._election.deadline) or 0
        return [ended.making for ended in list(self._ended.values()) if ended.at > deadline]


async def keep_as_orphans(api: Api, late: list[Making]) -> None:
    """Call it once their handlers have ended: a cleanup that has yet to begin then comes last."""
    # First, since a process that is being stopped may not get further.
    objects = ", ".join(f"{each.entry.ref} (uid {each.entry.uid})" for each in late)
    _log.warning("reconciles outlasted the Lease; looking whether these still live: %s", objects)
    keeping = asyncio.create_task(_keep(replace(api, field_manager="finis", observer=None), late))
    try:
        await asyncio.shield(keeping)
    finally:
        # A Pod that thaws is often being deleted too.
        await keeping


async def _keep(api: Api, late: list[Making]) -> None:
    doubtful, kept = late, "that cannot be recorded: no answer came"
    with suppress(TimeoutError):
        async with asyncio.timeout(_SECONDS):
            while True:
                try:
                    found = await look_up(api, [each.entry.ref for each in late])
                    doubtful = [m for m in late if not _is_held(found.get(m.entry.ref), m.entry)]
                    for where in {(each.home, each.record) for each in doubtful}:
                        entries = [m.entry for m in doubtful if (m.home, m.record) == where]
                        await _store(api, Record(api, *where), entries)
                    kept = "`finis orphans` lists it"
                    break
                except Error as error:
                    # What froze the process may have cut it off too.
                    kept = f"that cannot be recorded: {error}"
                    await asyncio.sleep(1)
    for each in doubtful:
        _log.warning(
            "%s: possible leak: uid %s: %s; %s", each.entry.ref, each.entry.uid, _LATE, kept
        )


def _is_held(obj: Object | None, entry: Entry) -> bool:
    # The Metacontroller also cleans up after a live parent that has left its selector.
    return bool(obj and not obj.deleting and {*entry.finalizers} <= {*obj.finalizers})


async def _store(api: Api, record: Record, entries: list[Entry]) -> None:
    await record.load()
    now = api.transport.server_now().replace(microsecond=0)
    for entry in entries:
        state = as_deleted(entry.object(Kind(entry.api_version, entry.kind)), now)
        orphan = entry_for(entry.loop, "orphan", state, entry.finalizers)
        if not record.get(orphan.id):
            record.put(msgspec.structs.replace(orphan, since=now, reason=_LATE))
    await record.vouch()
    await record.save(*record.unsaved)

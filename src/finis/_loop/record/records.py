"""The records of one process, and what they do before it takes a finalizer off."""

from __future__ import annotations

import logging
from collections.abc import Collection
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from finis._base.errors import Error
from finis._base.objects import Object
from finis._base.resource import Resource
from finis._loop.record.entries import number, record_name
from finis._loop.record.secrets import Record
from finis._loop.record.youth import WINDOW
from finis._loop.writes import current_pass

if TYPE_CHECKING:
    from finis._loop.record.ledger import Ledger
    from finis._loop.runtime import Runtime

_log = logging.getLogger("finis")
_WAITS = "%s: each new object waits %gs, where it cannot be recorded: %s"


class Records:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._records: dict[str, Record] = {}

    def of(self, loop: str) -> Record:
        name, runtime = record_name(loop), self._runtime
        if name not in self._records:
            api = replace(runtime.api, field_manager="finis", observer=_Fence(runtime))
            warn = partial(_log.warning, _WAITS, loop, WINDOW)
            self._records[name] = Record(api, runtime.settings.home, name, warn)
        return self._records[name]

    async def before_release(self, obj: Object, names: Collection[str] | None) -> None:
        """Drop its entry first: afterwards, its last state looks just like a forced removal's."""
        if names is None:
            obj, names = self._left_out_by(obj)
        if not names:
            return
        for ledger in self._ledgers():
            ledger.releasing(obj, names)
        staying = set(obj.finalizers).difference(names)
        running = current_pass.get()
        runner = self._runtime.runners.get(running.loop) if running else None
        # Not through the ledgers, since the Loop that added the finalizer may have been stopped.
        for record in list(self._records.values()):
            for entry in record.of(obj.uid):
                ends = staying.isdisjoint(entry.finalizers) and {*names} & {*entry.finalizers}
                if ends and entry.state == "young":
                    record.drop(entry.id)
                    # No cleanup is held up by a record that fails.
                    with suppress(Error):
                        async with runner.slots.lent() if runner else nullcontext():
                            await record.save(entry.id)

    def _left_out_by(self, new: Object) -> tuple[Object, set[str]]:
        """An update releases those that its resourceVersion had and that it leaves out."""
        version = new.resource_version
        had = {
            name
            for record in self._records.values()
            for entry in record.of(new.uid)
            if number(entry.resource_version) <= number(version)
            for name in entry.finalizers
        }
        states = filter(None, (ledger.current(new) for ledger in self._ledgers()))
        old = next((state for state in states if state.resource_version == version), new)
        return old, {*had, *old.finalizers}.difference(new.finalizers)

    def _ledgers(self) -> list[Ledger]:
        runners = self._runtime.runners.values()
        return [runner.ledger for runner in runners if runner.ledger and runner.synced]


@dataclass(frozen=True)
class _Fence:
    """A record's writes end with the Lease too, but are no part of what a pass changed."""

    runtime: Runtime

    def before_write(self) -> None:
        self.runtime.fence()

    async def before_release(self, obj: Object, names: Collection[str] | None) -> None: ...

    def wrote(self, obj: Object, *, alone: bool) -> None: ...

    def removed(self, obj: Object) -> None: ...

    def unsure(self, resource: Resource, namespace: str | None, name: str) -> None: ...

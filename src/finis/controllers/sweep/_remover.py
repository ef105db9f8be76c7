"""One removal, in the order that makes it safe: read, check, record, remove."""

from __future__ import annotations

from collections.abc import Sequence

import finis
from finis.controllers.sweep._batch import Batched
from finis.controllers.sweep._journal import Journal, is_secret
from finis.controllers.sweep._rule import Sweep, read_in_use, spare, stale


class Remover:
    def __init__(self, kube: finis.Client, sweep: Sweep, journal: Journal | None) -> None:
        self._kube = kube
        self._sweep = sweep
        self._journal = journal
        self._read_in_use = Batched(lambda: read_in_use(sweep, kube))
        # A removal that the server keeps refusing must not fill the disk with its retries.
        self._recorded: dict[str, tuple[str, tuple[str, ...]]] = {}

    async def read(self, obj: finis.Object) -> finis.Object | None:
        """As much of this UID as the journal keeps, or None if it is gone."""
        try:
            fresh = await self._kube.get(
                obj.kind, obj.name, namespace=obj.namespace, metadata_only=is_secret(obj.kind)
            )
        except finis.NotFound:
            return None
        return fresh if fresh.uid == obj.uid else None

    async def remove(self, obj: finis.Object, allowed: Sequence[str]) -> tuple[str, ...]:
        """Take off those of `allowed` that are still stale. Without a journal, only name them."""
        names = tuple(name for name in stale(self._sweep, obj) if name in allowed)
        if names and self._sweep.in_use:
            names = spare(self._sweep, names, await self._read_in_use())
        if not names or self._journal is None:
            return names
        if self._recorded.get(obj.uid) != (obj.resource_version, names):
            await self._journal.record(obj, names)
            self._recorded[obj.uid] = (obj.resource_version, names)
        await self._kube.remove_finalizer(obj, *names)
        self.forget(obj)
        await self._kube.event(obj, "FinalizerSwept", f"Removed {', '.join(names)}")
        return names

    def forget(self, obj: finis.Object) -> None:
        self._recorded.pop(obj.uid, None)

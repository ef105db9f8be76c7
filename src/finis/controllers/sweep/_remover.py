"""One removal, in the order that makes it safe: read, check, record, remove."""

from __future__ import annotations

from collections.abc import Sequence

import finis
from finis.controllers.sweep._batch import Batched
from finis.controllers.sweep._journal import Journal, is_secret
from finis.controllers.sweep._outcome import writing
from finis.controllers.sweep._rule import Sweep, read_in_use, spare, stale

_ATTEMPTS = 10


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

    async def remove(
        self, obj: finis.Object, allowed: Sequence[str], *, undoable: bool = False
    ) -> tuple[str, ...]:
        """Take off those of `allowed` that are still stale. Without a journal, only name them.

        With `undoable`, an object that is being deleted is refused.
        """
        recorded: tuple[str, ...] = ()
        for _ in range(_ATTEMPTS):
            names = await self._due(obj, allowed, undoable)
            if not names or self._journal is None:
                return names
            if names != recorded and self._recorded.get(obj.uid) != (obj.resource_version, names):
                await self._journal.record(obj, names)
                self._recorded[obj.uid] = (obj.resource_version, names)
            recorded = names
            try:
                # Only from the state that was checked: since then it may have left the selector,
                # or begun to be deleted.
                with writing(obj):
                    stored = await self._kube.remove_finalizer(obj, *names, if_unchanged=True)
            except finis.Conflict:
                if (fresh := await self.read(obj)) is None:
                    self.forget(obj)
                    return ()
                obj = fresh
            else:
                if back := [name for name in names if stored and name in stored.finalizers]:
                    raise finis.Error(
                        f"{obj} still has {', '.join(back)}: the server accepted the removal, but "
                        "admission put it back; look for a mutating webhook or policy on this kind"
                    )
                self.forget(obj)
                await self._kube.event(obj, "FinalizerSwept", f"Removed {', '.join(names)}")
                return names
        raise finis.Error(f"{obj} changed each time before its finalizers could be removed")

    async def _due(
        self, obj: finis.Object, allowed: Sequence[str], undoable: bool
    ) -> tuple[str, ...]:
        if undoable and obj.deleting and {*allowed} & {*obj.finalizers}:
            raise finis.Refused(
                "its deletion began after the plan was made, so the removal could not be "
                "undone: run the command again"
            )
        names = tuple(name for name in stale(self._sweep, obj) if name in allowed)
        if names and self._sweep.in_use:
            return spare(self._sweep, names, await self._read_in_use())
        return names

    def forget(self, obj: finis.Object) -> None:
        self._recorded.pop(obj.uid, None)

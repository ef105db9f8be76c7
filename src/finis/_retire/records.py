"""What `finis retire` does about a controller's record of young objects and orphans."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from finis._base.errors import Error, Refused
from finis._base.text import count, some_of
from finis._client.client import Client
from finis._controller.controller import Controller
from finis._kube.lookup import look_up
from finis._loop.record.search import Survey, is_of, survey
from finis._run.addresses import as_name
from finis._run.serve import loops_of


class Records:
    def __init__(
        self, kube: Client, controllers: Sequence[Controller], namespace: str | None
    ) -> None:
        self._kube, self._namespace = kube, namespace
        self._name = as_name(controllers[0].name)
        mains = (loops_of([controller])[0] for controller in controllers)
        self._loops = {loop.name: loop for loop in mains if loop.cleanup}
        self._found = Survey()

    async def require_no_orphans(self) -> list[str]:
        """Raises `Refused`, since uninstalling would forget them. Returns what to warn of."""
        self._found = found = await survey(
            self._kube, self._loops.values(), self._name, self._namespace
        )
        if found.orphans:
            names = some_of([orphan.entry.ref for orphan in found.orphans], 5)
            raise Refused(
                f"it has {count(len(found.orphans), 'orphan')}, which uninstalling would forget: "
                f"{names}\n`finis orphans` cleans them up or forgets them"
            )
        return [*found.warnings, *map(str, found.errors)]

    async def remove(self) -> None:
        """Drop the entries of what has been released, and the Secrets if that empties them."""
        for record in self._found.records:
            entries = [
                entry
                for entry in record
                if entry.state == "young" and self._namespace in (None, entry.namespace)
                if (loop := self._loops.get(entry.loop)) and is_of(entry, loop)
                if all(entry.uid != orphan.entry.uid for orphan in self._found.foreign)
            ]
            alive = await look_up(self._kube._api, [entry.ref for entry in entries])
            for entry in entries:
                now = alive.get(entry.ref)
                if not now or set(entry.finalizers).isdisjoint(now.finalizers):
                    record.drop(entry.id)
            # The finalizers are off, which is what matters. A stale entry is at worst an orphan.
            with suppress(Error):
                await record.save(*record.unsaved)
                # With -n, a record elsewhere also serves the other namespaces.
                if self._namespace in (None, record.namespace):
                    await record.remove()

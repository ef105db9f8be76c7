"""Where a stopped controller has kept its pins, which is rarely where `finis retire` is run."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress

from finis._base.errors import Error, Forbidden
from finis._base.objects import Object
from finis._controller.controller import Controller
from finis._controller.revisions import Revisions
from finis._kube.api import Api
from finis._kube.concurrency import each
from finis._loop.record.home import Revision
from finis.names import RECORDS_LABEL


class Homes:
    def __init__(self, api: Api, controllers: Sequence[Controller], default: str) -> None:
        self._api = api
        self._controllers = controllers
        self.default = default
        self._found: dict[Controller, list[str]] = {}
        self._by_uid: dict[tuple[Controller, str], str] = {}

    async def find(self) -> None:
        for controller in self._controllers:
            try:
                stored = await self._stored(controller, None)
            except Forbidden:
                stored = []
                with suppress(Forbidden):
                    stored = await self._stored(controller, self.default)
            self._found[controller] = sorted({obj.namespace or "" for obj in stored})
            for home in self._found[controller]:
                records, _ = await self._revisions(controller, home).list()
                self._by_uid.update({(controller, uid): home for uid in records})

    def of(self, controller: Controller, obj: Object) -> str:
        """The namespace with that object's record, or else the one where it would be."""
        found = self._found[controller]
        likely = [home for home in (self.default, obj.namespace) if home and home in found]
        return self._by_uid.get((controller, obj.uid)) or [*likely, *found, self.default][0]

    async def was_confined(self, controller: Controller, home: str, namespace: str) -> bool:
        """Whether the operator itself ran for just that namespace."""
        with suppress(Forbidden):
            return await self._revisions(controller, home, namespace).marker() is not None
        return False

    async def remove(self, namespace: str | None, held: Collection[Controller]) -> None:
        """Delete the records in each home where none is of use. The annotations keep the pins."""
        # They are only litter now, which is not worth a failure.
        with suppress(Error):
            await self.find()
            resource = await self._api.resource(Revision)
            for controller in set(self._controllers).difference(held):
                for home in self._found[controller]:
                    records, _ = await self._revisions(controller, home).list()
                    served = {record.path.partition("/")[0] for record in records.values()}
                    if namespace is None or (home == namespace and served <= {namespace}):
                        stored = await self._stored(controller, home)
                        await each(stored, lambda obj: self._api.delete(resource, obj))

    def _revisions(self, controller: Controller, home: str, *served: str) -> Revisions:
        return Revisions(self._api, home, controller.name, controller.kind, served)

    async def _stored(self, controller: Controller, home: str | None) -> list[Object]:
        resource, selector = (
            await self._api.resource(Revision),
            f"{RECORDS_LABEL}={controller.name}",
        )
        listed = await self._api.list(resource, home, selector=selector, metadata_only=True)
        # An unrelated controller may have the same name.
        prefix = self._revisions(controller, self.default)._prefix
        return [obj for obj in listed if obj.name.startswith(prefix)]

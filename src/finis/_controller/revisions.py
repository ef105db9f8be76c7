"""Where records are stored: one ControllerRevision for each object, in the operator's namespace.

Of Kubernetes' own kinds it is the one meant for a controller's state, and the roles `edit` and
`admin` may not write it. Its `data` cannot change, so the record is in an annotation.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from finis._base.errors import Conflict, NotFound
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._controller.rules.children import digest
from finis._controller.rules.records import Sections
from finis._kube.api import Api
from finis._loop.record.home import Revision
from finis.names import MEMO_ANNOTATION, RECORDS_LABEL


@dataclass(frozen=True, slots=True)
class Record:
    # The object's `namespace/name`.
    path: str
    sections: Sections
    # None where only this process and the object's annotations have it.
    version: str | None = field(default=None, compare=False)


class _Stored(msgspec.Struct):
    object: str
    sections: dict[str, dict[str, Any]]


class Revisions:
    def __init__(
        self, api: Api, home: str, controller: str, kind: Kind, namespaces: tuple[str, ...]
    ) -> None:
        self._api = api
        self.home = home
        self._controller = controller
        self._prefix = f"finis-{digest(controller, kind.group, kind.kind)[:10]}-"
        # It says that the annotations in these namespaces have been copied into records.
        self._marker = f"{self._prefix}migrated-{digest(sorted(namespaces))[:12]}"

    async def list(self) -> tuple[dict[str, Record], Object | None]:
        """The records by their objects' UIDs, and the marker."""
        resource = await self._api.resource(Revision)
        selector = f"{RECORDS_LABEL}={self._controller}"
        listed = await self._api.list(resource, self.home, selector=selector, metadata_only=True)
        records = {
            stored.name.removeprefix(self._prefix): record
            for stored in listed
            if stored.name.startswith(self._prefix) and (record := _record(stored))
        }
        return records, next((stored for stored in listed if stored.name == self._marker), None)

    async def read(self, uid: str) -> Record | None:
        stored = await self._find(self._prefix + uid)
        return _record(stored) if stored else None

    async def write(self, uid: str, record: Record) -> Record:
        """Raises `Conflict` or `NotFound` unless `record.version` is the one that is stored."""
        name, resource = self._prefix + uid, await self._api.resource(Revision)
        text = msgspec.json.encode({"object": record.path, "sections": record.sections}).decode()
        if record.version is None:
            stored = await self._create(name, {MEMO_ANNOTATION: text})
        else:
            change = {"resourceVersion": record.version, "annotations": {MEMO_ANNOTATION: text}}
            stored = await self._api.patch(resource, self.home, name, {"metadata": change})
        return Record(record.path, record.sections, stored.resource_version)

    async def delete(self, uid: str) -> None:
        if stored := await self._find(self._prefix + uid):
            with suppress(NotFound):
                await self._api.delete(await self._api.resource(Revision), stored)

    async def marker(self) -> Object | None:
        return await self._find(self._marker)

    async def mark(self, *, dry_run: bool = False) -> Object | None:
        try:
            return await self._create(self._marker, {}, dry_run=dry_run)
        except Conflict:
            return await self.marker()

    async def _find(self, name: str) -> Object | None:
        return await self._api.find(await self._api.resource(Revision), self.home, name)

    async def _create(
        self, name: str, annotations: dict[str, str], *, dry_run: bool = False
    ) -> Object:
        labels = {RECORDS_LABEL: self._controller}
        manifest = {
            "apiVersion": Revision.api_version,
            "kind": Revision.kind,
            "metadata": {"name": name, "labels": labels, "annotations": annotations},
            "data": {},
            "revision": 1,
        }
        resource = await self._api.resource(Revision)
        return await self._api.create(resource, self.home, manifest, dry_run=dry_run)


def _record(stored: Object) -> Record | None:
    try:
        read = msgspec.json.decode(stored.annotations.get(MEMO_ANNOTATION, ""), type=_Stored)
    except msgspec.DecodeError:
        return None
    return Record(read.object, read.sections, stored.resource_version)

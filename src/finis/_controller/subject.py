"""The object that a pass is about, as it changes under the pass's own writes."""

from __future__ import annotations

from collections.abc import Callable, Collection
from datetime import UTC, datetime
from typing import Any

from finis._base.objects import Object
from finis._controller.needs import Record
from finis._controller.rules.conditions import Reason, Status
from finis._controller.rules.finalizers import Add
from finis._controller.rules.records import read_record, record_text
from finis._controller.status import StatusWriter, annotation_patch
from finis._kube.api import Api
from finis._kube.finalizers import add_finalizers, edit, remove_finalizers


class Gone(BaseException):
    """The object no longer exists, which ends its pass."""


class Subject:
    """An object that the server has."""

    def __init__(self, obj: Object, api: Api, status: StatusWriter) -> None:
        self.obj = obj
        self._api = api
        self._status = status

    async def add_finalizers(self, step: Add, provided: Callable[[Object], bool]) -> None:
        self._became(
            await add_finalizers(
                self._api, self.obj, step.names, replacing=step.replacing, provided=provided
            )
        )

    async def remove_finalizers(self, names: Collection[str], *, if_unchanged: bool) -> None:
        self._became(await remove_finalizers(self._api, self.obj, names, if_unchanged=if_unchanged))

    async def record(self, record: Record) -> None:
        key = record.annotation
        self._became(
            await edit(self._api, self.obj, lambda o: annotation_patch(o, key, _text(o, record)))
        )

    async def write_status(
        self, base: Status, wanted: Status, reason: Reason | None, *, observed: int | None = None
    ) -> None:
        self._became(await self._status.write(self.obj, base, wanted, reason, observed=observed))

    def _became(self, obj: Object | None) -> None:
        if obj is None:
            raise Gone
        self.obj = obj


class Overtaken(Subject):
    """An object that a DELETE removed in spite of our finalizer. Only this process has it now."""

    def __init__(self, obj: Object) -> None:
        self.obj = obj
        # Cleanups may count on `obj.deleting`.
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        self._set_metadata("deletionTimestamp", now)

    async def remove_finalizers(self, names: Collection[str], *, if_unchanged: bool) -> None:
        self._set_metadata("finalizers", [f for f in self.obj.finalizers if f not in names])

    async def record(self, record: Record) -> None:
        annotations = {**self.obj.annotations, record.annotation: _text(self.obj, record)}
        self._set_metadata("annotations", {k: v for k, v in annotations.items() if v is not None})

    async def write_status(
        self, base: Status, wanted: Status, reason: Reason | None, *, observed: int | None = None
    ) -> None:
        self.obj = Object.from_dict({**self.obj.to_dict(), "status": wanted}, self.obj.kind)

    def _set_metadata(self, field: str, value: Any) -> None:
        body = self.obj.to_dict()
        body["metadata"][field] = value
        self.obj = Object.from_dict(body, self.obj.kind)


def _text(obj: Object, record: Record) -> str | None:
    return record_text(obj, record.change(read_record(obj, record.annotation)))

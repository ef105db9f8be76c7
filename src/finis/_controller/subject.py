"""The object that a pass is about, as it changes under the pass's own writes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from finis._base.objects import Object
from finis._controller.errors import Gone, Superseded
from finis._controller.rules.children import same_intent
from finis._controller.rules.conditions import Reason, Status
from finis._controller.rules.finalizers import Add
from finis._controller.rules.status import rebase
from finis._controller.status import StatusWriter, annotate
from finis._kube.api import Api
from finis._kube.finalizers import add_finalizers, remove_finalizers
from finis.names import REASON_ANNOTATION

Texts = Mapping[str, str | None]


class Subject:
    """An object that the server has. A write raises `Gone` if it finds that it no longer does."""

    def __init__(self, obj: Object, api: Api, status: StatusWriter) -> None:
        self.obj = obj
        self._api = api
        self._status = status

    async def add_finalizers(
        self, step: Add, texts: Texts, provided: Callable[[Object], bool] | None = None
    ) -> None:
        """`texts` are annotations that go in the same write."""
        self._became(
            await add_finalizers(
                self._api,
                self.obj,
                step.names,
                replacing=step.replacing,
                provided=provided,
                annotations=lambda _: texts,
            )
        )

    async def remove_finalizers(self, names: Collection[str], *, if_unchanged: bool) -> None:
        self._became(await remove_finalizers(self._api, self.obj, names, if_unchanged=if_unchanged))

    async def annotate(self, texts: Texts) -> None:
        self._became(await annotate(self._api, self.obj, texts))

    async def write_status(
        self, base: Status, wanted: Status, reason: Reason | None, *, observed: int | None = None
    ) -> None:
        self._became(await self._status.write(self.obj, base, wanted, reason, observed=observed))

    async def save_status(self, base: Status, wanted: Status) -> None:
        self._became(await self._status.save(self.obj, base, wanted))

    def require_unchanged(self, seen: Object) -> None:
        """End the pass if a reply has shown a deletion, or another spec, since `seen`."""
        now = self.obj
        if now is not seen and (
            bool(now.deleting) != bool(seen.deleting) or not same_intent(now, seen)
        ):
            raise Superseded

    def _became(self, obj: Object | None) -> None:
        if obj is None:
            raise Gone
        self.obj = obj


class Overtaken(Subject):
    """An object that went in spite of our finalizer. Writes change only this last state of it."""

    def __init__(self, obj: Object, controller: str) -> None:
        self.obj = obj
        self._reason = REASON_ANNOTATION + controller

    async def remove_finalizers(self, names: Collection[str], *, if_unchanged: bool) -> None:
        left = [name for name in self.obj.finalizers if name not in names]
        self.obj = with_metadata(self.obj, finalizers=left)

    async def annotate(self, texts: Texts) -> None:
        self.obj = annotated(self.obj, texts)

    async def write_status(
        self, base: Status, wanted: Status, reason: Reason | None, *, observed: int | None = None
    ) -> None:
        await self.save_status(base, wanted)
        # `finis orphans` reads there why the cleanup has stopped.
        await self.annotate({self._reason: reason.to_text() if reason else None})

    async def save_status(self, base: Status, wanted: Status) -> None:
        status = rebase(base, wanted, self.obj.status)
        self.obj = Object.from_dict({**self.obj.to_dict(), "status": status}, self.obj.kind)


def with_metadata(obj: Object, **fields: object) -> Object:
    body = obj.to_dict()
    body["metadata"] |= fields
    return Object.from_dict(body, obj.kind)


def annotated(obj: Object, texts: Texts) -> Object:
    merged = {key: text for key, text in {**obj.annotations, **texts}.items() if text is not None}
    return with_metadata(obj, annotations=merged) if texts else obj

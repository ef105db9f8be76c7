"""Pins, holds, job records and the last spec: what a controller remembers of each object.

The truth is a record that the object's editors cannot reach (revisions.py). Annotations mirror it,
and are put right when they differ. They are believed in two cases only, and only where
managedFields name the controller as their writer: once, when the first record is made, which
migrates what an earlier release wrote; and where the operator may not store records at all.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

from finis._base.backoff import backoff
from finis._base.errors import (
    ApiError,
    Blocked,
    Conflict,
    Error,
    Forbidden,
    NamespaceTerminating,
    NotFound,
)
from finis._base.objects import Object
from finis._controller.reasons import kubectl
from finis._controller.revisions import Record, Revisions
from finis._controller.rules.children import digest
from finis._controller.rules.records import (
    SECTIONS,
    Doubt,
    Sections,
    doubt_about,
    mirror_of,
    mirrored,
    path_of,
    stale_mirrors,
)
from finis._controller.subject import Overtaken, Subject, annotated
from finis._kube.concurrency import Batched
from finis._kube.status import is_refusal
from finis._loop.key import Key
from finis.names import ACCEPT_ANNOTATION, PINS_ANNOTATION

_log = logging.getLogger("finis")
_POLL_SECONDS = 2
# A section of the record that has no mirror.
_PREDECESSOR = "predecessor"
_SAID = {
    Doubt.RESTORED: "its pins were made for an earlier object of this name, as after a restore",
    Doubt.UNPROVEN: "it has pins that the operator has no record of writing",
    Doubt.DAMAGED: "the annotation with its pins is damaged",
}


class Memos:
    def __init__(
        self,
        controller: str,
        revisions: Revisions,
        objects: Callable[[], Awaitable[list[Object]]],
        wake: Callable[[Key], None],
    ) -> None:
        """`objects` lists the metadata of all objects that the process runs for, on the server."""
        self._controller = controller
        self._keys = tuple(prefix + controller for prefix in SECTIONS)
        self._revisions = revisions
        self._objects = objects
        self._wake = wake
        self._records: dict[str, Record] = {}
        self._marker: Object | None = None
        self.can_store = True
        # Why not, until that has been logged: a controller that remembers nothing need not hear.
        self._refusal: Error | None = None
        self._migrating = asyncio.Lock()
        self._doubted: dict[str, Key] = {}
        self._doubts = asyncio.Event()
        self.stored = Batched(self._stored)

    async def load(self) -> None:
        for failures in count(1):
            try:
                self._records, self._marker = await self._revisions.list()
            except Forbidden as refusal:
                self.can_store, self._refusal = False, refusal
            except Error as error:
                _log.warning("%s: waiting to read its records: %s", self._controller, error)
                await asyncio.sleep(backoff(failures, first=0.25, most=10))
                continue
            return

    def __contains__(self, uid: str) -> bool:
        return uid in self._records or uid in self._doubted

    def of(self, uid: str, section: str) -> Mapping[str, Any]:
        record = self._records.get(uid)
        return record.sections.get(section, {}) if record else {}

    def predecessor(self, uid: str) -> str | None:
        """The UID that it had before a restore, if a person chose to take that one's place."""
        return self.of(uid, _PREDECESSOR).get("uid")

    def believed(self, obj: Object) -> Object:
        """That state with the annotations that it should have, for a cleanup after it is gone."""
        if record := self._records.get(obj.uid):
            sections = record.sections
        elif any(key in obj.annotations for key in self._keys):
            sections = {} if self._marker else mirrored(obj, self._controller)
        else:
            return obj
        return annotated(obj, self._stale(obj, sections, gone=True))

    def trust(self, obj: Object) -> None:
        """Take its annotations for the truth, unless there is a record."""
        if sections := mirrored(obj, self._controller, by_anyone=True):
            self._records.setdefault(obj.uid, Record(path_of(obj), sections))

    async def settle(self, subject: Subject) -> None:
        """Before a handler: make the annotations show the record. Raises `Blocked` in doubt."""
        obj = subject.obj
        if isinstance(subject, Overtaken):
            # It went through `believed` when it was last seen.
            self.trust(obj)
        elif obj.uid in self._records or any(key in obj.annotations for key in self._keys):
            record = self._records.get(obj.uid)
            if self._stale(obj, record.sections if record else {}):
                await self._judge(obj)
                await self._mirror(subject)
        self._doubted.pop(obj.uid, None)

    async def change(self, subject: Subject, section: str, values: Mapping[str, Any]) -> None:
        """Store a section: in the record first, so that the mirror never says more."""
        obj = subject.obj
        if values != self.of(obj.uid, section):
            # Its last state keeps that. And `finis orphans` may see more than the operator does.
            if not isinstance(subject, Overtaken):
                await self._migrate()
            await self._put(obj, {section: values})
        await self._mirror(subject)

    async def drop(self, uid: str) -> None:
        """Once its object is gone and needs no cleanup."""
        self._doubted.pop(uid, None)
        if uid in self._records:
            if self._marker:
                await self._revisions.delete(uid)
            self._records.pop(uid, None)

    def paths(self) -> dict[str, str]:
        """The `namespace/name` of each object that has a record, by UID."""
        return {uid: record.path for uid, record in self._records.items()}

    async def await_decisions(self) -> None:
        """Wake each object in doubt whose pins have been accepted. It runs until cancelled."""
        while await self._doubts.wait():
            await asyncio.sleep(_POLL_SECONDS)
            if not (self._doubted and self._marker):
                self._doubts.clear()
                continue
            with suppress(Error):
                before, self._marker = self._marker, await self._revisions.marker()
                if not self._marker or self._marker.resource_version != before.resource_version:
                    for key in self._doubted.values():
                        self._wake(key)

    async def _judge(self, obj: Object) -> None:
        await self._migrate()
        if self._marker and (stored := await self._revisions.read(obj.uid)):
            self._records[obj.uid] = stored
        elif not self._marker and (sections := mirrored(obj, self._controller)):
            self._records.setdefault(obj.uid, Record(path_of(obj), sections))
        record, key = self._records.get(obj.uid), PINS_ANNOTATION + self._controller
        mirror = mirror_of(obj, key)
        original = self._records.get(mirror.uid) if mirror else None
        paths = {mirror.uid: original.path} if mirror and original else {}
        known = record.sections if record else None
        doubt = doubt_about(obj, self._controller, known, paths, self._revisions.home)
        if doubt is None:
            return
        # Where only the operator's administrator can write, or a tenant could accept a forgery.
        place, consent = self._marker or obj, ACCEPT_ANNOTATION + obj.uid
        token = digest(obj.annotations[key])
        if mirror and place.annotations.get(consent) == token:
            pins = {**self.of(obj.uid, PINS_ANNOTATION), **mirror.values}
            taken_over = {"uid": mirror.uid} if doubt is Doubt.RESTORED else {}
            await self._put(obj, {PINS_ANNOTATION: pins, _PREDECESSOR: taken_over})
            return
        self._doubted[obj.uid] = Key.of(obj)
        self._doubts.set()
        accept = kubectl("annotate", place, "--overwrite", f"{consent}={token}")
        ways = [f"To take over what they name: `{accept}`."] if mirror else []
        ways.append(f"To start afresh: `{kubectl('annotate', obj, f'{key}-')}`")
        raise Blocked(f"{_SAID[doubt]}. {' '.join(ways)}")

    def _stale(
        self, obj: Object, sections: Sections, *, gone: bool = False
    ) -> dict[str, str | None]:
        return stale_mirrors(obj, self._controller, sections, self._revisions.home, gone=gone)

    async def _mirror(self, subject: Subject) -> None:
        record = self._records.get(subject.obj.uid)
        sections = record.sections if record else {}
        gone = isinstance(subject, Overtaken)
        if not (texts := self._stale(subject.obj, sections, gone=gone)):
            return
        # The record has all that a cleanup needs, and nobody backs up what is being deleted.
        needless = subject.obj.deleting and record and record.version
        try:
            await subject.annotate(texts)
        except ApiError as error:
            if not (needless and is_refusal(error)):
                raise
        if not needless and (lost := self._stale(subject.obj, sections, gone=gone)):
            raise Blocked(
                f"the server did not keep the annotation {min(lost)}: look for an admission "
                "webhook or policy that changes it"
            )

    async def _put(self, obj: Object, changed: Sections) -> None:
        for last in (False, False, True):
            old = self._records.get(obj.uid) or Record(path_of(obj), {})
            sections = {name: part for name, part in {**old.sections, **changed}.items() if part}
            new = Record(old.path, sections, old.version)
            try:
                if self._marker:
                    new = await self._revisions.write(obj.uid, new)
            except NamespaceTerminating as refusal:
                self.can_store, self._refusal, self._marker = False, refusal, None
            except (Conflict, NotFound):
                if last:
                    raise
                # A write of ours whose reply was lost, or a record that someone has deleted.
                stored = await self._revisions.read(obj.uid)
                self._records[obj.uid] = stored or Record(old.path, old.sections)
                if not stored and not await self._revisions.marker():
                    self._marker = None
                    await self._migrate()
                continue
            self._records[obj.uid] = new
            return

    async def _migrate(self) -> None:
        """Copy all believable annotations into records, and leave the marker that ends belief."""
        if self._marker:
            return
        async with self._migrating:
            try:
                if self.can_store and not self._marker:
                    # Another shard may have done it, and a refusal should come before the list.
                    self._marker = await self._revisions.marker() or await self._copy_all()
            except (Forbidden, NotFound) as refusal:
                self.can_store, self._refusal = False, refusal
        if self._refusal:
            _log.warning(
                "%s keeps pins in annotations alone, where an editor of the object can remove or "
                "forge them: %s. `finis manifests` prints the rules that it needs",
                self._controller,
                self._refusal,
            )
            self._refusal = None

    async def _copy_all(self) -> Object | None:
        await self._revisions.mark(dry_run=True)
        for obj in await self._objects():
            if sections := mirrored(obj, self._controller):
                self._records.setdefault(obj.uid, Record(path_of(obj), sections))
        for uid, record in list(self._records.items()):
            with suppress(Conflict):
                if record.version is None:
                    self._records[uid] = await self._revisions.write(uid, record)
        return await self._revisions.mark()

    async def _stored(self) -> dict[str, Record]:
        """All records as they are now, those of other shards included."""
        if self.can_store:
            with suppress(Forbidden):
                return (await self._revisions.list())[0]
        return self._records

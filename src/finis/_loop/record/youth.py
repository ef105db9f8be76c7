"""Which objects a DELETE that never saw their finalizer may still remove."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import datetime

from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._kube.api import Api
from finis._kube.lookup import look_up
from finis._loop.record.entries import number

# The server ends a DELETE after 34 s, and a collection's after --request-timeout, 60 s by default.
WINDOW = 70.0
_WORTH_A_MARK = 10


@dataclass(slots=True)
class _Young:
    ref: Ref
    kind: Kind
    until: float
    # A resourceVersion taken after `until`.
    mark: int = 0


class Youth:
    """Time alone ends nobody's: the watch may lag, and have yet to tell that the object went."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._young: dict[str, _Young] = {}
        self._watched: dict[tuple[Kind, str | None], int] = {}

    def __contains__(self, uid: str) -> bool:
        return uid in self._young

    def begin(self, obj: Object, age: float = 0) -> None:
        if age < WINDOW:
            until = time.monotonic() + WINDOW - age
            if (known := self._young.get(obj.uid)) is None or known.until < until:
                self._young[obj.uid] = _Young(obj.ref, obj.kind, until)

    def end(self, uid: str) -> None:
        self._young.pop(uid, None)

    def left(self, uid: str) -> float:
        young = self._young.get(uid)
        return young.until - time.monotonic() if young else 0

    def watched(self, obj: Object) -> None:
        """The watch has come as far as this state."""
        if self._young:
            place = (obj.kind, obj.namespace)
            self._watched[place] = max(self._watched.get(place, 0), number(obj.resource_version))

    async def outgrown(self, uids: Collection[str]) -> list[str]:
        """End it for those of these that the server still has, now that their time is up."""
        due = {y.ref: y for uid in uids if (y := self._young.get(uid)) and self.left(uid) <= 0}
        return self._end([due[ref] for ref in await look_up(self._api, due)])

    async def expire(self, awaits_news: Callable[[Kind, Ref], bool]) -> list[str]:
        """End it for all whose time is up, and say which those were."""
        now = time.monotonic()
        due = [young for young in self._young.values() if young.until <= now]
        # A pass can begin it anew for an object whose end the watch has told already.
        ended = self._end([young for young in due if not awaits_news(young.kind, young.ref)])
        due = [young for young in due if young.ref.uid in self._young]
        # Many cost one small list, once the watch has passed the version that it gave.
        ended += self._end(
            [y for y in due if 0 < y.mark <= self._watched.get((y.kind, y.ref.namespace), 0)]
        )
        unmarked = [young for young in due if not young.mark]
        if len(unmarked) >= _WORTH_A_MARK:
            due = [young for young in due if young.mark]
            marks = {y.kind: y.ref for y in unmarked}
            versions = {kind: await self._version(kind, ref) for kind, ref in marks.items()}
            for young in unmarked:
                young.mark = versions[young.kind] or -1
        ended += await self.outgrown([young.ref.uid or "" for young in due])
        if not self._young:
            self._watched.clear()
        return ended

    def _end(self, over: list[_Young]) -> list[str]:
        # One may have begun again while the server was asked.
        uids = [y.ref.uid for y in over if y.ref.uid and self._young.get(y.ref.uid) is y]
        for uid in uids:
            del self._young[uid]
        return uids

    async def _version(self, kind: Kind, ref: Ref) -> int:
        resource = await self._api.resource(kind)
        # No object has that name, so that the list is empty.
        none = f"metadata.name={ref.uid}"
        pages = self._api.pages(resource, ref.namespace, field_selector=none, metadata_only=True)
        return max([number(page.resource_version) async for page in pages])


def seconds_held(obj: Object, finalizers: Collection[str], now: datetime) -> float:
    """For how long, at the least, it has had one of these finalizers; `now` is the server's.

    The server stamps an entry of managedFields whenever its manager changes a field. A finalizer
    that admission added has no manager, and came with any of the writes.
    """
    stamps, owning = [obj.created], []
    for entry in obj["metadata"].get("managedFields") or ():
        if entry.get("time") and entry.get("subresource") != "status":
            stamps.append(datetime.fromisoformat(entry["time"]))
            owned = (entry.get("fieldsV1") or {}).get("f:metadata", {}).get("f:finalizers", ())
            if any(f'v:"{name}"' in owned for name in finalizers):
                owning.append(stamps[-1])
    if len(stamps) == 1:
        return 0
    latest = min(filter(None, owning)) if owning else max(filter(None, stamps))
    return max((now - latest).total_seconds(), 0)

"""How an object went that nobody watched going, as far as the server still remembers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from finis._base.errors import ApiError, Expired, NotServed
from finis._base.objects import Object, view
from finis._base.resource import Resource, url_path
from finis._kube.api import METADATA, Api
from finis._kube.lookup import look_up
from finis._kube.status import is_too_new
from finis._kube.transport import JSON
from finis._loop.record.entries import number

FORCED = "its finalizer was forced off, or a second DELETE removed it, before its cleanup was done"
UNKNOWN = "it went while nothing watched, and the server no longer remembers how"
_METADATA_LIST = f"{JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,{JSON}"


class Verdict(NamedTuple):
    fate: Literal["alive", "released", "overtaken", "orphan"]
    # The last state known that had the finalizer.
    state: Object
    reason: str = ""


async def judge(
    api: Api, known: Object, holds: Callable[[Object], object], *, metadata_only: bool
) -> Verdict:
    """What became of an object since `known`, a state in which it had one of the finalizers."""
    found = (await look_up(api, [known.ref], whole=not metadata_only)).get(known.ref)
    live = found and view(found, known.kind)
    if live and holds(live):
        return Verdict("alive", live)
    try:
        past = _Past(api, await api.resource(known.kind), known, metadata_only)
    except NotServed:
        return Verdict("orphan", known, f"it went, and {known.kind} is no longer served")
    last = live or await past.last(lambda _: True)
    if last and not holds(last):
        if not last.deleting:
            return Verdict("released", known)
        # It depends on which came first: the DELETE, or the end of the finalizer.
        last = await past.last(holds)
        if last and not last.deleting:
            return Verdict("released", last)
    if last is None:
        return Verdict("orphan", known, UNKNOWN)
    return Verdict("orphan", last, FORCED) if last.deleting else Verdict("overtaken", last)


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _List(msgspec.Struct):
    metadata: dict[str, object]
    items: list[msgspec.Raw] | None = None


@dataclass(frozen=True)
class _Past:
    api: Api
    resource: Resource
    known: Object
    metadata_only: bool

    async def last(self, wanted: Callable[[Object], object]) -> Object | None:
        """The last state that is `wanted`, as `known` is and the present is not, if known."""
        if not number(self.known.resource_version):
            return None
        # The watch cache outlasts etcd's compaction on a quiet kind, but not the server's restart.
        return await self._replay(wanted) or await self._bisect(wanted)

    async def _replay(self, wanted: Callable[[Object], object]) -> Object | None:
        last, rest = self.known, b""
        params = {"watch": "true", "resourceVersion": last.resource_version, "timeoutSeconds": "2"}
        try:
            async with self.api.transport.stream(
                url_path(self.resource, self.known.namespace),
                what=f"replay the changes to {self.known}",
                params=params | self._by_name(),
                accept=METADATA if self.metadata_only else JSON,
            ) as read:
                while chunk := await read():
                    *lines, rest = (rest + chunk).split(b"\n")
                    for line in filter(None, lines):
                        event = msgspec.json.decode(line, type=_Event)
                        obj = Object(self.known.kind, bytes(event.object))
                        if event.type == "ERROR" or obj.uid != last.uid:
                            return None
                        if not wanted(obj):
                            return last
                        if event.type == "DELETED":
                            return obj
                        last = obj
        except (ApiError, msgspec.DecodeError):
            pass
        return None

    async def _bisect(self, wanted: Callable[[Object], object]) -> Object | None:
        low, high = number(self.known.resource_version), (await self._at(None))[1]
        last: Object | None = self.known
        if high <= low:
            # etcd was restored from a backup, or the answer has no order.
            return None
        while high - low > 1:
            middle = (low + high) // 2
            try:
                obj, _ = await self._at(middle)
            except ApiError as error:
                if not (error.code in (400, 410, 422) or is_too_new(error)):
                    raise
                # Compacted. The end itself may be later than this, and still be there.
                low, last = middle, None
                continue
            if obj and wanted(obj):
                low, last = middle, obj
            else:
                high = middle
        return last

    async def _at(self, version: int | None) -> tuple[Object | None, int]:
        """The object at exactly that version, or now; and which version that is."""
        params = self._by_name()
        if version:
            params |= {"resourceVersion": str(version), "resourceVersionMatch": "Exact"}
        body = await self.api.transport.request(
            "GET",
            url_path(self.resource, self.known.namespace),
            what=f"read an earlier state of {self.known}",
            params=params,
            accept=_METADATA_LIST if self.metadata_only else JSON,
            repeatable=True,
        )
        listed = msgspec.json.decode(body, type=_List)
        now = number(str(listed.metadata.get("resourceVersion")))
        if version and now != version:
            raise Expired("read an earlier state", code=410, message="the server keeps none")
        objects = (Object(self.known.kind, bytes(raw)) for raw in listed.items or ())
        return next((obj for obj in objects if obj.uid == self.known.uid), None), now

    def _by_name(self) -> dict[str, str]:
        # Names in RBAC, for one, may have the characters that a field selector reserves.
        name = self.known.name.translate({ord(c): f"\\{c}" for c in "\\,="})
        return {"fieldSelector": f"metadata.name={name}"}

"""List, then watch, for as long as someone listens, and lose no change on the way."""

from __future__ import annotations

import asyncio
import logging
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing
from typing import NamedTuple

import msgspec

from finis._base.backoff import backoff
from finis._base.errors import ApiError, ConfigError, Error, Expired, NotFound, Unreachable
from finis._base.kind import Kind
from finis._base.objects import Change, Object, raw_json, view
from finis._base.resource import Resource, selection, url_path
from finis._kube.api import METADATA, Api
from finis._kube.status import failure, is_too_new
from finis._kube.transport import JSON

_log = logging.getLogger("finis")
_STARTING = 30.0
_FEW_EVENTS = 20


class Listed(NamedTuple):
    """Everything that exists. It replaces all that was seen before."""

    objects: Iterable[Object]
    resource_version: str


class _Packed(msgspec.Struct, frozen=True):
    """Decoded one by one: all at once would take memory that the process never gets to return."""

    kind: Kind
    rows: list[bytes]

    def __iter__(self) -> Iterator[Object]:
        return (Object(self.kind, row) for row in self.rows)


class Seen(NamedTuple):
    """`type` is "ADDED", "MODIFIED" or "DELETED"."""

    type: str
    object: Object


class Bookmark(NamedTuple):
    """Nothing else has happened up to this version."""

    resource_version: str


class _Event(msgspec.Struct, gc=False):
    type: str
    object: msgspec.Raw


_decode_event = msgspec.json.Decoder(_Event).decode


async def follow(
    api: Api,
    resource: Resource,
    namespace: str | None,
    *,
    selector: str = "",
    field_selector: str = "",
    metadata_only: bool = False,
    keep: Callable[[Object], bool] | None = None,
    on_trouble: Callable[[Error], None] | None = None,
    pace: Callable[[], float] | None = None,
) -> AsyncGenerator[Listed | Seen | Bookmark, None]:
    """`Listed` first and after each gap, and every event in between. `keep` filters lists only.

    After a read that brought few events, it lets the next ones gather for `pace()` seconds.

    Passing faults are told to `on_trouble` and retried for ever; the next item, a `Bookmark` if
    need be, shows that they are over. What waiting cannot cure is raised:
    `NotServed`, `Forbidden`, `Unauthorized`, a selector that the server rejects.
    """
    path = url_path(resource, namespace)
    what = f"watch {resource.name}"
    if namespace and resource.namespaced:
        what += f" in namespace {namespace}"
    narrowed = selection(selector, field_selector)
    accept = METADATA if metadata_only else JSON
    kind = resource.kind

    async def relist(paged: bool) -> Listed:
        rows: list[bytes] = []
        async for page in api.pages(
            resource,
            namespace,
            selector=selector,
            field_selector=field_selector,
            metadata_only=metadata_only,
            paged=paged,
        ):
            rows += (raw_json(obj) for obj in page.objects if not keep or keep(obj))
        return Listed(_Packed(kind, rows), page.resource_version)

    state, troubled = _Position(), False
    while True:
        state.opened, progressed = None, False
        trouble: Error | None = None
        try:
            if (
                state.was_down
                and state.version is not None
                and await api.is_ahead(resource, namespace, narrowed, state.version)
            ):
                state.version = None
            if state.version is None:
                listed = await relist(state.paged)
                state.version, state.paged = listed.resource_version, True
                yield listed
                del listed
            params = narrowed | _watch_params(state.version, api.transport.watch_timeout)
            async with api.transport.stream(path, what=what, params=params, accept=accept) as read:
                state.opened, state.was_down = time.monotonic(), None
                if troubled:
                    # A quiet kind may never send another event to show that all is well again.
                    troubled = False
                    yield Bookmark(state.version)
                rest = bytearray()
                while lines := await _lines(read, rest):
                    for line in lines:
                        event = _decode_event(line)
                        if event.type == "ERROR":
                            raise failure(what, 0, bytes(event.object))
                        # bytes() copies: a view would keep the whole line alive.
                        obj = Object(kind, bytes(event.object))
                        state.version = obj.resource_version
                        if event.type == "BOOKMARK":
                            yield Bookmark(state.version)
                        else:
                            progressed = True
                            yield Seen(event.type, obj)
                    if pace and len(lines) < _FEW_EVENTS and (pause := pace()):
                        await asyncio.sleep(pause)
            if progressed or time.monotonic() - state.opened >= 0.9:
                state.failures = state.relists = 0
                continue
        except NotFound:
            try:
                trouble = await api.check_served(resource, what)
            except (ApiError, Unreachable, ConfigError) as error:
                trouble = error
        except msgspec.DecodeError:
            state.version = None
            trouble = Unreachable(f"cannot {what}: the server's answer is garbled")
        except (ApiError, Unreachable, ConfigError) as error:
            if not state.recovers_from(error):
                raise
            trouble = error
        pause = state.pause(trouble, progressed)
        if trouble and on_trouble and not state.is_routine(trouble):
            on_trouble(trouble)
            troubled = True
        await asyncio.sleep(pause)


class _Position(msgspec.Struct):
    """Where a watch stands, and what a failure means for its next attempt."""

    # Where to resume; None to list first.
    version: str | None = None
    paged: bool = True
    failures: int = 0
    relists: int = 0
    # When this attempt's stream opened, and when the server was last found to be down.
    opened: float | None = None
    was_down: float | None = None

    def recovers_from(self, error: ApiError | Unreachable | ConfigError) -> bool:
        code = error.code if isinstance(error, ApiError) else None
        if _needs_relist(error):
            # A list that has outlived the server's history would do so again, page by page.
            self.paged = self.version is not None
            self.version = None
            self.relists += 1
        elif code in (401, 403):
            # The transport asks a server that refuses whether it is still starting. But behind a
            # load balancer another may answer, and a starting server also refuses OIDC tokens.
            return self.was_down is not None and time.monotonic() - self.was_down < _STARTING
        elif code is not None and code < 500:
            return code in (408, 429)
        elif self.opened is None and (isinstance(error, Unreachable) or code in (502, 503)):
            self.was_down = time.monotonic()
        return True

    def pause(self, trouble: Error | None, progressed: bool) -> float:
        if progressed or (self.opened is not None and time.monotonic() - self.opened > 2):
            self.failures = self.relists = 0
        self.failures += 1
        asked = trouble.details.get("retryAfterSeconds") if isinstance(trouble, ApiError) else 0
        return max(min(60.0, asked or 0), backoff(self.failures, first=0.1, most=10))

    def is_routine(self, trouble: Error) -> bool:
        # The first watch of a new CRD is told 429 while the server fills its cache.
        throttled = isinstance(trouble, ApiError) and trouble.code == 429
        if _needs_relist(trouble):
            return self.relists <= 2
        return throttled and self.failures <= 2


def _needs_relist(error: Error) -> bool:
    return isinstance(error, Expired) or (isinstance(error, ApiError) and is_too_new(error))


def _watch_params(version: str, watch_timeout: float) -> dict[str, str]:
    # The server ends a healthy watch before `watch_timeout`, so that silence for that long
    # proves the connection dead, even for kinds that get no bookmarks.
    seconds = max(1, int(watch_timeout * random.uniform(0.6, 0.8)))
    return {
        "watch": "true",
        "allowWatchBookmarks": "true",
        "resourceVersion": version,
        "timeoutSeconds": str(seconds),
    }


async def _lines(read: Callable[[], Awaitable[bytes]], rest: bytearray) -> list[bytes]:
    """The next whole lines, or none at the end."""
    while chunk := await read():
        *lines, tail = chunk.split(b"\n")
        if lines and rest:
            lines[0] = bytes(rest) + lines[0]
            rest.clear()
        rest += tail
        if lines := [line for line in lines if line]:
            return lines
    return []


async def changes(
    api: Api,
    resource: Resource,
    namespace: str | None,
    *,
    selector: str = "",
    field_selector: str = "",
    metadata_only: bool = False,
) -> AsyncGenerator[Change, None]:
    """What exists, as ADDED, and then every change. A relist is turned into its differences."""
    known: dict[str, Object] = {}
    events = follow(
        api,
        resource,
        namespace,
        selector=selector,
        field_selector=field_selector,
        metadata_only=metadata_only,
        on_trouble=lambda error: _log.warning("%s; trying again", error),
    )
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Seen):
                obj = event.object
                old = known.pop(_identity(obj), None)
                if event.type != "DELETED":
                    known[_identity(obj)] = obj
                yield Change(event.type, view(obj), old)
            elif isinstance(event, Listed):
                before, known = known, {_identity(obj): obj for obj in event.objects}
                # Deletions first, so that a namesake comes after its predecessor has gone.
                for key, old in before.items():
                    if key not in known:
                        yield Change("DELETED", old, old, listed=True)
                for key, obj in known.items():
                    old = before.get(key)
                    if old is None or old.resource_version != obj.resource_version:
                        yield Change("MODIFIED" if old else "ADDED", view(obj), old, listed=True)


def _identity(obj: Object) -> str:
    # Objects of some extension servers have no UID.
    return obj.uid or str(obj)

"""List, then watch, for as long as someone listens, and lose no change on the way."""

from __future__ import annotations

import asyncio
import logging
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import NamedTuple

import msgspec

from finis._base.backoff import backoff
from finis._base.errors import ApiError, ConfigError, Error, Expired, NotFound, Unreachable
from finis._base.objects import Change, Object, view
from finis._base.resource import Resource, url_path
from finis._kube.api import METADATA, Api, selection
from finis._kube.status import failure, is_too_new
from finis._kube.transport import JSON

_log = logging.getLogger("finis")


class Listed(NamedTuple):
    """Everything that exists. It replaces all that was seen before."""

    objects: list[Object]
    resource_version: str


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
) -> AsyncGenerator[Listed | Seen | Bookmark, None]:
    """`Listed` first and after each gap, and every event in between. `keep` filters lists only.

    Passing faults are told to `on_trouble` and retried for ever. What waiting cannot cure is
    raised: `NotServed`, `Forbidden`, `Unauthorized`, a selector that the server rejects.
    """
    path = url_path(resource, namespace)
    what = f"watch {resource.name}"
    if namespace and resource.namespaced:
        what += f" in namespace {namespace}"
    narrowed = selection(selector, field_selector)
    accept = METADATA if metadata_only else JSON
    kind = resource.kind
    version: str | None = None
    failures = 0
    was_down = False

    async def relist() -> Listed:
        objects: list[Object] = []
        async for page in api.pages(
            resource,
            namespace,
            selector=selector,
            field_selector=field_selector,
            metadata_only=metadata_only,
            # A list that outlived the server's history once would do so again.
            paged=not expired,
        ):
            objects += filter(keep, page.objects) if keep else page.objects
        return Listed(objects, page.resource_version)

    expired = False
    while True:
        opened: float | None = None
        asked = 0.0
        progressed = False
        try:
            if was_down and version and await api.is_ahead(resource, namespace, narrowed, version):
                version = None
            was_down = False
            if version is None:
                listed = await relist()
                version, expired = listed.resource_version, False
                yield listed
                del listed
            # The server ends a healthy watch before `watch_timeout`, so that silence for that
            # long proves the connection dead, even for kinds that get no bookmarks.
            seconds = max(1, int(api.transport.watch_timeout * random.uniform(0.6, 0.8)))
            params = narrowed | {
                "watch": "true",
                "allowWatchBookmarks": "true",
                "resourceVersion": version,
                "timeoutSeconds": str(seconds),
            }
            async with api.transport.stream(path, what=what, params=params, accept=accept) as read:
                opened = time.monotonic()
                rest = bytearray()
                while lines := await _lines(read, rest):
                    for line in lines:
                        event = _decode_event(line)
                        if event.type == "ERROR":
                            raise failure(what, 0, bytes(event.object))
                        obj = Object(kind, bytes(event.object))
                        version = obj.resource_version
                        if event.type == "BOOKMARK":
                            yield Bookmark(version)
                        else:
                            progressed = True
                            yield Seen(event.type, obj)
            if progressed or time.monotonic() - opened >= 0.9:
                failures = 0
                continue
        except NotFound:
            raise api.not_served(resource, what) from None
        except msgspec.DecodeError:
            version = None
            if on_trouble:
                on_trouble(Unreachable(f"cannot {what}: the server's answer is garbled"))
        except (ApiError, Unreachable, ConfigError) as error:
            if isinstance(error, Expired) or (isinstance(error, ApiError) and is_too_new(error)):
                version, expired = None, version is None
            elif isinstance(error, ApiError) and error.code < 500 and error.code not in (408, 429):
                raise
            else:
                if isinstance(error, ApiError):
                    asked = min(60, error.details.get("retryAfterSeconds") or 0)
                was_down = was_down or (opened is None and not isinstance(error, ApiError))
                if on_trouble:
                    on_trouble(error)
        if progressed or (opened is not None and time.monotonic() - opened > 10):
            failures = 0
        failures += 1
        await asyncio.sleep(max(asked, backoff(failures, first=0.1, most=10)))


async def _lines(read: Callable[[], Awaitable[bytes]], rest: bytearray) -> list[bytes]:
    """The next whole lines, or none at the end. aiohttp's own line reader refuses long ones."""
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
    on_trouble: Callable[[Error], None] | None = None,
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
        on_trouble=on_trouble or (lambda error: _log.warning("%s; trying again", error)),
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

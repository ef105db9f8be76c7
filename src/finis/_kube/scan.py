"""The metadata of many kinds in one pass, at a cost that grows with kinds and pages."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from finis._base.errors import ApiError, Expired, NotServed, Unauthorized, Unreachable
from finis._base.groups import is_custom
from finis._base.objects import Object
from finis._base.resource import Resource, Unseen
from finis._kube.api import Api, Page
from finis._kube.concurrency import each
from finis._kube.discovery import STILL_STARTING

# Each reader holds one page, so this bounds memory as well as the load on the server.
_READERS = 8
_RESTARTS = 3
_PATIENCE_SECONDS = 20
# The same stored objects under a second group.
_ALIASES = {"events.events.k8s.io": "events"}


async def scan(
    api: Api,
    resources: Iterable[Resource] | None,
    namespace: str | None,
    *,
    selector: str = "",
    keep: Callable[[Object], bool] | None = None,
    insist: bool = False,
    cached: bool = False,
) -> tuple[list[Object], list[Unseen]]:
    """The objects that `keep` accepts, as metadata, each once; and what could not be read.

    Without `resources`, it reads every kind that can be listed and deleted: the namespaced ones in
    `namespace`, or with None all kinds everywhere. A kind that fails is reported, and does not
    stop the rest. Pages are dropped as they are read, so only what is kept takes memory.

    `insist` is for callers who act on what they do not find. It waits for an outage to pass, and
    raises one of the API server itself that does not. `cached` is for callers who do not act.
    """
    unseen: list[Unseen] = []
    if resources is None:
        resources, unseen = await scannable(
            api, namespaced_only=namespace is not None, insist=insist
        )
    found: dict[Resource, list[Object]] = {resource: [] for resource in resources}
    silent: list[Unreachable] = []
    patience = _Patience(_PATIENCE_SECONDS if insist else 0)
    pages = partial(
        api.pages,
        namespace=namespace,
        selector=selector,
        metadata_only=True,
        quiet=True,
        cached=cached,
    )

    async def read_in_any_version(resource: Resource) -> list[Object]:
        with suppress(NotServed):
            return await _read(pages, resource, keep)
        # Since discovery its CRD has dropped this version, or has gone with all its objects.
        for other in await api.discovery.versions(resource.kind.group, resource.kind.kind):
            with suppress(NotServed):
                return await _read(pages, other, keep)
        return []

    async def read(resource: Resource) -> None:
        while True:
            try:
                found[resource] = await read_in_any_version(resource)
            except Unauthorized:
                raise
            except (ApiError, Unreachable) as error:
                if _is_outage(error) and await patience.wait():
                    continue
                if insist and _is_outage(error) and not is_custom(resource.kind):
                    raise
                if isinstance(error, Unreachable):
                    silent.append(error)
                unseen.append(Unseen(resource.name, getattr(error, "message", "") or str(error)))
            return

    await each(list(found), read, workers=_READERS)
    # One silent kind is an API group that is down; all of them is the server.
    if len(silent) == len(found) > 1:
        raise silent[0]
    # Kinds that are served under two groups show the same UIDs in both.
    distinct: dict[object, Object] = {}
    for objects in found.values():
        for obj in objects:
            distinct.setdefault(obj.uid or obj.ref, obj)
    return list(distinct.values()), sorted(unseen)


async def scannable(
    api: Api, *, namespaced_only: bool = False, insist: bool = False
) -> tuple[list[Resource], list[Unseen]]:
    """The kinds that can be listed and deleted as of now, and the API groups that are down."""
    patience = _Patience(_PATIENCE_SECONDS)
    while True:
        served, unseen = await api.discovery.resources(refresh=True)
        if not (insist and STILL_STARTING in unseen):
            break
        if not await patience.wait():
            raise ApiError("list the cluster's kinds", code=503, message=STILL_STARTING.reason)
    return listable(served, namespaced_only=namespaced_only), list(unseen)


def listable(served: Sequence[Resource], *, namespaced_only: bool = False) -> list[Resource]:
    names = {resource.name for resource in served}
    return [
        resource
        for resource in served
        if {"list", "delete"} <= resource.verbs
        and (resource.namespaced or not namespaced_only)
        and _ALIASES.get(resource.name) not in names
    ]


async def _read(
    pages: Callable[[Resource], AsyncIterator[Page]],
    resource: Resource,
    keep: Callable[[Object], bool] | None,
) -> list[Object]:
    restarts = 0
    while True:
        try:
            return [
                o async for page in pages(resource) for o in page.objects if not keep or keep(o)
            ]
        except Expired:
            restarts += 1
            if restarts > _RESTARTS:
                raise


def _is_outage(error: ApiError | Unreachable) -> bool:
    if isinstance(error, Unreachable):
        return True
    # A conversion webhook that is down stays down.
    return (error.code == 429 or error.code >= 500) and "webhook" not in error.message


class _Patience:
    """Time to wait, counted from the first failure."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._since: float | None = None

    async def wait(self) -> bool:
        """Pause before another attempt, or say that there should be none."""
        self._since = self._since or time.monotonic()
        if time.monotonic() - self._since >= self._seconds:
            return False
        await asyncio.sleep(1)
        return True

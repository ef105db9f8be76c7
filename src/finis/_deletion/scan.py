"""The metadata of many kinds in one pass, at a cost that grows with kinds and pages."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable

from finis._base.errors import ApiError, Expired, NotServed, Unauthorized, Unreachable
from finis._base.objects import Object
from finis._base.resource import Resource, Unseen
from finis._kube.api import Api

# Each reader holds one page, so this bounds memory as well as the load on the server.
_READERS = 8
_RESTARTS = 3
# The same stored objects under a second group.
_ALIASES = {"events.events.k8s.io": "events"}


async def scan(
    api: Api,
    resources: Iterable[Resource] | None,
    namespace: str | None,
    *,
    selector: str = "",
    keep: Callable[[Object], bool] | None = None,
) -> tuple[list[Object], list[Unseen]]:
    """The objects that `keep` accepts, as metadata, each once; and what could not be read.

    Without `resources`, it reads every kind that can be listed and deleted: the namespaced ones in
    `namespace`, or with None all kinds everywhere. A kind that fails is reported, and does not
    stop the rest. Pages are dropped as they are read, so only what is kept takes memory.
    """
    unseen: list[Unseen] = []
    if resources is None:
        resources, unseen = await scannable(api, namespaced_only=namespace is not None)
    found: dict[Resource, list[Object]] = {resource: [] for resource in resources}
    waiting = iter(list(found))
    fatal: list[Unauthorized] = []
    silent: list[Unreachable] = []

    async def reader() -> None:
        for resource in waiting:
            try:
                found[resource] = await _read(api, resource, namespace, selector, keep)
            except NotServed:
                pass  # Its CRD went after discovery, and its objects with it.
            except Unauthorized as error:
                fatal.append(error)
                return
            except ApiError as error:
                unseen.append(Unseen(resource.name, error.message or str(error)))
            except Unreachable as error:
                silent.append(error)
                unseen.append(Unseen(resource.name, str(error)))

    async with asyncio.TaskGroup() as readers:
        for _ in range(min(_READERS, len(found))):
            readers.create_task(reader())
    # One silent kind is an API group that is down; all of them is the server.
    if fatal or (len(silent) == len(found) > 1):
        raise (fatal or silent)[0]
    # Kinds that are served under two groups show the same UIDs in both.
    distinct: dict[object, Object] = {}
    for objects in found.values():
        for obj in objects:
            distinct.setdefault(obj.uid or obj.ref, obj)
    return list(distinct.values()), sorted(unseen)


async def scannable(
    api: Api, *, namespaced_only: bool = False
) -> tuple[list[Resource], list[Unseen]]:
    """The kinds that can be listed and deleted as of now, and the API groups that are down."""
    served, unseen = await api.discovery.resources(refresh=True)
    names = {resource.name for resource in served}
    resources = [
        resource
        for resource in served
        if {"list", "delete"} <= resource.verbs
        and (resource.namespaced or not namespaced_only)
        and _ALIASES.get(resource.name) not in names
    ]
    return resources, list(unseen)


async def _read(
    api: Api,
    resource: Resource,
    namespace: str | None,
    selector: str,
    keep: Callable[[Object], bool] | None,
) -> list[Object]:
    restarts = 0
    while True:
        pages = api.pages(resource, namespace, selector=selector, metadata_only=True)
        try:
            return [obj async for page in pages for obj in page.objects if not keep or keep(obj)]
        except Expired:
            restarts += 1
            if restarts > _RESTARTS:
                raise

"""Reading objects by name: in any served version, and with one list where that saves requests."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial

from finis._base.errors import Forbidden, NotServed
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._base.resource import Resource
from finis._kube.api import Api
from finis._kube.concurrency import each

_WORTH_A_LIST = 10


async def served(api: Api, kind: Kind) -> list[Resource]:
    """The kind in every version that is served, its own first. Empty on proof that none is."""
    versions = await api.discovery.versions(kind.group, kind.kind)
    return sorted(versions, key=lambda resource: resource.kind != kind)


async def look_up(api: Api, refs: Iterable[Ref], *, whole: bool = False) -> dict[Ref, Object]:
    """The objects that exist. A `Ref` with a UID does not find a namesake."""
    groups: dict[tuple[Kind, str | None], list[Ref]] = {}
    for ref in refs:
        groups.setdefault((Kind(ref.api_version, ref.kind), ref.namespace), []).append(ref)
    found: dict[Ref, Object] = {}

    async def read(key: tuple[Kind, str | None]) -> None:
        objects = await _in_any_version(api, *key, {ref.name for ref in groups[key]}, whole)
        for ref in groups[key]:
            if (obj := objects.get(ref.name)) and ref.uid in (None, obj.uid):
                found[ref] = obj

    await each(groups, read)
    return found


async def may_list_everywhere(api: Api, kinds: Iterable[Kind]) -> bool:
    try:
        for kind in kinds:
            with suppress(NotServed):
                await api.list(await api.resource(kind), None, field_selector="metadata.name=finis")
    except Forbidden:
        return False
    return True


async def _in_any_version(
    api: Api, kind: Kind, namespace: str | None, names: Collection[str], whole: bool
) -> dict[str, Object]:
    tried: set[Resource] = set()
    # Discovery lags behind a CRD that drops a version, so one 404 does not prove absence.
    while resource := next((r for r in await served(api, kind) if r not in tried), None):
        tried.add(resource)
        with suppress(NotServed):
            return await _read(api, resource, namespace, names, whole)
    return {}


async def _read(
    api: Api, resource: Resource, namespace: str | None, names: Collection[str], whole: bool
) -> dict[str, Object]:
    async def by_get() -> dict[str, Object]:
        get = partial(api.find, resource, namespace, metadata_only=not whole)
        found = zip(names, await each(names, get), strict=True)
        return {name: obj for name, obj in found if obj}

    async def by_list() -> dict[str, Object]:
        listed = await api.list(resource, namespace, metadata_only=not whole)
        return {obj.name: obj for obj in listed if obj.name in names}

    if "list" not in resource.verbs:
        return await by_get()
    # A user may have either right without the other.
    first, second = (by_list, by_get) if len(names) >= _WORTH_A_LIST else (by_get, by_list)
    try:
        return await first()
    except Forbidden:
        with suppress(Forbidden):
            return await second()
        raise

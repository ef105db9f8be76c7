"""The only writer of finalizers.

Every write is conditional on the UID and touches only the names given. None is a server-side
apply, which would bring a deleted object back.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any

from finis._base.backoff import backoff
from finis._base.errors import Conflict, Invalid, NotFound, Unreachable
from finis._base.objects import Object, is_removed
from finis._kube.api import Api, Patch

_ATTEMPTS = 30
_ATTEMPTS_WITHOUT_REPLY = 3


async def add_finalizers(
    api: Api,
    obj: Object,
    names: Sequence[str],
    *,
    replacing: Collection[str] = (),
    provided: Callable[[Object], bool] | None = None,
    annotations: Callable[[Object], Mapping[str, str | None]] | None = None,
) -> Object | None:
    """Append the names that are missing, dropping `replacing` in the same write.

    Returns the stored state, or None if this UID is gone. An object that is being deleted accepts
    no new finalizer, and comes back as it is. So does one that a re-read shows to fail `provided`.
    `annotations(state)` are set in the same write.
    """

    def patch_for(current: Object) -> Patch | None:
        wanted = [name for name in current.finalizers if name not in replacing]
        wanted += [name for name in dict.fromkeys(names) if name not in wanted]
        unchanged = tuple(wanted) == current.finalizers
        texts = annotations(current) if annotations else {}
        texts = {key: text for key, text in texts.items() if current.annotations.get(key) != text}
        if not texts if unchanged else current.deleting:
            return None
        if provided and current is not obj and not provided(current):
            return None
        # The patch holds the whole list, so the resourceVersion guards other writers' entries.
        guard = {"uid": current.uid, "resourceVersion": current.resource_version}
        noted = {"annotations": texts} if texts else {}
        return {"metadata": {**guard, "finalizers": wanted, **noted}}

    return await edit(api, obj, patch_for)


async def remove_finalizers(
    api: Api,
    obj: Object,
    names: Collection[str],
    *,
    if_unchanged: bool = False,
    annotations: Collection[str] = (),
) -> Object | None:
    """Take the names off. Returns the stored state, or None if this UID is gone, perhaps by this.

    With `if_unchanged`, any change since `obj` was read raises `Conflict`. `annotations` are
    removed in the same write.
    """

    def patch_for(current: Object) -> Patch | None:
        steps: list[dict[str, Any]] = []
        # Last first, so that a removal does not shift the entries still to be removed.
        for index, name in reversed(list(enumerate(current.finalizers))):
            if name in names:
                path = f"/metadata/finalizers/{index}"
                steps += [{"op": "test", "path": path, "value": name}]
                steps += [{"op": "remove", "path": path}]
        if not steps:
            return None
        for key in current.annotations.keys() & annotations if annotations else ():
            steps += [{"op": "remove", "path": f"/metadata/annotations/{key.replace('/', '~1')}"}]
        if if_unchanged:
            if current is not obj:
                raise Conflict(f"remove finalizers from {obj}", code=409, message="it has changed")
            steps.append(require_version(current))
        return [require_uid(current), *steps]

    if api.observer and not set(names).isdisjoint(obj.finalizers):
        await api.observer.before_release(obj, names)
    return await edit(api, obj, patch_for)


def require_uid(obj: Object) -> dict[str, Any]:
    """The JSON patch step that keeps a write off a namesake."""
    return {"op": "test", "path": "/metadata/uid", "value": obj.uid}


def require_version(obj: Object) -> dict[str, Any]:
    """The JSON patch step that turns any change since `obj` was read into a conflict."""
    return {"op": "replace", "path": "/metadata/resourceVersion", "value": obj.resource_version}


async def edit(
    api: Api,
    obj: Object,
    patch_for: Callable[[Object], Patch | None],
    *,
    subresource: str | None = None,
) -> Object | None:
    """Send the conditional patch for the object's state, re-reading until one lands or none is due.

    Returns the stored state, or None if this UID is gone.
    """
    resource = await api.resource(obj.kind)

    async def attempt(current: Object) -> Object | None:
        patch = patch_for(current)
        if patch is None:
            return current
        reply = await api.patch(resource, obj.namespace, obj.name, patch, subresource=subresource)
        return None if is_removed(reply) else reply

    return await until_settled(api, obj, attempt)


async def until_settled(
    api: Api, obj: Object, attempt: Callable[[Object], Awaitable[Object | None]]
) -> Object | None:
    """Run a conditional write on `obj`, and on its fresh state each time that it loses a race.

    Returns what `attempt` returns, or None once this UID is gone.
    """
    current, failures, silences = obj, 0, 0
    while True:
        try:
            return await attempt(current)
        except (Conflict, Invalid, NotFound, Unreachable) as error:
            # A failed test is a bare 422, and a 404 on a subresource proves nothing: read to learn.
            fresh = await api.find(await api.resource(obj.kind), obj.namespace, obj.name)
            if fresh is None or fresh.uid != obj.uid:
                if api.observer:
                    api.observer.removed(current)
                return None
            failures += 1
            if fresh.resource_version == current.resource_version:
                silences += 1
                # Nothing changed, so no race was lost: the server refuses the write itself.
                if not isinstance(error, Unreachable) or silences == _ATTEMPTS_WITHOUT_REPLY:
                    raise
            if failures == _ATTEMPTS:
                raise
            if api.observer:
                api.observer.wrote(fresh, alone=False)
            if failures > 2:
                await asyncio.sleep(backoff(failures - 2, first=0.005, most=0.25))
            current = fresh

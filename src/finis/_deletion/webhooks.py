"""A webhook that is down, and that the delete which it fails is about to remove anyway."""

from __future__ import annotations

import re
from collections.abc import Iterable

from finis._base.errors import ApiError, Error
from finis._base.objects import Object
from finis._graph.fields import entries
from finis._graph.graph import HOOKS
from finis._kube.api import Api
from finis._kube.lookup import look_up

_FAILED = re.compile(r'failed calling webhook "([^"]*)"')


async def configurations_of(api: Api, error: Error, objects: Iterable[Object]) -> list[Object]:
    """Those of `objects` whose webhook the server could not call, and those that have just gone.

    One that answers is not among them: its "no" stands.
    """
    if not (isinstance(error, ApiError) and (failed := _FAILED.search(error.message))):
        return []
    hooks = [obj for obj in objects if obj in HOOKS and not obj.finalizers]
    found = await look_up(api, [hook.ref for hook in hooks], whole=True)
    return [
        hook
        for hook in hooks
        if hook.ref not in found
        or any(entry["name"] == failed[1] for entry in entries(found[hook.ref], "webhooks"))
    ]

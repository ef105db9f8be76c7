"""A webhook that is down, and that the delete which it holds up is about to remove anyway."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from finis._base.errors import ApiError, Error
from finis._base.objects import Object
from finis._deletion.rules.cascade import cleanups
from finis._deletion.rules.turns import Turns
from finis._deletion.tracking import Tracked
from finis._graph.fields import entries
from finis._graph.graph import HOOKS, Graph
from finis._kube.api import Api
from finis._kube.lookup import look_up

_FAILED = re.compile(r'failed calling webhook "([^"]*)"')
# Most cleanups are over before the first dry run.
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 30.0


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


async def hasten_the_dead(
    api: Api, graph: Graph, turns: Turns, awaited: Mapping[str, Tracked], wake: Callable[[], None]
) -> None:
    """Give its turn to a configuration whose dead webhook keeps a finalizer from coming off.

    It waits for that very cleanup. Only the controller sees the failure, so this tries a write too.
    """
    pause = _FIRST_PAUSE
    hooks = [obj for obj in graph.bodies.values() if obj in HOOKS]
    while hooks := [hook for hook in hooks if hook.uid in turns.pending]:
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
        held = (entry.last for entry in awaited.values() if entry.last.deleting)
        for kind, obj in {obj.kind: obj for obj in held if cleanups(obj)}.items():
            waiting = [hook for hook in hooks if hook.uid in turns.pending]
            with suppress(Error):
                for hook in await _failing(api, obj, graph.gates(waiting, kind, "UPDATE")):
                    turns.hasten(hook.uid)
                    wake()


async def _failing(api: Api, obj: Object, hooks: list[Object]) -> list[Object]:
    try:
        if hooks:
            await api.patch(await api.resource(obj.kind), obj.namespace, obj.name, {}, dry_run=True)
    except ApiError as error:
        return await configurations_of(api, error, hooks)
    return []

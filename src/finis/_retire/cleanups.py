"""Running the cleanups of objects that are being deleted, and nothing else of a controller."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple

from finis._base.objects import Object, Ref
from finis._client.client import Client
from finis._controller.controller import Controller
from finis._controller.rules.conditions import reason_of
from finis._kube.lookup import may_list_everywhere
from finis._loop.context import LoopContext
from finis._loop.key import Key
from finis._loop.loop import Loop
from finis._loop.runtime import Settings
from finis._retire.homes import Homes
from finis._run.process import operate
from finis._run.serve import loops_of
from finis.names import CHILDREN_FINALIZER, KINDS_ANNOTATION


async def finish(
    kube: Client,
    due: Mapping[Controller, Sequence[Object]],
    homes: Homes,
    *,
    namespace: str | None,
    timeout: float | None,
) -> dict[Ref, str]:
    """Clean up those objects, and any whose deletion begins meanwhile. Says why each one remains.

    It ends early once all that remain are `Blocked` or paused, since only a person can help those.
    """
    changed = asyncio.Event()
    processes: dict[Settings, list[_Finisher]] = {}
    for controller, objects in due.items():
        kinds = (controller.kind, *controller.owns, *controller.reads)
        for home in {homes.of(controller, obj) for obj in objects}:
            served: tuple[str, ...] = ()
            # An operator that ran for all namespaces may have made children in any of them.
            blind = False
            if namespace and await homes.was_confined(controller, home, namespace):
                served = (namespace,)
            elif namespace and not await may_list_everywhere(kube._api, kinds):
                served, blind = (namespace,), True
            scope = _Scope(namespace, home, homes, blind)
            finisher = _Finisher(controller, objects, scope, changed)
            processes.setdefault(Settings(served, home=home), []).append(finisher)
    finishers = [finisher for process in processes.values() for finisher in process]
    async with asyncio.TaskGroup() as tasks:
        serving = [
            tasks.create_task(operate(kube, [each.loop() for each in process], settings, None))
            for settings, process in processes.items()
        ]
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while any(finisher.remaining.keys() - finisher.blocked for finisher in finishers):
                    await changed.wait()
                    changed.clear()
        for task in serving:
            task.cancel()
    return {
        obj.ref: finisher.explain(obj)
        for finisher in finishers
        for obj in finisher.remaining.values()
    }


class _Scope(NamedTuple):
    namespace: str | None
    home: str
    homes: Homes
    # Whether there may be children in namespaces that this user cannot read.
    blind: bool


class _Finisher:
    def __init__(
        self,
        controller: Controller,
        objects: Sequence[Object],
        scope: _Scope,
        changed: asyncio.Event,
    ) -> None:
        self._controller = controller
        self._scope = scope
        self.remaining = {
            Key(controller.kind, obj.namespace, obj.name): obj for obj in objects if self._has(obj)
        }
        self.blocked: set[Key] = set()
        self._awaited = {obj.uid for obj in objects}
        self._changed = changed
        self._main = loops_of([controller])[0]

    def loop(self) -> Loop:
        # Without `cleanup` it keeps no record of young objects: it adds no finalizer.
        return replace(
            self._main, handle=self._handle, lifespan=self._lifespan, cleanup=None, sources=()
        )

    def _has(self, obj: Object) -> bool:
        return self._scope.homes.of(self._controller, obj) == self._scope.home

    def _is_out_of_reach(self, obj: Object) -> bool:
        # With the annotation, the pass itself knows where the children are.
        name = self._controller.name
        return (
            self._scope.blind
            and CHILDREN_FINALIZER + name in obj.finalizers
            and KINDS_ANNOTATION + name not in obj.annotations
        )

    def explain(self, obj: Object) -> str:
        if not obj.deleting:
            return "it is to go with its owner or its namespace, but its deletion has not begun"
        if self._is_out_of_reach(obj):
            return "it may have children in other namespaces, which you may not list"
        reason = reason_of(obj, self._controller.name)
        return "its cleanup has not finished: " + (": ".join(reason) if reason else "time ran out")

    @asynccontextmanager
    async def _lifespan(self, ctx: LoopContext) -> AsyncIterator[None]:
        async with self._main.lifespan(ctx) if self._main.lifespan else nullcontext():
            # One that went before the cache was filled would never get a pass.
            for key in self.remaining:
                ctx.enqueue(key)
            yield

    async def _handle(self, key: Key, ctx: LoopContext) -> float | None:
        if self._scope.namespace not in (None, key.namespace):
            return None
        self.blocked.discard(key)
        obj = self._note(key, ctx)
        if obj and not (obj.deleting and self._has(obj)):
            return None
        if obj and self._is_out_of_reach(obj):
            self.blocked.add(key)
            return None
        try:
            return await self._main.handle(key, ctx)
        finally:
            obj = self._note(key, ctx)
            reason = obj and reason_of(obj, self._controller.name)
            if reason and reason[0] in ("Blocked", "Paused"):
                self.blocked.add(key)

    def _note(self, key: Key, ctx: LoopContext) -> Object | None:
        obj = ctx.cache(key.kind).get(key.name, namespace=key.namespace)
        ending = obj and (obj.deleting or obj.uid in self._awaited)
        if obj and ending and self._has(obj) and self._controller._held(obj):
            self.remaining[key] = obj
        else:
            self.remaining.pop(key, None)
        self._changed.set()
        return obj

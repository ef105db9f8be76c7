"""Running the cleanups of objects that are being deleted, and nothing else of a controller."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace

from finis._base.objects import Object, Ref
from finis._client.client import Client
from finis._controller.controller import Controller
from finis._controller.rules.conditions import reason_of
from finis._loop.context import LoopContext
from finis._loop.key import Key
from finis._loop.loop import Loop
from finis._run.serve import loops_of, serve


async def finish(
    kube: Client,
    due: Mapping[Controller, Sequence[Object]],
    *,
    namespace: str | None,
    timeout: float | None,
) -> dict[Ref, str]:
    """Clean up those objects, and any whose deletion begins meanwhile. Says why each one remains.

    It ends early once all that remain are `Blocked`, since only a person can help those.
    """
    changed = asyncio.Event()
    finishers = [_Finisher(controller, objects, changed) for controller, objects in due.items()]
    async with asyncio.TaskGroup() as tasks:
        loops = [finisher.loop() for finisher in finishers]
        serving = tasks.create_task(serve(*loops, kube=kube, namespace=namespace, lease=False))
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while any(finisher.remaining.keys() - finisher.blocked for finisher in finishers):
                    await changed.wait()
                    changed.clear()
        serving.cancel()
    return {
        obj.ref: finisher.explain(obj)
        for finisher in finishers
        for obj in finisher.remaining.values()
    }


class _Finisher:
    def __init__(
        self, controller: Controller, objects: Sequence[Object], changed: asyncio.Event
    ) -> None:
        self.remaining = {Key(controller.kind, obj.namespace, obj.name): obj for obj in objects}
        self.blocked: set[Key] = set()
        self._awaited = {obj.uid for obj in objects}
        self._controller = controller
        self._changed = changed
        self._main = loops_of([controller])[0]

    def loop(self) -> Loop:
        return replace(self._main, handle=self._handle, lifespan=self._lifespan)

    def explain(self, obj: Object) -> str:
        if not obj.deleting:
            return "it is to go with its owner or its namespace, but its deletion has not begun"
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
        self.blocked.discard(key)
        obj = self._note(key, ctx)
        if obj and not obj.deleting:
            return None
        try:
            return await self._main.handle(key, ctx)
        finally:
            obj = self._note(key, ctx)
            reason = obj and reason_of(obj, self._controller.name)
            if reason and reason[0] == "Blocked":
                self.blocked.add(key)

    def _note(self, key: Key, ctx: LoopContext) -> Object | None:
        obj = ctx.cache(key.kind).get(key.name, namespace=key.namespace)
        if obj and (obj.deleting or obj.uid in self._awaited) and self._controller._held(obj):
            self.remaining[key] = obj
        else:
            self.remaining.pop(key, None)
        self._changed.set()
        return obj

"""Which cluster-scoped objects a test has made. No namespace keeps its controllers off the rest."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from finis._base.objects import Object
from finis._base.resource import Resource
from finis._client.client import Client
from finis._loop.context import LoopContext
from finis._loop.key import Key
from finis._loop.loop import Loop
from finis.names import OWNER_ANNOTATION, OWNER_LABEL
from finis.testing._running import once_entered


class Made:
    def __init__(self, namespace: Object, *, shared: bool) -> None:
        """In a cluster that is not `shared`, all that is newer than `namespace` is the test's."""
        self._namespace = namespace
        self._shared = shared
        self._uids = {namespace.uid}
        self._listeners: list[Callable[[Key], None]] = []

    def observe(self, kube: Client) -> None:
        kube._api = replace(kube._api, observer=self)

    def has(self, obj: Object) -> bool:
        if obj.namespace or obj.uid in self._uids:
            return True
        parents = {obj.labels.get(OWNER_LABEL), *(owner.uid for owner in obj.owners)}
        return (
            not self._uids.isdisjoint(parents)
            or obj.annotations.get(OWNER_ANNOTATION, "").startswith(f"{self._namespace.name}/")
            or (not self._shared and self._is_new(obj))
        )

    def confine(self, loop: Loop) -> Loop:
        """The same Loop, for which the objects of others are not there."""

        async def handle(key: Key, ctx: LoopContext) -> float | None:
            if key.namespace is None and key.kind in loop.kinds:
                obj = ctx.cache(key.kind).get(key.name)
                if obj and not self.has(obj):
                    return None
            return await loop.handle(key, ctx)

        def listen(ctx: LoopContext) -> None:
            event_loop = asyncio.get_running_loop()

            def wake(key: Key) -> None:
                with suppress(RuntimeError):  # It has stopped.
                    if key.kind in loop.kinds:
                        event_loop.call_soon_threadsafe(ctx.enqueue, key)

            self._listeners.append(wake)

        cleanup = loop.cleanup
        if cleanup:
            ours = cleanup._on
            cleanup = replace(cleanup, finalizers=lambda obj: ours(obj) if self.has(obj) else ())
        confined = replace(
            loop,
            handle=handle,
            wakes=lambda change: self.has(change.object) and (not loop.wakes or loop.wakes(change)),
            cleanup=cleanup,
        )
        return once_entered(confined, listen)

    def wrote(self, obj: Object, *, alone: bool) -> None:
        if obj.namespace is None and obj.uid not in self._uids and self._is_new(obj):
            self._uids.add(obj.uid)
            # Its event may have come before this reply, and been passed over.
            for wake in self._listeners:
                wake(Key.of(obj))

    def before_write(self) -> None:
        pass

    async def before_release(self, obj: Object, names: Collection[str] | None) -> None:
        pass

    def removed(self, obj: Object) -> None:
        pass

    def unsure(self, resource: Resource, namespace: str | None, name: str) -> None:
        pass

    def _is_new(self, obj: Object) -> bool:
        began = self._namespace
        if not (obj.created and began.created) or obj.created < began.created:
            return False
        # The stamps are whole seconds.
        return self._shared or int(obj.resource_version) > int(began.resource_version)

"""The informers of one process, shared by its loops and stopped when nobody needs them."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable, Iterator

from finis._base.errors import Forbidden
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._base.resource import Resource
from finis._cache.informer import Informer, Listener, Source
from finis._kube.api import Api


class Informers:
    def __init__(self, api: Api, tasks: asyncio.TaskGroup, pace: Callable[[], float]) -> None:
        """`pace` gives the seconds for which a watch may let its next events gather."""
        self._api, self._pace = api, pace
        self._tasks = tasks
        self._by_kind: dict[Kind, dict[Source, Informer]] = {}
        self._running: dict[Informer, asyncio.Task[None]] = {}

    def __iter__(self) -> Iterator[Informer]:
        return iter(self._running)

    def subscribe(self, source: Source, listener: Listener) -> Informer:
        informers = self._by_kind.setdefault(source.kind, {})
        informer = informers.get(source)
        if informer is None:
            informer = informers[source] = Informer(self._api, source, self._pace)
            self._start(informer)
        informer.listeners.append(listener)
        return informer

    def unsubscribe(self, informer: Informer, listener: Listener) -> None:
        informer.listeners.remove(listener)
        if not informer.listeners:
            del self._by_kind[informer.source.kind][informer.source]
            self._running.pop(informer).cancel()

    def start_over(self) -> None:
        """Drop every watch, with the events that it has yet to bring, and list again."""
        for informer, task in list(self._running.items()):
            task.cancel()
            informer.listed.clear()
            informer.answered.clear()
            self._start(informer)

    def wrote(self, obj: Object) -> bool:
        """Show a write's reply. Returns false if every cache of its kind had got that far."""
        informers = self._of(obj.kind)
        new = not informers or not all(informer.store.has_seen(obj) for informer in informers)
        for informer in informers:
            informer.wrote(obj)
        return new

    def removed(self, obj: Object) -> None:
        for informer in self._of(obj.kind):
            informer.removed(obj)

    async def reread(self, resource: Resource, namespace: str | None, name: str) -> None:
        """Bring every cache of one name up to date, without waiting for the watch."""
        namespace = namespace if resource.namespaced else None
        # Taken before the read: a UID that the watch brings meanwhile may be newer than the reply.
        before = [informer.store.get(namespace, name) for informer in self._of(resource.kind)]
        if not before:
            return
        try:
            fresh = await self._api.find(resource, namespace, name)
        except Forbidden:
            # A role that was written for client-go's informers may have `list` and no `get`.
            named = f"metadata.name={name}"
            fresh = next(
                iter(await self._api.list(resource, namespace, field_selector=named)), None
            )
        for cached in before:
            if cached and not (fresh and fresh.uid == cached.uid):
                self.removed(cached)
        if fresh:
            self.wrote(fresh)

    def _start(self, informer: Informer) -> None:
        # A fresh context: the watch outlives the pass that happened to ask for it.
        context = contextvars.Context()
        self._running[informer] = self._tasks.create_task(informer.run(), context=context)

    def _of(self, kind: Kind) -> list[Informer]:
        informers = self._by_kind.get(kind)
        return list(informers.values()) if informers else []

"""One watch that keeps one store current and tells its listeners."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import aclosing
from typing import NamedTuple

from finis._base.backoff import backoff
from finis._base.errors import Error, NotServed
from finis._base.kind import Kind
from finis._base.objects import Change, Object, is_partial, view, without_body
from finis._base.resource import Resource
from finis._base.selectors import Selector
from finis._cache.store import Store
from finis._kube.api import Api
from finis._kube.watch import Bookmark, Listed, follow

_log = logging.getLogger("finis")

# Told each change, and None when the kind starts or stops being served.
Listener = Callable[[Change | None], None]


class Source(NamedTuple):
    """What to watch. Those who ask for equal sources share one informer."""

    kind: Kind
    namespace: str | None
    selector: Selector
    metadata_only: bool
    keep: Callable[[Object], bool] | None = None
    # For all but the first of several namespaces, so that a cluster-scoped kind is watched once.
    namespaced_only: bool = False


class Informer:
    def __init__(self, api: Api, source: Source, pace: Callable[[], float]) -> None:
        self.source = source
        self.store = Store()
        self.listeners: list[Listener] = []
        # None until the kind has been listed, and again while it is not served.
        self.resource: Resource | None = None
        # Set once the store holds a list. A relist leaves it set, and replaces all in one step.
        self.listed = asyncio.Event()
        # Set once the kind has been listed or is known not to be served.
        self.answered = asyncio.Event()
        self.trouble: Error | None = None
        self._api, self._pace = api, pace

    async def run(self) -> None:
        failures = 0
        while True:
            try:
                await self._follow(await self._api.resource(self.source.kind))
            except Error as error:
                failures = failures + 1 if self.trouble else 1
                self._report(error)
                if isinstance(error, NotServed):
                    self._take(None, Listed([], ""))
            await asyncio.sleep(backoff(failures, first=0.25, most=10))

    def wrote(self, obj: Object) -> None:
        if self.source.metadata_only:
            obj = without_body(obj)
        elif is_partial(obj):
            return
        self.store.wrote(view(obj), belongs=self._belongs(obj))

    def removed(self, obj: Object) -> None:
        self.store.removed(view(obj), belongs=self._belongs(obj))

    def _belongs(self, obj: Object) -> bool:
        _, namespace, selector, _, keep, namespaced_only = self.source
        return (
            (namespace in (None, obj.namespace) if obj.namespace else not namespaced_only)
            and selector.matches(obj.labels)
            and (keep is None or keep(obj))
        )

    async def _follow(self, resource: Resource) -> None:
        if self.source.namespaced_only and not resource.namespaced:
            self.trouble = None
            self._take(resource, Listed([], ""))
            await asyncio.Event().wait()
        keep = self.source.keep
        stream = follow(
            self._api,
            resource,
            self.source.namespace,
            selector=str(self.source.selector),
            metadata_only=self.source.metadata_only,
            keep=keep,
            on_trouble=self._report,
            pace=self._pace,
        )
        async with aclosing(stream):
            async for item in stream:
                if self.trouble:
                    self.trouble = None
                    _log.info("watching %s", resource.name)
                if isinstance(item, Listed):
                    self._take(resource, item)
                    # It would pin every listed state in memory for as long as the watch is idle.
                    del item
                elif isinstance(item, Bookmark):
                    self.store.advance(item.resource_version)
                else:
                    deleted = item.type == "DELETED" or not (keep is None or keep(item.object))
                    if change := self.store.saw(item.object, deleted=deleted):
                        self._tell((change,))

    def _take(self, resource: Resource | None, listed: Listed) -> None:
        flipped = self.answered.is_set() and (resource is None) != (self.resource is None)
        self.resource = resource
        changes = self.store.replace(listed.objects, listed.resource_version)
        if resource:
            self.listed.set()
        self.answered.set()
        self._tell(changes)
        if flipped:
            self._tell((None,))

    def _tell(self, changes: Iterable[Change | None]) -> None:
        for change in changes:
            for listener in tuple(self.listeners):
                listener(change)

    def _report(self, error: Error) -> None:
        if str(error) != str(self.trouble):
            expected = isinstance(error, NotServed) and self.source.kind._optional
            level = logging.INFO if expected else logging.WARNING
            _log.log(level, "waiting to watch %s: %s", self.source.kind, error)
        self.trouble = error

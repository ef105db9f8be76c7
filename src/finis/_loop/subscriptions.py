"""The watches of one running Loop."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, NamedTuple

from finis._base.kind import Kind
from finis._base.objects import Change, view
from finis._base.selectors import Selector
from finis._cache.informer import Listener, Source
from finis._loop.cache import Cache
from finis._loop.loop import Watch
from finis._loop.record.entries import is_record
from finis._loop.shards import Keep

if TYPE_CHECKING:
    from finis._loop.runner import Runner

_log = logging.getLogger("finis")


class _Subscription(NamedTuple):
    cache: Cache
    listener: Listener


class Subscriptions:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._by_watch: dict[Watch, _Subscription] = {}
        # `to_keys` may read any of the Loop's caches, so changes are ignored until all are ready.
        self._open = False

    def find(self, watched: Kind | Watch) -> Cache | None:
        if isinstance(watched, Watch):
            found = self._by_watch.get(watched)
            return found.cache if found else None
        for watch, subscription in self._by_watch.items():
            if watch.kind is watched or watch.kind == watched:
                return subscription.cache
        return None

    def add(self, watch: Watch) -> Cache:
        if found := self._by_watch.get(watch):
            return found.cache
        runtime = self._runner.runtime
        shard, keep = runtime.settings.shard, None
        if shard and watch.belongs_to:
            keep = Keep(shard, watch.belongs_to, runtime.is_namespaced)
        namespaces = () if watch.all_namespaces else runtime.settings.namespaces
        selector = Selector(watch.selector)
        sources = [
            Source(watch.kind, namespace, selector, watch.metadata_only, keep, index > 0)
            for index, namespace in enumerate(namespaces or [None])
        ]

        def listener(change: Change | None) -> None:
            if self._open and change:
                self._map(watch, change)
            elif self._open:
                # A kind came or went, and any pass may have depended on that.
                self.open()

        cache = Cache(watch.kind, [runtime.informers.subscribe(each, listener) for each in sources])
        self._by_watch[watch] = _Subscription(cache, listener)
        if self._open:
            self._replay(watch)
        return cache

    def remove(self, watch: Watch) -> None:
        if found := self._by_watch.pop(watch, None):
            for informer in found.cache._informers:
                self._runner.runtime.informers.unsubscribe(informer, found.listener)

    def close(self) -> None:
        for watch in list(self._by_watch):
            self.remove(watch)

    def open(self) -> None:
        """Start mapping changes to keys, beginning with all that the caches hold."""
        self._open = True
        for watch in list(self._by_watch):
            # An earlier watch's `to_keys` may have dropped it.
            if watch in self._by_watch:
                self._replay(watch)

    def _replay(self, watch: Watch) -> None:
        for informer in self._by_watch[watch].cache._informers:
            for obj in informer.store.all():
                self._map(watch, Change("ADDED", obj, listed=True))

    def _map(self, watch: Watch, change: Change) -> None:
        # A record changes with each young object, and is no controller's business.
        if watch.to_keys is None or is_record(change.object):
            return
        kind, obj, old = watch.kind, change.object, change.old
        shown = Change(change.type, view(obj, kind), old and view(old, kind), change.listed)
        try:
            for key in watch.to_keys(shown, self._runner.context):
                self._runner.wake(key, change)
        except Exception:
            # The informer is shared: one Loop's fault must not end the watch for the others.
            _log.exception("%s: cannot tell what a change to %s wakes", self._runner.loop.name, obj)

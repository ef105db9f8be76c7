"""The cluster as one pass sees it: the caches, and what the pass has asked the server itself."""

from __future__ import annotations

import asyncio
import builtins
import concurrent.futures
import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from finis._base.errors import ApiError, InputError
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._base.resource import Resource
from finis._client.client import Client
from finis._client.sync import SyncClient
from finis._controller.needs import Confirm, Discover, Fetch, Place, Query
from finis._controller.rules.children import Standing, made_by, standing
from finis._loop.cache import Cache
from finis._loop.key import Key
from finis.names import CONTROLLER_LABEL, JOB_LABEL, OWNER_LABEL

if TYPE_CHECKING:
    from finis._controller.engine import Engine

P = ParamSpec("P")
T = TypeVar("T")


def _on_event_loop(
    method: Callable[Concatenate[LiveWorld, P], T],
) -> Callable[Concatenate[LiveWorld, P], T]:
    """A `def` handler calls from its own thread, while the event loop changes the caches."""

    @functools.wraps(method)
    def call(world: LiveWorld, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if threading.get_ident() == world.thread:
            return method(world, *args, **kwargs)
        answer: concurrent.futures.Future[T] = concurrent.futures.Future()

        def ask() -> None:
            try:
                answer.set_result(method(world, *args, **kwargs))
            except BaseException as error:
                answer.set_exception(error)

        world.event_loop.call_soon_threadsafe(ask)
        return answer.result()

    return call


class LiveWorld:
    def __init__(self, engine: Engine, key: Key, uid: str) -> None:
        self.thread = threading.get_ident()
        self.event_loop = asyncio.get_running_loop()
        self.asked: set[Place | Query] = set()
        # Why the server would not create a child.
        self.refused: dict[Place, ApiError] = {}
        # Whether `get` and `list` go to the server, as they do in cleanup.
        self.live = False
        self._engine = engine
        self._key = key
        self._uid = uid
        self._objects: dict[tuple[Place, bool], Object | None] = {}
        self._lists: dict[Query, list[Object]] = {}
        self._discovered: dict[Kind, Resource | None] = {}
        self._children: dict[Kind, list[Object]] = {}

    @property
    def kube(self) -> Client:
        return self._engine.ctx.kube

    @property
    def sync_kube(self) -> SyncClient:
        if threading.get_ident() == self.thread:
            raise InputError("ctx.sync_kube would block the event loop: await ctx.kube instead")
        return SyncClient(self.kube, self.event_loop)

    @_on_event_loop
    def namespaced(self, kind: Kind) -> bool | None:
        resource = self._engine.ctx.cache(kind).resource
        if resource is None and self.live:
            # A cleanup takes "not served" for "none left", and the watch can be behind.
            if kind not in self._discovered:
                raise Discover(kind)
            resource = self._discovered[kind]
        return resource.namespaced if resource else None

    @_on_event_loop
    def child(self, place: Place) -> Object | None:
        self._require_watched(place)
        found = self._engine.children(place.kind).get(place.name, namespace=place.namespace)
        if found and standing(found, self._uid) is Standing.OURS:
            return found
        # The watch of children shows only what carries our label; a stranger needs the other one.
        strangers = self._engine.everything(place.kind)
        if found or strangers or (place, False) in self._objects:
            self._depend(place)
        if found is None:
            found = self._read(place, strangers) if strangers else self._objects.get((place, False))
        if found is None and place in self.refused:
            raise self.refused[place]
        return found

    @_on_event_loop
    def made(self, kind: Kind) -> builtins.list[Object]:
        owned = self._engine.children(kind).owned_by(self._uid)
        return [child for child in owned if made_by(child, self._engine.name, self._uid)]

    @_on_event_loop
    def confirmed(self, kind: Kind) -> builtins.list[Object]:
        if kind in self._children:
            return self._children[kind]
        # What the cache shows is reason enough to hold on. Only "none" needs the server.
        made = self.made(kind)
        if any(child.controller or JOB_LABEL not in child.labels for child in made):
            return made
        raise Confirm(kind)

    @_on_event_loop
    def get(self, place: Place, *, metadata_only: bool) -> Object | None:
        self._require_watched(place)
        self._depend(place)
        cache = self._cache_to_read(place.kind)
        return self._read(place, cache, metadata_only=metadata_only)

    @_on_event_loop
    def list(self, query: Query) -> builtins.list[Object]:
        self._require_watched(query)
        self._depend(query)
        if query in self._lists:
            return self._lists[query]
        cache = self._cache_to_read(query.kind)
        if cache is None:
            raise Fetch(query)
        listed = cache.list(namespace=query.namespace, selector=query.selector)
        bodies = [self._engine.related.body(metadata) for metadata in listed]
        if None in bodies:
            raise Fetch(query)
        return [body for body in bodies if body]

    async def fetch(self, wanted: Place | Query, *, metadata_only: bool = False) -> None:
        engine, api = self._engine, self._engine.api
        resource = await api.resource(wanted.kind)
        if isinstance(wanted, Place):
            found = await api.find(resource, *wanted[1:], metadata_only=metadata_only)
            self._objects[wanted, metadata_only] = found
            fetched = [found] if found and not metadata_only else []
        else:
            namespace = wanted.namespace or engine.ctx.namespace
            fetched = await api.list(resource, namespace, selector=str(wanted.selector))
            self._lists[wanted] = fetched
        cache = engine.everything(wanted.kind)
        for obj in fetched:
            # Only what the watch still shows: its DELETED event is what drops a body.
            if cache and cache.get(obj.name, namespace=obj.namespace):
                engine.related.keep_body(obj)

    async def discover(self, kind: Kind) -> Resource | None:
        self._discovered[kind] = await self._engine.served(kind)
        return self._discovered[kind]

    async def confirm(self, kind: Kind) -> builtins.list[Object]:
        """Ask the server for this object's children of a kind."""
        engine = self._engine
        resource = await self.discover(kind)
        selector = f"{CONTROLLER_LABEL}={engine.name},{OWNER_LABEL}={self._uid}"
        listed = []
        if resource:
            where = engine.ctx.namespace
            listed = await engine.api.list(resource, where, selector=selector, metadata_only=True)
        self._children[kind] = [c for c in listed if made_by(c, engine.name, self._uid)]
        return self._children[kind]

    def forget(self, changed: Place | Kind) -> None:
        """Drop what this pass fetched of something that it has since written."""
        if isinstance(changed, Place):
            self._objects.pop((changed, False), None)
            self._objects.pop((changed, True), None)
        self._children.pop(changed.kind if isinstance(changed, Place) else changed, None)

    def forget_all(self) -> None:
        """Drop all that this pass fetched: a cleanup may have changed any of it for the next."""
        for fetched in (self._objects, self._lists, self._children):
            fetched.clear()

    def _cache_to_read(self, kind: Kind) -> Cache | None:
        cache = None if self.live else self._engine.everything(kind)
        # Another watch of the kind may have been first to find it served; this one is still empty.
        return cache if cache and cache.resource else None

    def _read(
        self, place: Place, cache: Cache | None, *, metadata_only: bool = False
    ) -> Object | None:
        if (place, metadata_only) in self._objects:
            return self._objects[place, metadata_only]
        if cache is not None:
            metadata = cache.get(place.name, namespace=place.namespace)
            if metadata is None or metadata_only:
                return metadata
            if body := self._engine.related.body(metadata):
                return body
        raise Fetch(place, metadata_only)

    def _depend(self, on: Place | Query) -> None:
        self.asked.add(on)
        self._engine.related.depend(self._key, on)

    def _require_watched(self, wanted: Place | Query) -> None:
        watched = self._engine.ctx.namespace
        if watched and wanted.namespace not in (None, watched):
            # The cache would answer "there is none".
            raise InputError(
                f"a {wanted.kind.kind} in namespace {wanted.namespace} is out of reach: "
                f"this process runs for namespace {watched} alone"
            )

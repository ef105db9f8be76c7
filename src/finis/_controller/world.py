"""The cluster as one pass sees it: the caches, and what the pass has asked the server itself."""

from __future__ import annotations

import builtins

from finis._base.errors import InputError
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._base.resource import Resource
from finis._controller.rules.children import Standing, made_by, standing
from finis._controller.staged import Place, Query
from finis._controller.state import State
from finis._loop.cache import Cache
from finis._loop.key import Key
from finis.names import CONTROLLER_LABEL, OWNER_LABEL

# The server answers a list by label by reading every object, and a get by reading one.
_MOST_GETS_FOR_A_LIST = 20


class World:
    def __init__(self, state: State, key: Key, uid: str) -> None:
        self.asked: set[Place | Query] = set()
        # Whether `get` and `list` go to the server, as they do in cleanup.
        self.live = False
        self._state = state
        self._key = key
        self._uid = uid
        self._objects: dict[tuple[Place, bool], Object | None] = {}
        self._lists: dict[Kind, dict[Query, list[Object]]] = {}
        self._discovered: dict[Kind, Resource | None] = {}

    async def namespaced(self, kind: Kind) -> bool | None:
        """None where the kind is not served."""
        resource = self._state.ctx.cache(kind).resource
        if resource is None and self.live:
            # A cleanup takes "not served" for "none left", and the watch can be behind.
            if kind not in self._discovered:
                self._discovered[kind] = await self._state.served(kind)
            resource = self._discovered[kind]
        return resource.namespaced if resource else None

    async def child(self, place: Place) -> Object | None:
        """Whatever is known to have a child's name."""
        self._require_watched(place)
        found = self._state.children(place.kind).get(place.name, namespace=place.namespace)
        if found and standing(found, self._uid) is Standing.OURS:
            return found
        # The watch of children shows only what carries our label; a stranger needs the other one.
        strangers = self._state.everything(place.kind)
        if found or strangers or (place, False) in self._objects:
            self._depend(place)
        if found is None and strangers:
            return await self._read(place, strangers)
        return found or self._objects.get((place, False))

    def made(self, kind: Kind) -> builtins.list[Object]:
        """The children of a kind that this controller made for this object, as last seen."""
        owned = self._state.children(kind).owned_by(self._uid)
        return [child for child in owned if made_by(child, self._state.name, self._uid)]

    async def labelled(
        self, resource: Resource, *, anywhere: bool = False, whole: bool = False
    ) -> builtins.list[Object]:
        """Ask the server for all that has this object's labels, orphaned children included."""
        state = self._state
        selector = f"{CONTROLLER_LABEL}={state.name},{OWNER_LABEL}={self._uid}"
        if anywhere:
            return await state.api.list(resource, None, selector=selector, metadata_only=not whole)
        return await state.list_in_reach(resource, selector=selector, metadata_only=not whole)

    async def get(self, place: Place, *, metadata_only: bool) -> Object | None:
        self._require_watched(place)
        self._depend(place)
        return await self._read(place, self._cache_to_read(place.kind), metadata_only=metadata_only)

    async def list(self, query: Query) -> builtins.list[Object]:
        self._require_watched(query)
        self._depend(query)
        fetched = self._lists.setdefault(query.kind, {})
        if query in fetched:
            return fetched[query]
        if cache := self._cache_to_read(query.kind):
            listed = cache.list(namespace=query.namespace, selector=query.selector)
            bodies = [self._state.related.body(metadata) for metadata in listed]
            if bodies.count(None) <= _MOST_GETS_FOR_A_LIST:
                pairs = zip(listed, bodies, strict=True)
                read = [body or await self.fetch(Place.of(metadata)) for metadata, body in pairs]
                return [obj for obj in read if obj and query.selector.matches(obj.labels)]
        api = self._state.api
        resource = await api.resource(query.kind)
        fetched[query] = await api.list(resource, query.namespace, selector=str(query.selector))
        for obj in fetched[query]:
            self._keep(obj)
        return fetched[query]

    async def fetch(self, place: Place, *, metadata_only: bool = False) -> Object | None:
        api = self._state.api
        resource = await api.resource(place.kind)
        found = await api.find(resource, place.namespace, place.name, metadata_only=metadata_only)
        self._objects[place, metadata_only] = found
        if found and not metadata_only:
            self._keep(found)
        return found

    def forget(self, changed: Place) -> None:
        """Drop what this pass fetched of something that it has since written."""
        self._objects.pop((changed, False), None)
        self._objects.pop((changed, True), None)
        self._lists.pop(changed.kind, None)

    def forget_all(self) -> None:
        """Drop all that this pass fetched: a cleanup may have changed any of it for the next."""
        self._objects.clear()
        self._lists.clear()

    def _keep(self, obj: Object) -> None:
        cache = self._state.everything(obj.kind)
        # Only what the watch still shows: its DELETED event is what drops a body.
        if cache and cache.get(obj.name, namespace=obj.namespace):
            self._state.related.keep_body(obj)

    def _cache_to_read(self, kind: Kind) -> Cache | None:
        cache = None if self.live else self._state.everything(kind)
        # Another watch of the kind may have been first to find it served; this one is still empty.
        return cache if cache and cache.resource else None

    async def _read(
        self, place: Place, cache: Cache | None, *, metadata_only: bool = False
    ) -> Object | None:
        if (place, metadata_only) in self._objects:
            return self._objects[place, metadata_only]
        if cache is not None:
            metadata = cache.get(place.name, namespace=place.namespace)
            if metadata is None or metadata_only:
                return metadata
            if body := self._state.related.body(metadata):
                return body
        return await self.fetch(place, metadata_only=metadata_only)

    def _depend(self, on: Place | Query) -> None:
        self.asked.add(on)
        self._state.related.depend(self._key, on)

    def _require_watched(self, wanted: Place | Query) -> None:
        if not self._state.reaches(wanted.namespace):
            # The cache would answer "there is none".
            watched = self._state.ctx.namespaces
            raise out_of_reach(f"a {wanted.kind.kind} in namespace {wanted.namespace}", watched)


def out_of_reach(what: str, watched: tuple[str, ...]) -> InputError:
    return InputError(
        f"{what} is out of reach: this process runs for {', '.join(watched)} alone (-n)"
    )

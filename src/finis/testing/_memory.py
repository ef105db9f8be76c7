"""The lowest layer of the runtime, requests and caches, answered from a dict.

It stores what it is sent and knows UIDs, finalizers and deletion. It has no schemas, no admission
and no garbage collector. Everything that decides what to send is the runtime's own.
"""

from __future__ import annotations

import builtins
import time
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from finis._base.errors import Conflict, InputError, NotFound, NotServed
from finis._base.kind import Kind
from finis._base.objects import Object, is_removed, view, without_body
from finis._base.resource import Resource
from finis._base.selectors import Selector, SelectorLike
from finis._controller.declare import as_json, fold_string_data
from finis._controller.staged import Place
from finis._kube.writes import Patch
from finis._manifests.permissions import is_cluster_scoped
from finis.kinds import Job, Secret
from finis.names import OWNER_LABEL

Manifest = Mapping[str, Any]


@dataclass(frozen=True)
class MemoryApi:
    """Stands in for `Api`, and for its discovery."""

    # The controller's own declarations, which may say that a custom kind has no namespace.
    declared: tuple[Kind, ...]
    unserved: frozenset[Kind]
    field_manager: str
    objects: dict[Place, Object] = field(default_factory=dict)
    deleted: builtins.list[Object] = field(default_factory=builtins.list)
    observer: None = None
    metadata_replies: bool = False

    @property
    def discovery(self) -> MemoryApi:
        return self

    def invalidate(self) -> None:
        pass

    async def versions(self, group: str, kind: str) -> builtins.list[Resource]:
        return []

    def served(self, kind: Kind) -> Resource | None:
        kind = next((known for known in self.declared if known == kind), kind)
        namespaced = not is_cluster_scoped(kind)
        # Without a status subresource, so that a result's status is only what its handler set.
        return None if kind in self.unserved else Resource(kind, kind.kind.lower(), namespaced)

    def put(self, manifest: Manifest, kind: Kind, namespace: str | None) -> Object:
        """Store an object with what a server would add. The UID is the same from call to call."""
        metadata = dict(manifest.get("metadata") or {})
        if not metadata.get("name"):
            raise InputError(f"the {kind.kind} needs a metadata.name")
        if (resource := self.served(kind)) is None or resource.namespaced:
            metadata.setdefault("namespace", namespace)
        identity = f"{kind}/{metadata.get('namespace')}/{metadata['name']}"
        uid = str(uuid.uuid5(uuid.NAMESPACE_URL, identity))
        added = {"uid": uid, "generation": 1, "resourceVersion": "1", "creationTimestamp": now()}
        body = as_json({**manifest, "metadata": {**added, **metadata}}, f"the {kind.kind}")
        if kind == Secret:
            fold_string_data(body)
        try:
            obj = Object.from_dict(body, kind)
        except msgspec.ValidationError as error:
            raise InputError(f"{kind.kind} {metadata['name']} is malformed: {error}") from None
        self.objects[Place.of(obj)] = obj
        return obj

    async def resource(self, kind: Kind) -> Resource:
        if resource := self.served(kind):
            return resource
        raise NotServed(f"{kind} is not served")

    async def find(
        self, resource: Resource, namespace: str | None, name: str, *, metadata_only: bool = False
    ) -> Object | None:
        found = self.objects.get(Place(resource.kind, namespace, name))
        return found and (without_body(found) if metadata_only else view(found))

    async def list(
        self, resource: Resource, namespace: str | None, *, selector: str = "", **_: object
    ) -> builtins.list[Object]:
        return MemoryCache(self, resource.kind).list(namespace=namespace, selector=selector)

    async def apply(
        self, resource: Resource, namespace: str | None, name: str, manifest: Manifest, **_: object
    ) -> Object:
        found = self.objects.get(Place(resource.kind, namespace, name))
        if found is None:
            # A retry has its predecessor's name, and is told from it by the UID.
            uid = {"metadata": {"uid": str(uuid.uuid4())}} if resource.kind == Job else {}
            return self.put(_merged(manifest, uid), resource.kind, namespace)
        if manifest["metadata"].get("uid") != found.uid:
            raise Conflict(f"create {found}", code=409)
        kept = {key: found[key] for key in ("metadata", "status") if key in found}
        return self._store(found, _merged(kept, manifest))

    async def patch(
        self, resource: Resource, namespace: str | None, name: str, patch: Patch, **_: object
    ) -> Object:
        found = self._existing(Place(resource.kind, namespace, name))
        body = found.to_dict()
        if isinstance(patch, Mapping):
            return self._store(found, _merged(body, patch))
        for step in patch:
            *parents, last = (
                part.replace("~1", "/").replace("~0", "~") for part in step["path"].split("/")[1:]
            )
            node: Any = body
            for parent in parents:
                node = node[parent]
            if step["op"] == "remove":
                del node[int(last) if isinstance(node, builtins.list) else last]
            elif step["op"] != "test":
                node[last] = step["value"]
        return self._store(found, body)

    async def delete(self, resource: Resource, obj: Object, **_: object) -> Object | None:
        found = self._existing(Place.of(obj))
        self.deleted.append(found)
        left = self._store(
            found, _merged(found.to_dict(), {"metadata": {"deletionTimestamp": now()}})
        )
        return None if is_removed(left) else left

    def _existing(self, place: Place) -> Object:
        if place not in self.objects:
            raise NotFound(f"find {place.kind.kind} {place.name}", code=404)
        return self.objects[place]

    def _store(self, old: Object, body: Manifest) -> Object:
        version = {"metadata": {"resourceVersion": str(int(old.resource_version) + 1)}}
        stored = self.put(_merged(body, version), old.kind, old.namespace)
        if is_removed(stored):
            del self.objects[Place.of(stored)]
        return view(stored)


class MemoryCache:
    """Stands in for the `Cache` of one watch. It is never behind."""

    ready = True

    def __init__(
        self, api: MemoryApi, kind: Kind, selector: SelectorLike = None, metadata_only: bool = False
    ) -> None:
        self._shown = without_body if metadata_only else view
        self.resource = api.served(kind)
        self._api = api
        self._kind = kind
        self._selector = Selector(selector)

    async def wait(self) -> None:
        pass

    def get(self, name: str, *, namespace: str | None = None) -> Object | None:
        found = self._api.objects.get(Place(self._kind, namespace, name))
        return self._shown(found) if found and self._selector.matches(found.labels) else None

    def list(
        self, *, namespace: str | None = None, selector: SelectorLike = None
    ) -> builtins.list[Object]:
        wanted = Selector(selector)
        return [
            obj
            for obj in self._all()
            if namespace in (None, obj.namespace) and wanted.matches(obj.labels)
        ]

    def owned_by(self, uid: str) -> builtins.list[Object]:
        return [obj for obj in self._all() if obj.labels.get(OWNER_LABEL) == uid]

    def _all(self) -> Iterable[Object]:
        places = (place for place in self._api.objects if place.kind == self._kind)
        for _, namespace, name in sorted(
            places, key=lambda place: (place.namespace or "", place.name)
        ):
            if found := self.get(name, namespace=namespace):
                yield found


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def _merged(target: Any, patch: Any) -> Any:
    """A JSON merge patch."""
    if not isinstance(patch, Mapping):
        return patch
    merged = dict(target) if isinstance(target, Mapping) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = _merged(merged.get(key), value)
    return merged

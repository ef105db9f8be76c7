"""Reading whole objects into the graph, in requests that grow with kinds and pages."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from finis._base.errors import ApiError, Forbidden, NotServed, Unauthorized
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._base.resource import Resource, Unseen
from finis._deletion.dependents import is_wide
from finis._graph.graph import Graph, slim
from finis._kube.api import Api
from finis._kube.concurrency import each

_FEW_OBJECTS = 8
# Each reader holds a page of whole objects.
_READERS = 4
# These refer to nothing by name, and some hold data that finis has no need to see.
_METADATA_ONLY = {
    *(("", kind) for kind in ("Secret", "ConfigMap", "Endpoints", "Namespace", "Node")),
    ("apps", "ControllerRevision"),
    ("coordination.k8s.io", "Lease"),
    ("discovery.k8s.io", "EndpointSlice"),
    *(("rbac.authorization.k8s.io", kind) for kind in ("Role", "ClusterRole")),
}
_Place = tuple[str | None, str]


class Reader:
    """`denied` has the objects that could not be read, by group, kind, namespace and name."""

    def __init__(self, api: Api, graph: Graph, resources: Iterable[Resource]) -> None:
        self._api, self._graph = api, graph
        self._resources = {(r.kind.group, r.kind.kind): r for r in resources}
        self._asked: set[tuple[str, _Place]] = set()
        self.denied: set[tuple[str, str, str | None, str]] = set()
        self.unseen: set[Unseen] = set()

    def resource(self, group: str, kind: str) -> Resource | None:
        return self._resources.get((group, kind))

    async def read(self, refs: Iterable[Ref], *, metadata_only: bool = False) -> bool:
        """Read those that exist and have not been asked for. Returns whether there were any."""
        wanted: dict[Resource, set[_Place]] = {}
        for ref in refs:
            resource = self.resource(ref.api_version.rpartition("/")[0], ref.kind)
            if not resource or (resource.namespaced and not ref.namespace):
                continue
            place = (ref.namespace if resource.namespaced else None, ref.name)
            slight = metadata_only or (resource.kind.group, ref.kind) in _METADATA_ONLY
            key = (f"{resource.name} {slight}", place)
            if key not in self._asked and not (slight and self._graph.at(ref)):
                self._asked.add(key)
                wanted.setdefault(resource, set()).add(place)

        async def read_kind(resource: Resource) -> None:
            slight = metadata_only or (resource.kind.group, resource.kind.kind) in _METADATA_ONLY
            await self._read_kind(resource, wanted[resource], slight)

        await each(wanted, read_kind, workers=_READERS)
        return bool(wanted)

    async def read_all(self, kind: Kind) -> None:
        """Every object of a kind, for a user who may list them."""
        if resource := self.resource(kind.group, kind.kind):
            with suppress(Forbidden):
                await self._list(resource, None, False, lambda obj: True)

    async def _read_kind(self, resource: Resource, places: set[_Place], slight: bool) -> None:
        namespaces = {namespace for namespace, _ in places}

        def is_wanted(obj: Object) -> bool:
            return (obj.namespace, obj.name) in places

        # CRDs are large, and there is at most one for each kind.
        if len(places) > _FEW_OBJECTS and resource.kind.kind != "CustomResourceDefinition":
            # A user may have the right to get without the right to list. And an inventory may
            # give a namespace that is no path segment.
            with suppress(ApiError, NotServed, ValueError):
                for namespace in [None] if is_wide(namespaces) else namespaces:
                    await self._list(resource, namespace, slight, is_wanted)
                return
        await each(places, partial(self._get, resource, slight), workers=_FEW_OBJECTS)

    async def _list(
        self,
        resource: Resource,
        namespace: str | None,
        slight: bool,
        keep: Callable[[Object], bool],
    ) -> None:
        async for page in self._api.pages(resource, namespace, metadata_only=slight, quiet=True):
            for obj in filter(keep, page.objects):
                self._take(obj, slight)

    async def _get(self, resource: Resource, slight: bool, place: _Place) -> None:
        try:
            # An inventory may hold anything, and no object has a name that is no path segment.
            with suppress(NotServed, ValueError):
                if obj := await self._api.find(resource, *place, metadata_only=slight):
                    self._take(obj, slight)
        except Unauthorized:
            raise
        except ApiError as error:
            self.denied.add((resource.kind.group, resource.kind.kind, *place))
            self.unseen.add(Unseen(resource.name, error.message or str(error)))

    def _take(self, obj: Object, slight: bool) -> None:
        if slight:
            self._graph.add(slim(obj))
        else:
            self._graph.read(obj)

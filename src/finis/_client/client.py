"""The client that `finis.connect()` gives."""

from __future__ import annotations

import builtins
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from typing import Any, Literal, overload

from finis._base.errors import InputError, NotFound
from finis._base.kind import Kind, Spec, kind_of
from finis._base.objects import Change, Object
from finis._base.resource import Resource, Unseen
from finis._base.selectors import Selector, SelectorLike
from finis._client.deleting import Deleting
from finis._client.events import Events
from finis._client.guarding import Guarding
from finis._client.workloads import Workloads
from finis._diagnosis.result import Diagnosis, FinalizerOwner
from finis._kube.api import Api, Patch
from finis._kube.delete import delete_object
from finis._kube.finalizers import add_finalizers, remove_finalizers, require_uid
from finis._kube.scan import scan
from finis._kube.watch import changes

_PROPAGATION = {"background": "Background", "foreground": "Foreground", "orphan": "Orphan"}


class Client(Deleting, Guarding, Workloads):
    """A connection to one cluster, as `connect` gives it.

    Where a method takes `namespace`, None means `self.namespace`, the context's. Where it takes an
    `Object`, it acts on that UID and never on a namesake.

    Any method may raise `Unreachable`, `ConfigError`, `NotServed` for a kind that the cluster
    lacks, and `ApiError` or a subclass for what the server refuses.
    """

    def __init__(self, api: Api, namespace: str) -> None:
        self._api = api
        self._events = Events(api)
        self.namespace = namespace
        #: The API server's address.
        self.server = api.transport.server

    async def resource(self, kind: Kind | str, *, writing: bool = False) -> Resource:
        """How the cluster serves a `Kind`, or a TYPE as kubectl takes it. Raises `NotServed`.

        With `writing`, a TYPE that two custom groups serve is refused rather than guessed.
        """
        if isinstance(kind, str):
            return await self._api.discovery.resolve(kind, writing=writing)
        return await self._api.resource(kind)

    async def resources(self) -> tuple[builtins.list[Resource], builtins.list[Unseen]]:
        """Every resource served now, in its preferred version, and the groups that are down."""
        return await self._api.discovery.resources(refresh=True)

    async def get(
        self,
        kind: Kind[Spec],
        name: str,
        *,
        namespace: str | None = None,
        metadata_only: bool = False,
    ) -> Object[Spec]:
        """Read one object. Raises `NotFound`."""
        resource = await self._api.resource(kind)
        return await self._api.get(
            resource, namespace or self.namespace, name, metadata_only=metadata_only
        )

    async def refresh(self, obj: Object[Spec]) -> Object[Spec] | None:
        """The object as the server has it now, or None if this UID is gone."""
        fresh = await self._api.find(await self._api.resource(obj.kind), obj.namespace, obj.name)
        return fresh if fresh and fresh.uid == obj.uid else None

    async def list(
        self,
        kind: Kind[Spec],
        *,
        namespace: str | None = None,
        all_namespaces: bool = False,
        selector: SelectorLike = None,
        field_selector: str = "",
        metadata_only: bool = False,
    ) -> builtins.list[Object[Spec]]:
        """Read all objects of a kind as of one moment, 500 to a request."""
        return await self._api.list(
            await self._api.resource(kind),
            None if all_namespaces else namespace or self.namespace,
            selector=str(Selector(selector)),
            field_selector=field_selector,
            metadata_only=metadata_only,
        )

    async def watch(
        self,
        kind: Kind,
        *,
        namespace: str | None = None,
        all_namespaces: bool = False,
        selector: SelectorLike = None,
        field_selector: str = "",
        metadata_only: bool = False,
    ) -> AsyncGenerator[Change, None]:
        """Yield each existing object as ADDED, then every change, across broken connections.

        It ends only with an error that waiting cannot cure, such as `NotServed` or `Forbidden`.
        """
        stream = changes(
            self._api,
            await self._api.resource(kind),
            None if all_namespaces else namespace or self.namespace,
            selector=str(Selector(selector)),
            field_selector=field_selector,
            metadata_only=metadata_only,
        )
        async with aclosing(stream):
            async for change in stream:
                yield change

    async def create(
        self, manifest: Mapping[str, Any], *, namespace: str | None = None, dry_run: bool = False
    ) -> Object:
        """Create an object. Raises `Conflict` if the name is taken."""
        resource, namespace = await self._place(manifest, namespace)
        return await self._api.create(resource, namespace, manifest, dry_run=dry_run)

    async def apply(
        self,
        manifest: Mapping[str, Any],
        *,
        namespace: str | None = None,
        field_manager: str | None = None,
        force: bool = False,
        dry_run: bool = False,
    ) -> Object:
        """Server-side apply: create the object, or make it match.

        Raises `Conflict` for a field that another manager owns, unless `force` takes it over.
        """
        resource, namespace = await self._place(manifest, namespace)
        api = replace(self._api, field_manager=field_manager) if field_manager else self._api
        name = _name_of(manifest)
        return await api.apply(resource, namespace, name, manifest, force=force, dry_run=dry_run)

    async def replace(
        self,
        manifest: Mapping[str, Any],
        *,
        namespace: str | None = None,
        subresource: str | None = None,
        dry_run: bool = False,
    ) -> Object:
        """Store a whole object, as from `to_dict()`. Raises `Conflict` if it changed meanwhile."""
        resource, namespace = await self._place(manifest, namespace)
        name = _name_of(manifest)
        return await self._api.replace(
            resource, namespace, name, manifest, subresource=subresource, dry_run=dry_run
        )

    @overload
    async def patch(
        self,
        target: Object[Spec],
        patch: Patch,
        /,
        *,
        subresource: str | None = None,
        dry_run: bool = False,
    ) -> Object[Spec]: ...

    @overload
    async def patch(
        self,
        target: Kind[Spec],
        name: str,
        patch: Patch,
        /,
        *,
        namespace: str | None = None,
        subresource: str | None = None,
        dry_run: bool = False,
    ) -> Object[Spec]: ...

    async def patch(
        self,
        target: Object[Spec] | Kind[Spec],
        name: str | Patch,
        patch: Patch | None = None,
        /,
        *,
        namespace: str | None = None,
        subresource: str | None = None,
        dry_run: bool = False,
    ) -> Object[Spec]:
        """`patch(obj, patch)` or `patch(kind, name, patch)`.

        A dict is a merge patch and a list a JSON patch. A merge patch on a subresource of an
        `Object` raises `Conflict` if the object has changed at all.
        """
        if isinstance(target, Object) and not isinstance(name, str) and patch is None:
            patch = _for_uid(target, name, subresource)
            kind, namespace, name = target.kind, target.namespace, target.name
        elif isinstance(target, Kind) and isinstance(name, str) and patch is not None:
            kind, namespace = target, namespace or self.namespace
        else:
            raise InputError("call patch(obj, patch) or patch(kind, name, patch)")
        resource = await self._api.resource(kind)
        return await self._api.patch(
            resource, namespace, name, patch, subresource=subresource, dry_run=dry_run
        )

    async def delete(
        self,
        target: Object | Kind,
        name: str | None = None,
        *,
        namespace: str | None = None,
        cascade: Literal["background", "foreground", "orphan"] = "background",
        grace_period: int | None = None,
        if_unchanged: bool = False,
        dry_run: bool = False,
    ) -> Object | None:
        """Ask for a deletion without waiting. Returns the object while it lingers, else None.

        Already gone is success. With `if_unchanged`, any change since the `Object` was read raises
        `Conflict`.
        """
        if cascade not in _PROPAGATION:
            raise InputError(f"cascade is {cascade!r}; use background, foreground or orphan")
        ref = self._ref(target, name, namespace)
        resource = await self._api.resource(Kind(ref.api_version, ref.kind))
        if isinstance(target, Object):
            obj = target
        elif found := await self._api.find(resource, ref.namespace, ref.name):
            obj = found
        else:
            return None
        options: dict[str, Any] = {
            "propagation": _PROPAGATION[cascade],
            "grace_period": grace_period,
            "dry_run": dry_run,
        }
        if not if_unchanged or (obj.deleting and grace_period is None):
            return await delete_object(self._api, obj, **options)
        try:
            return await self._api.delete(resource, obj, **options)
        except NotFound:
            return None

    async def why(
        self, target: Object | Kind, name: str | None = None, *, namespace: str | None = None
    ) -> Diagnosis:
        """What keeps an object from going, or what a delete would wait for. Changes nothing.

            diagnosis = await kube.why(finis.kinds.Namespace, "shop")
            for blocker in diagnosis.blockers:
                print(blocker.cause, [remedy.command for remedy in blocker.remedies])

        An absent object is no error: `exists` is then false. What cannot be read on the way is
        named in `unseen`.
        """
        from finis._diagnosis.why import diagnose

        return (await diagnose(self._api, [self._ref(target, name, namespace)]))[0]

    async def finalizer_owners(
        self, pairs: Sequence[tuple[Object, str]]
    ) -> builtins.list[FinalizerOwner]:
        """For each object and finalizer: whose it is, and whether that controller still runs."""
        from finis._diagnosis.why import finalizer_owners

        return await finalizer_owners(self._api, pairs)

    async def dependents(
        self, owners: Sequence[Object]
    ) -> tuple[builtins.list[Object], builtins.list[Unseen]]:
        """What the garbage collector takes with these objects, and the kinds not readable."""
        from finis._deletion.dependents import Finder

        async with AsyncExitStack() as stack:
            finder = Finder(self._api, stack)
            return await finder.dependents(owners), sorted(finder.unseen)

    async def scan(
        self,
        resources: Sequence[Resource] | None = None,
        *,
        namespace: str | None = None,
        all_namespaces: bool = False,
        selector: SelectorLike = None,
        keep: Callable[[Object], bool] | None = None,
    ) -> tuple[builtins.list[Object], builtins.list[Unseen]]:
        """The metadata of the objects of many kinds (by default all), and the kinds not readable.

        `keep` picks objects as the pages arrive, which bounds the memory that a large scan takes.
        """
        where = None if all_namespaces else namespace or self.namespace
        return await scan(self._api, resources, where, selector=str(Selector(selector)), keep=keep)

    async def add_finalizer(self, obj: Object[Spec], *names: str) -> Object[Spec] | None:
        """Append finalizers. Returns the stored state, or None if this UID is gone.

        An object that is being deleted accepts none: check the result before relying on it.
        """
        current = await self._trusted(obj) if set(names) <= set(obj.finalizers) else obj
        return current and await add_finalizers(self._api, current, names)

    async def remove_finalizer(
        self, obj: Object[Spec], *names: str, if_unchanged: bool = False
    ) -> Object[Spec] | None:
        """Take just these finalizers off. Returns the stored state, or None if this UID is gone.

        With `if_unchanged`, any change since `obj` was read raises `Conflict`.
        """
        idle = set(names).isdisjoint(obj.finalizers) and not if_unchanged
        current = await self._trusted(obj) if idle else obj
        if current is None:
            return None
        return await remove_finalizers(self._api, current, names, if_unchanged=if_unchanged)

    async def event(self, obj: Object, reason: str, message: str, *, warning: bool = False) -> bool:
        """Record an Event, if the server takes it. A repeat within ten minutes returns False."""
        return await self._events.send(obj, reason, message, warning=warning)

    async def _trusted(self, obj: Object[Spec]) -> Object[Spec] | None:
        """A state in which "nothing to do" can be believed, since no write will check it."""
        # A Loop's pass is run again if its state was stale, and must cost nothing if it was not.
        return obj if self._api.observer else await self.refresh(obj)

    async def _place(
        self, manifest: Mapping[str, Any], namespace: str | None
    ) -> tuple[Resource, str]:
        stated = (manifest.get("metadata") or {}).get("namespace")
        if stated and namespace and stated != namespace:
            raise InputError(f"the manifest is for namespace {stated!r}, not {namespace!r}")
        return await self._api.resource(kind_of(manifest)), stated or namespace or self.namespace


def _name_of(manifest: Mapping[str, Any]) -> str:
    name = (manifest.get("metadata") or {}).get("name")
    if not isinstance(name, str):
        raise InputError(f"the {manifest['kind']} manifest has no metadata.name")
    return name


def _for_uid(obj: Object, patch: Patch, subresource: str | None) -> Patch:
    if not isinstance(patch, Mapping):
        return [require_uid(obj), *patch]
    guard = {"uid": obj.uid}
    if subresource:
        # A custom kind's /status ignores the UID in a merge patch, and would write to a namesake.
        guard["resourceVersion"] = obj.resource_version
    return {**patch, "metadata": {**guard, **(patch.get("metadata") or {})}}

"""From a command's arguments, or a caller's objects, to the objects that they mean."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from finis._base.errors import InputError, NotServed
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._base.resource import Resource
from finis._graph.protection import key
from finis._kube.api import Api
from finis._kube.lookup import served
from finis._kube.targets import Target, resolve_targets
from finis._protect.listing import listed


async def from_arguments(
    api: Api,
    targets: Sequence[Target],
    namespace: str,
    *,
    selector: str,
    everywhere: bool,
    within: str | None,
) -> list[Ref]:
    """`within` is the namespace if `-n` gave it."""
    refs = []
    for target in targets:
        try:
            resolved = await resolve_targets(api, [target], writing=True, within=within)
        except NotServed:
            # A protection can outlive its kind, and the command that it names must still lift it.
            stale = [
                entry.object
                for entry in await listed(api, None)
                if (entry.type, entry.object.name) == target
                and entry.object.namespace in (None, namespace)
            ]
            if not stale:
                raise
            refs += stale
            continue
        for resource, name in resolved:
            if name:
                refs.append(_ref(resource, namespace, name))
            else:
                where = None if everywhere else namespace
                found = await api.list(resource, where, selector=selector, metadata_only=True)
                refs += (obj.ref for obj in found)
    return _distinct(refs)


async def from_objects(api: Api, targets: Iterable[Object | Ref], namespace: str) -> list[Ref]:
    """Each in a version that is served. A `Ref` that lacks a namespace gets `namespace`."""
    refs = []
    for target in targets:
        ref = target.ref if isinstance(target, Object) else target
        if not isinstance(ref, Ref):
            raise InputError(f"a {type(target).__name__} names no object; give an Object or a Ref")
        if versions := await served(api, Kind(ref.api_version, ref.kind)):
            ref = _ref(versions[0], ref.namespace or namespace, ref.name)._replace(uid=ref.uid)
        refs.append(ref)
    return _distinct(refs)


def _ref(resource: Resource, namespace: str, name: str) -> Ref:
    if "delete" not in resource.verbs:
        raise InputError(f"{resource.name} cannot be deleted: the server offers no such request")
    kind = resource.kind
    return Ref(kind.api_version, kind.kind, namespace if resource.namespaced else None, name)


def _distinct(refs: Iterable[Ref]) -> list[Ref]:
    return list({key(ref): ref for ref in refs}.values())

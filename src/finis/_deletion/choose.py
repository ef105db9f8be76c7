"""From the arguments of `finis delete` to the objects that they mean."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from finis._base.errors import InputError
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._base.resource import Resource
from finis._base.selectors import Selector
from finis._base.text import some_of
from finis._deletion.absence import require_gone
from finis._kube.api import Api
from finis._kube.lookup import look_up, served
from finis._kube.targets import Target, resolve_targets

if TYPE_CHECKING:
    from finis._deletion.files import Named


class Choice(NamedTuple):
    """`namespace` is None without `-n`. `selector` is for TYPEs; manifests come filtered."""

    targets: Sequence[Target]
    manifests: Sequence[Named]
    selector: str
    namespace: str | None
    all_namespaces: bool
    field_selector: str = ""
    ignore_not_found: bool = True


class Chosen(msgspec.Struct):
    objects: list[Object] = []
    absent: list[Ref] = []
    warnings: list[str] = []
    #: The UIDs that were typed as TYPE/NAME. The rest were reached by -f, -l or --all.
    by_name: set[str] = set()
    #: By UID, the marks to keep an object that its manifest has. The live object may lack them.
    marked: dict[str, str] = {}


async def choose(api: Api, choice: Choice, default_namespace: str) -> Chosen:
    chosen = Chosen()
    marks = await _from_manifests(api, choice, default_namespace, chosen)
    typed = []
    resolved = await resolve_targets(api, choice.targets, writing=True, within=choice.namespace)
    for resource, name in resolved:
        _check_deletable(resource)
        if name:
            typed.append(_ref(resource, default_namespace, name))
            continue
        chosen.objects += await api.list(
            resource,
            None if choice.all_namespaces else default_namespace,
            selector=choice.selector,
            field_selector=choice.field_selector,
            metadata_only=True,
        )
    refs = [*marks, *typed]
    found = await look_up(api, refs)
    chosen.objects += (found[ref] for ref in refs if ref in found)
    chosen.by_name = {found[ref].uid for ref in typed if ref in found}
    chosen.marked = {found[ref].uid: mark for ref, mark in marks.items() if mark and ref in found}
    chosen.absent = list(dict.fromkeys(chosen.absent + [ref for ref in refs if ref not in found]))
    if chosen.absent and not choice.ignore_not_found:
        raise InputError(f"not found, so nothing was deleted: {some_of(chosen.absent, 5)}")
    return chosen


async def still_matches(api: Api, choice: Choice, obj: Object) -> bool:
    """Whether the selectors would choose `obj`, which is a fresh state of a chosen object."""
    if not Selector(choice.selector).matches(obj.labels):
        return False
    if not choice.field_selector:
        return True
    name = re.sub(r"[\\,=]", r"\\\g<0>", obj.name)
    listed = await api.list(
        await api.resource(obj.kind),
        obj.namespace,
        field_selector=f"metadata.name={name},{choice.field_selector}",
        metadata_only=True,
    )
    return any(other.uid == obj.uid for other in listed)


async def _from_manifests(
    api: Api, choice: Choice, default_namespace: str, chosen: Chosen
) -> dict[Ref, str | None]:
    """The objects of served kinds, each with its mark."""
    refs: dict[Ref, str | None] = {}
    resources = {}
    for kind, namespace, name, where, mark, _ in choice.manifests:
        if kind not in resources:
            resources[kind] = await served(api, kind)
            if not resources[kind]:
                chosen.warnings.append(await _not_served(api, kind, where))
        if not resources[kind]:
            chosen.absent.append(Ref(kind.api_version, kind.kind, namespace, name))
            continue
        resource = resources[kind][0]
        _check_deletable(resource)
        if resource.namespaced and namespace and choice.namespace not in (None, namespace):
            raise InputError(
                f"{where}: {kind.kind} {name} is in namespace {namespace}, "
                f"but -n says {choice.namespace}; leave -n out"
            )
        ref = _ref(resource, namespace or default_namespace, name)
        refs[ref] = mark or refs.get(ref)
    return refs


async def _not_served(api: Api, kind: Kind, where: str) -> str:
    """The warning. A kind that is merely misspelt must not pass for one that has gone."""
    await require_gone(api, kind)
    warning = f"{where}: the cluster serves {kind} in no version, so it counts as absent"
    resources, _ = await api.discovery.resources()
    alike = [r.kind for r in resources if r.kind.kind.lower() == kind.kind.lower()]
    for other in alike:
        if other.group == kind.group:
            raise InputError(f"{where}: the kind {kind.kind} is spelled {other.kind}")
    return warning + (f"; it does serve {alike[0]}, which is left alone" if alike else "")


def _ref(resource: Resource, namespace: str, name: str) -> Ref:
    kind = resource.kind
    return Ref(kind.api_version, kind.kind, namespace if resource.namespaced else None, name)


def _check_deletable(resource: Resource) -> None:
    if "delete" not in resource.verbs:
        raise InputError(f"{resource.name} cannot be deleted: the server offers no such request")

"""From the arguments of `finis delete` to the objects that they mean."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from finis._base.errors import InputError
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._base.resource import Resource
from finis._kube.api import Api
from finis._kube.lookup import look_up, served
from finis._kube.targets import Target, resolve_targets

if TYPE_CHECKING:
    from finis._deletion.files import Named


class Choice(NamedTuple):
    """`namespace` is None without `-n`."""

    targets: Sequence[Target]
    manifests: Sequence[Named]
    selector: str
    namespace: str | None
    all_namespaces: bool


@dataclass
class Chosen:
    objects: list[Object] = field(default_factory=list)
    absent: list[Ref] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


async def choose(api: Api, choice: Choice, default_namespace: str) -> Chosen:
    chosen = Chosen()
    refs = await _from_manifests(api, choice, default_namespace, chosen)
    for resource, name in await resolve_targets(api, choice.targets, writing=True):
        _check_deletable(resource)
        if name:
            refs.append(_ref(resource, default_namespace, name))
        else:
            namespace = None if choice.all_namespaces else default_namespace
            chosen.objects += await api.list(
                resource, namespace, selector=choice.selector, metadata_only=True
            )
            if choice.namespace and not resource.namespaced:
                chosen.warnings.append(
                    f"{resource.name} are cluster-scoped: -n does not limit them"
                )
    found = await look_up(api, refs)
    chosen.objects += (found[ref] for ref in refs if ref in found)
    chosen.absent = list(dict.fromkeys(chosen.absent + [ref for ref in refs if ref not in found]))
    return chosen


async def _from_manifests(
    api: Api, choice: Choice, default_namespace: str, chosen: Chosen
) -> list[Ref]:
    refs = []
    resources = {}
    for kind, namespace, name, where in choice.manifests:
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
        refs.append(_ref(resource, namespace or default_namespace, name))
    return refs


async def _not_served(api: Api, kind: Kind, where: str) -> str:
    """The warning. A kind that is merely misspelt must not pass for one that has gone."""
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

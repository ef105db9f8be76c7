"""What a teardown does not delete, and yet breaks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from finis import kinds
from finis._base.builtin import foreign_finalizers
from finis._base.errors import ApiError, NotServed
from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._base.resource import Unseen
from finis._deletion.plan import Plan
from finis._deletion.rules.order import HOOK_KINDS, WORKLOADS, looks_like_controller
from finis._graph.serving import Grant, bindings_of, served_by, services_needed
from finis._kube.api import Api
from finis._kube.lookup import look_up
from finis._kube.scan import scan, scannable

_LONG_RUNNING = (kinds.Deployment, kinds.StatefulSet, kinds.DaemonSet)


class Abandoned(NamedTuple):
    """Objects that stay, while the workload that appears to be their controller goes."""

    workload: Object
    objects: Sequence[Object]


class UnservedHook(NamedTuple):
    hook: Object
    namespace: str | None
    service: str


async def find_stranded(
    api: Api, plan: Plan
) -> tuple[list[Abandoned], list[UnservedHook], list[Unseen]]:
    """The last are the kinds in which a controller's objects could not be looked for."""
    doomed = plan.doomed
    abandoned, unseen = await _abandoned(api, doomed)
    return abandoned, await _unserved_hooks(api, doomed), unseen


async def _abandoned(
    api: Api, doomed: Mapping[str, Object]
) -> tuple[list[Abandoned], list[Unseen]]:
    workloads = [
        obj
        for obj in doomed.values()
        if obj.kind in _LONG_RUNNING
        or (obj in WORKLOADS and not obj.controller and looks_like_controller(obj))
    ]
    if not workloads:
        return [], []
    # Deleting an ordinary program should neither read the whole cluster nor complain that it can't.
    likely = any(map(looks_like_controller, workloads))
    resources, down = await scannable(api)
    plurals = {r.kind: r.plural for r in resources if is_custom(r.kind)}
    held, unseen = await scan(
        api,
        [r for r in resources if r.kind in plurals or (likely and r.name != "events")],
        None,
        keep=lambda obj: obj.uid not in doomed and bool(foreign_finalizers(obj)),
    )
    abandoned = []
    if held:
        bindings = await _list(api, kinds.ClusterRoleBinding) + await _list(api, kinds.RoleBinding)
        for workload in await _read(api, [obj.ref for obj in workloads]):
            grants = await _grants(api, bindings_of(workload, bindings))
            if left := served_by(workload, grants, held, plurals):
                abandoned.append(Abandoned(workload, left))
    return abandoned, down + unseen if likely else []


async def _grants(api: Api, bindings: Sequence[Object]) -> list[Grant]:
    grants = []
    for binding in bindings:
        kind, name = binding["roleRef"]["kind"], binding["roleRef"]["name"]
        ref = Ref(kinds.Role.api_version, kind, binding.namespace if kind == "Role" else None, name)
        for role in await _read(api, [ref]):
            grants += [Grant(rule, binding.namespace) for rule in role.get("rules") or ()]
    return grants


async def _unserved_hooks(api: Api, doomed: Mapping[str, Object]) -> list[UnservedHook]:
    services = {(obj.namespace, obj.name) for obj in doomed.values() if obj.kind == kinds.Service}
    return [
        UnservedHook(hook, namespace, name)
        for kind in (HOOK_KINDS if services else ())
        for hook in await _list(api, kind)
        if hook.uid not in doomed
        for namespace, name in sorted(services_needed(hook) & services)
    ]


# These only sharpen a warning, so a user who may not read them still gets to delete.


async def _list(api: Api, kind: Kind) -> list[Object]:
    with suppress(ApiError, NotServed):
        return await api.list(await api.resource(kind), None)
    return []


async def _read(api: Api, refs: Sequence[Ref]) -> list[Object]:
    with suppress(ApiError):
        found = await look_up(api, refs, whole=True)
        return [found[ref] for ref in refs if ref in found]
    return []

"""Keeping a controller object until none of its finalizers is left on a parent.

The object carries a finalizer of ours, and an annotation of the same name that lists the parent
types concerned: a type that is dropped while we are not running leaves no other trace.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, field

import finis
from finis.controllers.metacontroller import _spec
from finis.controllers.metacontroller._definition import look_up, name_fits
from finis.controllers.metacontroller._rights import reread, set_finalizer
from finis.names import METACONTROLLER_HOLD, METACONTROLLER_NAMESPACE_HOLD

_NAMED = 5


@dataclass
class Outstanding:
    """What keeps a controller from letting go of parent types."""

    types: set[str] = field(default_factory=set)
    #: The types that have parents left for the finalize hook.
    resources: list[finis.Resource] = field(default_factory=list)
    parents: list[finis.Object] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, shares: Collection[Outstanding]) -> Outstanding:
        """Those of several namespaces as one."""
        return cls(
            {name for share in shares for name in share.types},
            list({r.name: r for share in shares for r in share.resources}.values()),
            [parent for share in shares for parent in share.parents],
            [problem for share in shares for problem in share.problems],
        )

    def __str__(self) -> str:
        named = ", ".join(map(str, self.parents[:_NAMED]))
        if len(self.parents) > _NAMED:
            named += f" and {len(self.parents) - _NAMED} more"
        return "; ".join(
            [*([f"its finalizer is still on {named}"] if named else []), *self.problems]
        )


def hold_name(namespace: str | None) -> str:
    """Processes that each serve one namespace share a controller object, so each has its own."""
    return METACONTROLLER_NAMESPACE_HOLD + namespace if namespace else METACONTROLLER_HOLD


def types_to_hold(controller: finis.Object, spec: _spec.Spec) -> set[str]:
    """The parent types that get the controller's finalizer."""
    if controller.deleting or not (_spec.finalizes(spec) and name_fits(controller)):
        return set()
    return {rule.type_name for rule in spec.parent_rules}


def types_to_leave(controller: finis.Object, spec: _spec.Spec, name: str) -> set[str]:
    """The parent types that may have the controller's finalizer, and should not keep it."""
    held = set(filter(None, controller.annotations.get(name, "").split(",")))
    if controller.deleting and (name in controller.finalizers or _spec.finalizes(spec)):
        held |= {rule.type_name for rule in spec.parent_rules}
    return held - types_to_hold(controller, spec)


async def store(
    kube: finis.Client, controller: finis.Object, name: str, types: Collection[str]
) -> finis.Object | None:
    """Hold the controller for these types; with none, let it go. Returns it, unless it is gone."""
    listed = ",".join(sorted(types)) or None
    if controller.annotations.get(name) != listed:
        metadata = {"annotations": {name: listed}, "resourceVersion": controller.resource_version}
        controller = await kube.patch(controller, {"metadata": metadata})
    if types:
        return await kube.add_finalizer(controller, name)
    return await kube.remove_finalizer(controller, name, if_unchanged=True)


async def leave(
    kube: finis.Client,
    controller: finis.Object,
    spec: _spec.Spec,
    types: Collection[str],
    namespace: str | None,
    *,
    dry_run: bool = False,
) -> Outstanding:
    """The parents of these types that have the controller's finalizer.

    If it has no finalize hook any more, the finalizer is taken off instead, unless `dry_run`.
    It asks the server, not a cache, and needs no running controller: one that cannot start any
    more must still be able to go.
    """
    finalizer, outstanding = _spec.finalizer_of(controller), Outstanding()
    for type_name in sorted(types):
        try:
            async for resource, parent in _holding(kube, spec, type_name, finalizer, namespace):
                if dry_run or _spec.finalizes(spec):
                    if type_name not in outstanding.types:
                        outstanding.types.add(type_name)
                        outstanding.resources.append(resource)
                    outstanding.parents.append(parent)
                elif whole := await reread(kube, parent):
                    await set_finalizer(kube, whole, finalizer, present=False)
        except finis.Error as error:
            outstanding.types.add(type_name)
            outstanding.problems.append(str(error))
    return outstanding


async def _holding(
    kube: finis.Client, spec: _spec.Spec, type_name: str, finalizer: str, namespace: str | None
) -> AsyncIterator[tuple[finis.Resource, finis.Object]]:
    if resource := await _served(kube, spec, type_name):
        parents, unseen = await kube.scan(
            [resource],
            namespace=namespace,
            all_namespaces=namespace is None,
            keep=lambda obj: finalizer in obj.finalizers,
        )
        for entry in unseen:
            raise finis.Error(f"{entry.resource} cannot be listed: {entry.reason}")
        for parent in parents:
            yield resource, parent


async def _served(kube: finis.Client, spec: _spec.Spec, type_name: str) -> finis.Resource | None:
    """In the version that the hook expects if possible, else in any. None: it has no objects."""
    rule = next((r for r in reversed(spec.parent_rules) if r.type_name == type_name), None)
    try:
        if rule:
            return await look_up(kube, rule.api_version, rule.resource)
    except finis.NotServed:
        pass
    try:
        resource = await kube.resource(type_name)
    except finis.NotServed:
        return None
    return resource if resource.name == type_name else None

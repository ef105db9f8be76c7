"""A controller object, checked, with its resource rules looked up in the cluster."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import finis
from finis.controllers.metacontroller import _spec
from finis.controllers.metacontroller._webhook import Webhook

_NAME_LIMIT = 43


class NoStatusSubresource(finis.Error):
    """A composite's parents have nowhere to take the status that its hook returns."""


@dataclass(frozen=True)
class ParentType:
    """`closed`: no new parent is taken on, since the controller is being deleted.

    `dropped`: its spec no longer names the type either, so parents are only finalized.
    """

    resource: finis.Resource
    labels: finis.Selector = field(default_factory=finis.Selector)
    annotations: finis.Selector = field(default_factory=finis.Selector)
    ignore_status_changes: bool = False
    closed: bool = False
    dropped: bool = False

    def selects(self, obj: finis.Object) -> bool:
        return self.labels.matches(obj.labels) and self.annotations.matches(obj.annotations)

    def notices(self, old: finis.Object, new: finis.Object) -> bool:
        """Whether a change to a parent is worth a pass."""
        before, after = ((o.uid, o.generation, o.labels, o.annotations) for o in (old, new))
        return not self.ignore_status_changes or new.deleting is not None or before != after


@dataclass(frozen=True)
class ChildType:
    resource: finis.Resource
    strategy: _spec.ChildStrategy


@dataclass(frozen=True)
class Definition:
    spec: _spec.Spec
    finalizer: str
    parents: Mapping[finis.Kind, ParentType]
    children: Mapping[finis.Kind, ChildType]

    def concerns(self, parent: finis.Object) -> bool:
        """Whether a pass over this object has anything to do."""
        type_, ours = self.parents[parent.kind], self.finalizer in parent.finalizers
        if type_.dropped:
            return ours and parent.deleting is not None
        return ours or (type_.selects(parent) and not type_.closed)

    @property
    def composite(self) -> _spec.CompositeSpec | None:
        return self.spec if isinstance(self.spec, _spec.CompositeSpec) else None

    @property
    def rolls(self) -> bool:
        return bool(self.composite) and any(c.strategy.rolls for c in self.children.values())


def name_fits(controller: finis.Object) -> bool:
    """Whether the finalizer named after this controller is one that the server accepts."""
    return len(controller.name) <= _NAME_LIMIT


def webhooks(controller: finis.Object, spec: _spec.Spec) -> dict[str, Webhook]:
    """The hooks that are set, by name. Raises `InputError` where only an edit can help."""
    found = {}
    for name in ("sync", "finalize", "customize"):
        hook: _spec.Hook | None = getattr(spec.hooks, name, None)
        try:
            if hook and hook.webhook:
                found[name] = Webhook(
                    controller, name, hook.version, hook.webhook, spec.endpoint_configs
                )
        except finis.InputError as error:
            raise finis.InputError(f"spec.hooks.{name}.webhook: {error}") from None
    if not found.keys() & {"sync", "finalize"}:
        raise finis.InputError("spec.hooks needs a sync or a finalize hook with a webhook")
    if "finalize" in found and not name_fits(controller):
        raise finis.InputError(
            f"a controller with a finalize hook needs a name of at most {_NAME_LIMIT} characters, "
            f"since its finalizer is named after it; this one has {len(controller.name)}"
        )
    return found


async def define(
    kube: finis.Client,
    controller: finis.Object,
    spec: _spec.Spec,
    awaited: Sequence[finis.Resource],
    earlier: Definition | None = None,
) -> Definition:
    """`awaited` are the types that it is done with, but for parents that have its finalizer.

    `earlier` is how it last ran. That names the kinds of children whose CRD has since been deleted.
    """
    parents = {r.kind: ParentType(r, closed=True, dropped=True) for r in awaited}
    closed, left = _spec.is_closing(controller, spec), {r.name: r for r in awaited}
    # Of two rules for one type, the last counts.
    for rule in {rule.type_name: rule for rule in spec.parent_rules}.values():
        if closed and rule.type_name not in left:
            continue  # An uninstall may have removed its CRD already.
        labels, annotations = rule.label_selector.compiled(), finis.Selector()
        str(labels)  # Raises for a key or a value that no label can have.
        if isinstance(rule, _spec.DecoratedRule):
            annotations = rule.annotation_selector.compiled()
        resource = left.get(rule.type_name) or await look_up(kube, rule.api_version, rule.resource)
        parents[resource.kind] = ParentType(
            resource, labels, annotations, rule.ignore_status_changes, closed
        )
    children = {}
    known = {c.resource.name: c.resource for c in earlier.children.values()} if earlier else {}
    for child in {rule.type_name: rule for rule in spec.child_rules}.values():
        try:
            resource = await look_up(kube, child.api_version, child.resource)
        except finis.NotServed:
            name = child.type_name
            if not (_spec.finalizes(spec) and name in known and await is_gone(kube, known[name])):
                raise
            resource = known[name]
        children[resource.kind] = ChildType(resource, child.update_strategy)
    definition = Definition(spec, _spec.finalizer_of(controller), parents, children)
    for parent in parents.values() if definition.composite else ():
        name = parent.resource.name
        if "status" not in parent.resource.subresources:
            raise NoStatusSubresource(f"{name} has no status subresource: enable it in its CRD")
        if definition.rolls and not parent.resource.namespaced:
            raise finis.InputError(
                f"rolling updates need a namespaced parent, and {name} is cluster-scoped: "
                "use the method Recreate or InPlace"
            )
    return definition


async def is_gone(kube: finis.Client, resource: finis.Resource) -> bool:
    """Whether no version is served. One that was dropped says nothing of the objects."""
    try:
        await kube.resource(resource.name)
    except finis.NotServed:
        return True
    return False


async def look_up(kube: finis.Client, api_version: str, plural: str) -> finis.Resource:
    """The resource that a rule names: by its plural, and in exactly that version."""
    group, _, version = api_version.rpartition("/")
    missing = f"the cluster does not serve {plural!r} in {api_version!r}"
    try:
        resource = await kube.resource(f"{plural}.{version}.{group}")
    except finis.NotServed:
        raise finis.NotServed(f"{missing}; is its CRD installed?") from None
    if (resource.kind.api_version, resource.plural) != (api_version, plural):
        meant = f"{resource.plural!r} in {resource.kind.api_version!r}"
        raise finis.NotServed(f"{missing}; did you mean {meant}?")
    return resource

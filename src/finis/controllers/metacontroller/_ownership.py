"""Which objects are a parent's children, and adopting or releasing those that should change."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

import finis
from finis.controllers.metacontroller._gojson import Json
from finis.controllers.metacontroller._record import with_metadata
from finis.controllers.metacontroller._spec import LabelSelector

DECORATOR_ANNOTATION = "metacontroller.k8s.io/decorator-controller"
UID_LABEL = "controller-uid"


def owner_reference(parent: finis.Object) -> Json:
    return {
        "apiVersion": parent.kind.api_version,
        "kind": parent.kind.kind,
        "name": parent.name,
        "uid": parent.uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }


def within_reach(parent: finis.Object, namespace: str | None) -> bool:
    return parent.namespace in (None, namespace)


def controlled(cache: finis.Cache, parent: finis.Object) -> list[finis.Object]:
    return [
        obj
        for obj in cache.owned_by(parent.uid)
        if obj.controller and obj.controller.uid == parent.uid
        if within_reach(parent, obj.namespace)
    ]


def child_selector(parent: finis.Object, *, generated: bool) -> LabelSelector:
    """What a composite's parent selects its children by."""
    if generated:
        return LabelSelector({UID_LABEL: parent.uid})
    try:
        stated = parent.spec.get("selector") or {}
        selector = msgspec.convert({k: v for k, v in stated.items() if v}, LabelSelector)
        text = str(selector.compiled())
    except (AttributeError, msgspec.ValidationError, finis.InputError) as error:
        raise finis.InputError(f"spec.selector is no label selector: {error}") from None
    if not text:
        raise finis.InputError(
            "spec.selector needs matchLabels or matchExpressions, "
            "unless the controller sets generateSelector"
        )
    return selector


@dataclass
class Claimer:
    """Brings owner references in line with a selector, for one pass over a composite's parent."""

    kube: finis.Client
    parent: finis.Object
    _confirmed: bool = False

    async def claim(self, cache: finis.Cache, selector: LabelSelector) -> list[finis.Object]:
        """The parent's objects in this cache, after adoptions and releases."""
        parent, matches, ours = self.parent, selector.compiled().matches, []
        for obj in controlled(cache, parent):
            if matches(obj.labels):
                ours.append(obj)
            elif not parent.deleting:
                await self._set_owner(obj)
        if parent.deleting:
            return ours
        for obj in _orphans(cache, parent.namespace, selector):
            if matches(obj.labels) and within_reach(parent, obj.namespace) and not obj.deleting:
                await self._confirm_parent()
                ours.append(await self._set_owner(obj, owner_reference(parent)))
        return ours

    async def _confirm_parent(self) -> None:
        # Orphan deletion strips references before our cache shows the parent as terminating. An
        # adoption at that moment would hand the child back to the garbage collector.
        if not self._confirmed:
            fresh = await self.kube.refresh(self.parent)
            if fresh is None or fresh.deleting:
                raise finis.Conflict(f"adopt for {self.parent}", code=409, message="it is deleted")
            self._confirmed = True

    async def _set_owner(self, obj: finis.Object, *ours: Json) -> finis.Object:
        listed = obj["metadata"].get("ownerReferences") or ()
        owners = [*(entry for entry in listed if entry["uid"] != self.parent.uid), *ours]
        return await self.kube.replace(with_metadata(obj.to_dict(), ownerReferences=owners))


def _orphans(
    cache: finis.Cache, namespace: str | None, selector: LabelSelector
) -> list[finis.Object]:
    """The objects without a controller that have one of the selector's labels."""
    pair = next(map("=".join, selector.match_labels.items()), "")
    return cache.by(_orphan_labels, f"{namespace or ''} {pair}")


def _orphan_labels(obj: finis.Object) -> Iterator[str]:
    """Under each label and under no text, both for its namespace and for all."""
    if obj.controller is None:
        for pair in ("", *map("=".join, obj.labels.items())):
            yield from {f" {pair}", f"{obj.namespace or ''} {pair}"}

"""Making, repairing and deleting one controller's children."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from finis._base.errors import NotFound
from finis._base.groups import is_custom
from finis._base.objects import Change, Object
from finis._controller.rules.children import (
    Child,
    Manifest,
    Standing,
    covers,
    covers_metadata,
    desired,
    ownership,
)
from finis._controller.rules.takeover import take_over_fields
from finis._kube.api import Api, Patch
from finis._kube.finalizers import edit, require_uid, require_version
from finis.names import DIGEST_ANNOTATION, OWNER_ANNOTATION


class ChildWriter:
    def __init__(self, api: Api, controller: str) -> None:
        self._api = api
        self._controller = controller
        # Children that the server stores in another spelling ("0.5" as "500m"), and the state in
        # which an apply last showed that nothing is amiss.
        self._verified: dict[str, int | str] = {}

    def note(self, change: Change) -> None:
        if change.type == "DELETED":
            self._verified.pop(change.object.uid, None)

    async def create(self, child: Child, parent: Object) -> None:
        """Raises `Conflict` if the name is taken."""
        # An apply, because a child made by `create` never loses a field to a later apply. With a
        # resourceVersion that nothing has, because even an unforced apply would put our owner
        # reference on a stranger's object.
        manifest = desired(child, parent, self._controller, None)
        await self._apply(child, manifest, {"resourceVersion": "1"})

    async def repair(self, child: Child, parent: Object, existing: Object, whose: Standing) -> bool:
        """Make a child that is ours or claimed match. Returns whether it was adopted."""
        if existing.deleting or whose is Standing.ORPHANED:
            return False
        if child.once is True:
            await self._mark(child, parent, existing)
        elif not self._matches(
            existing, manifest := desired(child, parent, self._controller, existing)
        ):
            if existing.annotations.get(DIGEST_ANNOTATION) is None or whose is Standing.UNOWNED:
                existing = await self._take_over(existing, parent)
            guard = {"uid": existing.uid, "resourceVersion": existing.resource_version}
            await self._apply(child, manifest, guard)
        return whose is Standing.UNOWNED

    async def delete(self, children: Iterable[Object], *, foreground: bool = False) -> None:
        """Delete exactly these states: one that changed may have been orphaned since."""
        propagation = "Foreground" if foreground else "Background"
        for child in children:
            resource = await self._api.resource(child.kind)
            try:
                await self._api.delete(resource, child, propagation=propagation)
            except NotFound:
                # Or the handler would ask for this delete again and again until the watch knew.
                if self._api.observer:
                    self._api.observer.removed(child)

    async def orphan(self, child: Object) -> None:
        """Cut loose a child that has no owner reference for the garbage collector to strip."""

        def patch_for(current: Object) -> Patch | None:
            if OWNER_ANNOTATION not in current.annotations:
                return None
            return {"metadata": {"uid": current.uid, "annotations": {OWNER_ANNOTATION: None}}}

        await edit(self._api, child, patch_for)

    def _matches(self, existing: Object, manifest: Manifest) -> bool:
        if not covers_metadata(existing["metadata"], manifest["metadata"]):
            return False
        if self._verified.get(existing.uid) == _body_version(existing):
            return True
        omits_empty = not is_custom(existing.kind)
        return all(
            covers(existing.get(key), value, omits_empty=omits_empty)
            for key, value in manifest.items()
            if key != "metadata"
        )

    async def _apply(self, child: Child, manifest: Manifest, guard: dict[str, str]) -> None:
        resource = await self._api.resource(child.kind)
        guarded = {**manifest, "metadata": {**manifest["metadata"], **guard}}
        stored = await self._api.apply(resource, child.namespace, child.name, guarded, force=True)
        if child.once is not True and not self._matches(stored, manifest):
            self._verified[stored.uid] = _body_version(stored)

    async def _mark(self, child: Child, parent: Object, existing: Object) -> None:
        marks, metadata = ownership(child, parent, self._controller), existing["metadata"]
        if covers_metadata(metadata, marks):
            return
        if child.referenced:
            others = [o for o in metadata.get("ownerReferences") or () if o["uid"] != parent.uid]
            marks["ownerReferences"] += others
        guard = {"uid": existing.uid, "resourceVersion": existing.resource_version}
        await self._patch(existing, {"metadata": {**marks, **guard}})

    async def _take_over(self, existing: Object, parent: Object) -> Object:
        entries = take_over_fields(existing, parent.uid, self._api.field_manager)
        if entries is None:
            return existing
        step: dict[str, Any] = {"op": "add", "path": "/metadata/managedFields", "value": entries}
        return await self._patch(existing, [require_uid(existing), require_version(existing), step])

    async def _patch(self, obj: Object, patch: Patch) -> Object:
        resource = await self._api.resource(obj.kind)
        return await self._api.patch(resource, obj.namespace, obj.name, patch)


def _body_version(obj: Object) -> int | str:
    # The generation, where there is one, stays put while only the status changes.
    return obj.generation or obj.resource_version

"""Making, repairing and deleting one controller's children."""

from __future__ import annotations

from finis._base.errors import ApiError, NotFound
from finis._base.groups import is_custom
from finis._base.objects import Change, Object, metadata_fields
from finis._controller.rules.children import (
    Child,
    Manifest,
    Standing,
    covers,
    covers_metadata,
    desired,
    ownership,
)
from finis._controller.staged import Place
from finis._kube.api import Api, Patch
from finis._kube.finalizers import edit, remove_finalizers
from finis.names import ONCE_FINALIZER, OWNER_ANNOTATION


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

    async def create(self, child: Child, parent: Object) -> Object:
        """Raises `Conflict` if the name is taken."""
        # An apply, because a child made by `create` never loses a field to a later apply. With a
        # resourceVersion that nothing has, because even an unforced apply would put our owner
        # reference on a stranger's object.
        manifest = desired(child, parent, self._controller, None)
        return await self._apply(child, manifest, {"resourceVersion": "1"})

    async def try_create(self, place: Place, manifest: Manifest) -> ApiError | None:
        """What the server would answer. It admits and validates before it looks at the name."""
        resource = await self._api.resource(place.kind)
        try:
            await self._api.create(resource, place.namespace, manifest, dry_run=True)
        except ApiError as error:
            if error.code not in (400, 403, 409, 422):
                raise
            return error
        return None

    async def repair(self, child: Child, parent: Object, existing: Object, whose: Standing) -> bool:
        """Make a child that is ours or claimed match. Returns whether it wrote."""
        if existing.deleting or whose is Standing.ORPHANED:
            return False
        if child.once is True:
            return await self._mark(child, parent, existing)
        manifest = desired(child, parent, self._controller, existing)
        if self._matches(existing, manifest):
            return False
        guard = {"uid": existing.uid, "resourceVersion": existing.resource_version}
        await self._apply(child, manifest, guard)
        return True

    async def delete(self, child: Object, *, foreground: bool) -> None:
        """Delete exactly this state: one that changed may have been orphaned since."""
        left: Object | None = child
        if not child.deleting:
            resource = await self._api.resource(child.kind)
            propagation = "Foreground" if foreground else "Background"
            try:
                left = await self._api.delete(resource, child, propagation=propagation)
            except NotFound:
                # Or the cache would show it until the watch knew.
                if self._api.observer:
                    self._api.observer.removed(child)
                return
        if left:
            await self.release(left)

    async def release(self, child: Object) -> None:
        """Take off the finalizer that keeps a `once=` child, if it has it."""
        await remove_finalizers(self._api, child, [ONCE_FINALIZER + self._controller])

    async def orphan(self, child: Object) -> None:
        """Cut loose a child that has no owner reference for the garbage collector to strip."""

        def patch_for(current: Object) -> Patch | None:
            if OWNER_ANNOTATION not in current.annotations:
                return None
            return {"metadata": {"uid": current.uid, "annotations": {OWNER_ANNOTATION: None}}}

        await edit(self._api, child, patch_for)

    def _matches(self, existing: Object, manifest: Manifest) -> bool:
        wanted = manifest["metadata"]
        if not covers_metadata(metadata_fields(existing, wanted), wanted):
            return False
        if self._verified.get(existing.uid) == _body_version(existing):
            return True
        omits_empty = not is_custom(existing.kind)
        return all(
            covers(existing.get(key), value, omits_empty=omits_empty)
            for key, value in manifest.items()
            if key != "metadata"
        )

    async def _apply(self, child: Child, manifest: Manifest, guard: dict[str, str]) -> Object:
        resource = await self._api.resource(child.kind)
        guarded = {**manifest, "metadata": {**manifest["metadata"], **guard}}
        stored = await self._api.apply(resource, child.namespace, child.name, guarded, force=True)
        if child.once is not True and not self._matches(stored, manifest):
            self._verified[stored.uid] = _body_version(stored)
        return stored

    async def _mark(self, child: Child, parent: Object, existing: Object) -> bool:
        marks, metadata = ownership(child, parent, self._controller), existing["metadata"]
        if covers_metadata(metadata, marks):
            return False
        if child.referenced:
            others = [o for o in metadata.get("ownerReferences") or () if o["uid"] != parent.uid]
            marks["ownerReferences"] += others
        if child.finalizer:
            marks["finalizers"] = list(dict.fromkeys([*existing.finalizers, child.finalizer]))
        guard = {"uid": existing.uid, "resourceVersion": existing.resource_version}
        resource = await self._api.resource(child.kind)
        await self._api.patch(resource, child.namespace, child.name, {"metadata": marks | guard})
        return True


def _body_version(obj: Object) -> int | str:
    # The generation, where there is one, stays put while only the status changes.
    return obj.generation or obj.resource_version

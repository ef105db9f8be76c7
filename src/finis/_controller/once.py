"""Letting go of `once=` children, which a finalizer keeps until their parent's cleanup is done.

Foreground deletion and a namespace's deletion remove children at once, and such a child may have
the only copy of a generated password. The finalizer comes off after the parent's own, so that a
cleanup which runs again after a crash still finds it.
"""

from __future__ import annotations

from finis._base.errors import NamespaceTerminating
from finis._base.objects import Change, Object
from finis._controller.rules.children import Standing, parent_of, standing
from finis._controller.staged import Place
from finis._controller.state import State
from finis._loop.key import Key
from finis.names import ONCE_FINALIZER, OWNER_LABEL


class OnceChildren:
    def __init__(self, state: State) -> None:
        self._state = state
        self._finalizer = ONCE_FINALIZER + state.name
        self._by_parent: dict[Key, set[Place]] = {}

    def __contains__(self, parent: Key) -> bool:
        return parent in self._by_parent

    def note(self, change: Change) -> Key | None:
        """Take a change to a child. Returns the key whose pass should look at it, if any."""
        child = change.object
        if change.type == "DELETED" or self._finalizer not in child.finalizers:
            return None
        key = self._key_for(child)
        if key:
            self._by_parent.setdefault(key, set()).add(Place.of(child))
        return key

    async def settle(self, key: Key) -> None:
        """After a pass: release the children that no cleanup will need."""
        for place in list(self._by_parent.get(key, ())):
            if (child := self._kept(place, key)) and not await self._is_needed(child, key):
                await self._state.writer.release(child)
            if not self._kept(place, key):
                self._by_parent[key].remove(place)
        if not self._by_parent.get(key, True):
            del self._by_parent[key]

    def _kept(self, place: Place, key: Key) -> Object | None:
        child = self._state.children(place.kind).get(place.name, namespace=place.namespace)
        kept = child and self._finalizer in child.finalizers and self._key_for(child) == key
        return child if kept else None

    def _key_for(self, child: Object) -> Key | None:
        state, owner = self._state, child.controller
        kind = state.controller.kind
        if not (_parent_uid(child) and (parent := parent_of(child))):
            # Orphaned, so it names no parent. Any key will do that is the same after a restart.
            return Key(kind, child.namespace, child.name)
        if owner is None:
            return Key(kind, *parent) if state.reaches(parent[0]) else None
        if (owner.api_version.rpartition("/")[0], owner.kind) != (kind.group, kind.kind):
            # The child of an unrelated controller that has the same name.
            return None
        resource = state.ctx.cache(kind).resource
        namespace = None if resource and not resource.namespaced else child.namespace
        return Key(kind, namespace, owner.name)

    async def _is_needed(self, child: Object, key: Key) -> bool:
        state, uid = self._state, _parent_uid(child)
        if uid is None:
            return False

        def awaits_cleanup(parent: Object | None) -> bool:
            return bool(parent and parent.uid == uid and state.controller._awaits_cleanup(parent))

        parent = state.cached(key)
        if parent and awaits_cleanup(parent) and (parent.deleting or not child.deleting):
            return True
        watched = state.watched(key)
        if parent is None and watched and awaits_cleanup(watched) and not watched.deleting:
            # Its DELETED event, still to come, may call for a cleanup.
            return True
        if parent and parent.uid == uid and parent.deleting:
            return False
        # The watch of children can be ahead of their parents'.
        parent = None
        if resource := await state.served(key.kind):
            parent = await state.api.find(resource, key.namespace, key.name, metadata_only=True)
        if not (child.controller or child.deleting or (parent and parent.uid == uid)):
            # An annotation names no kind. A controller of the same name would put it back at once.
            return True
        if not (parent and awaits_cleanup(parent)):
            return awaits_cleanup(state.cached(key))
        return bool(parent.deleting or not child.deleting or await self._namespace_ends(child, key))

    async def _namespace_ends(self, child: Object, parent: Key) -> bool:
        """Whether the parent is about to be deleted too. The operator may not read namespaces."""
        head = {"apiVersion": child.kind.api_version, "kind": child.kind.kind}
        if not (parent.namespace and child.namespace):
            return False
        place = Place(child.kind, parent.namespace, child.name)
        probe = {**head, "metadata": {"name": child.name}}
        return isinstance(await self._state.writer.try_create(place, probe), NamespaceTerminating)


def _parent_uid(child: Object) -> str | None:
    """None once it has been cut loose."""
    uid = child.labels.get(OWNER_LABEL)
    return uid if uid and standing(child, uid) is Standing.OURS else None

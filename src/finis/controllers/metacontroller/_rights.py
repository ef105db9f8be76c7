"""Reads and writes that need no verb which the Go program does without.

It reads from lists and writes parents with `update`, so its role may lack `get` and `patch`.
"""

from __future__ import annotations

from contextlib import suppress
from weakref import WeakKeyDictionary

import finis
from finis.controllers.metacontroller._record import with_metadata

_ATTEMPTS = 10
# So that each running controller is refused once, and not once for each parent.
_unpatchable: WeakKeyDictionary[finis.Client, set[finis.Kind]] = WeakKeyDictionary()


async def read(
    kube: finis.Client, kind: finis.Kind, namespace: str | None, name: str
) -> finis.Object | None:
    try:
        return await kube.get(kind, name, namespace=namespace)
    except finis.NotFound:
        return None
    except finis.Forbidden as refusal:
        try:
            found = await kube.list(
                kind, namespace=namespace, field_selector=f"metadata.name={name}"
            )
        except finis.Forbidden:
            raise refusal from None
        return next(iter(found), None)


async def reread(kube: finis.Client, obj: finis.Object) -> finis.Object | None:
    """The whole object as the server has it now, or None if this UID is gone."""
    fresh = await read(kube, obj.kind, obj.namespace, obj.name)
    return fresh if fresh and fresh.uid == obj.uid else None


async def set_finalizer(
    kube: finis.Client, parent: finis.Object, name: str, *, present: bool
) -> finis.Object | None:
    """Add or remove one. Returns the stored state, or None if this UID is gone."""
    if (name in parent.finalizers) == present:
        return parent
    if parent.kind not in _unpatchable.get(kube, ()):
        with suppress(finis.Forbidden):
            return await (kube.add_finalizer if present else kube.remove_finalizer)(parent, name)
    stored = await _update_finalizers(kube, parent, name, present)
    _unpatchable.setdefault(kube, set()).add(parent.kind)
    return stored


async def _update_finalizers(
    kube: finis.Client, parent: finis.Object, name: str, present: bool
) -> finis.Object | None:
    current: finis.Object | None = parent
    for _ in range(_ATTEMPTS):
        if not current or (name in current.finalizers) == present or (present and current.deleting):
            return current
        names = [*(other for other in current.finalizers if other != name), *[name] * present]
        try:
            stored = await kube.replace(with_metadata(current.to_dict(), finalizers=names))
        except (finis.Conflict, finis.NotFound):
            current = await reread(kube, parent)
        else:
            # The reply to an update that ends a deletion may still list the finalizer.
            return None if stored.deleting and not names else stored
    raise finis.Conflict(f"update {parent}", code=409, message="it keeps changing")

"""One pass over a parent's children, as the server has them now."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import finis
from finis.controllers.release._rule import (
    Release,
    is_orphaning,
    is_to_be_deleted,
    kinship,
    owns,
    parents_of,
)

_log = logging.getLogger("finis")
_WORKERS = 8


@dataclass
class ChildrenPass:
    """`parent` must have been read before this runs, or an orphaning could go unseen."""

    kube: finis.Client
    release: Release
    parent: finis.Object
    # Whether it found no finalizer to remove, and lost no race.
    clean: bool = True
    failures: list[str] = field(default_factory=list)
    _descends: dict[str, bool] = field(default_factory=dict)

    async def run(self) -> None:
        for kind in self.release.children:
            try:
                waiting = iter(await self._list(kind))
            except finis.Error as error:
                self.failures.append(str(error))
                continue
            async with asyncio.TaskGroup() as workers:
                for _ in range(_WORKERS):
                    workers.create_task(self._work(waiting))

    async def _list(self, kind: finis.Kind) -> list[finis.Object]:
        home = self.parent.namespace
        try:
            return await self.kube.list(
                kind, namespace=home, all_namespaces=home is None, metadata_only=True
            )
        except finis.NotServed:
            pass
        # A version that was dropped says nothing of the objects; a CRD that is gone took them all.
        served, unseen = await self.kube.resources()
        for resource in served:
            if (resource.kind.group, resource.kind.kind) == (kind.group, kind.kind):
                raise finis.Error(f"{kind} is no longer served: use {resource.kind.api_version}")
        if down := [entry for entry in unseen if entry.resource.partition("/")[0] == kind.group]:
            raise finis.Error(f"cannot list {kind}: {down[0].reason}")
        return []

    async def _work(self, waiting: Iterator[finis.Object]) -> None:
        for obj in waiting:
            try:
                await self._settle(obj)
            except finis.Error as error:
                self.failures.append(str(error))

    async def _settle(self, obj: finis.Object) -> None:
        release, parent = self.release, self.parent
        held = [name for name in obj.finalizers if name in release.finalizers]
        if not (held or is_to_be_deleted(release, parent, obj)):
            return
        relation = kinship(release, parent, obj)
        if relation == "stranger" or (relation != "child" and not await self._is_below(obj)):
            return
        if await self._has_another_parent(obj):
            return
        child: finis.Object | None = obj
        if held:
            child = await self.kube.remove_finalizer(obj, *held)
            self.clean = False
            _log.info("%s: removed %s from %s", parent, ", ".join(held), obj)
        if child is None or not is_to_be_deleted(release, parent, child):
            return
        try:
            # Only if unchanged: the change may be that it has just been orphaned.
            await self.kube.delete(
                child, cascade=_cascade(child), grace_period=0, if_unchanged=True
            )
        except finis.Conflict:
            self.clean = False
        else:
            _log.info("%s: force-deleted %s", parent, child)

    async def _has_another_parent(self, obj: finis.Object) -> bool:
        """Whether one lives on, whose deletion will release it.

        From the server: of two parents that are deleted at once, one must see that of the other.
        """
        # A parent that is not being deleted is here because its namespace is, which takes them all.
        for owner in parents_of(self.release, obj) if self.parent.deleting else ():
            if owner.uid != self.parent.uid:
                with suppress(finis.NotFound):
                    other = await self.kube.get(
                        self.release.parent, owner.name, namespace=obj.namespace, metadata_only=True
                    )
                    if other.uid == owner.uid and not other.deleting:
                        return True
        return False

    async def _is_below(self, obj: finis.Object) -> bool:
        """Whether the object's chain of controllers leads to the parent, or may have.

        A namespace or the garbage collector can take one in between first. Then the label is all
        that is left to go by, as for an object without a controller.
        """
        chain: list[str] = []
        current, found = obj, False
        while (owner := current.controller) and owner.uid not in chain:
            if owner.uid in self._descends:
                found = self._descends[owner.uid]
                break
            chain.append(owner.uid)
            try:
                above = await self.kube.get(
                    finis.Kind(owner.api_version, owner.kind),
                    owner.name,
                    namespace=obj.namespace,
                    metadata_only=True,
                )
            except finis.NotFound:
                found = owner not in parents_of(self.release, current)
                break
            except (finis.NotServed, finis.InputError):
                break
            except finis.Forbidden as error:
                said = f"{obj} is left alone, since its controller may be a stranger: {error}"
                _log.warning("%s: %s", self.parent, said)
                await self.kube.event(self.parent, "ChildSkipped", said, warning=True)
                break
            if above.uid != owner.uid:
                found = owner not in parents_of(self.release, current)
                break
            if found := owns(self.parent, current := above):
                break
        self._descends |= dict.fromkeys(chain, found)
        return found


def _cascade(child: finis.Object) -> Literal["background", "foreground", "orphan"]:
    """A second DELETE must not override the policy that the first one chose."""
    if is_orphaning(child):
        return "orphan"
    return "foreground" if "foregroundDeletion" in child.finalizers else "background"

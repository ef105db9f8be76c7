"""The writes of one pass to an object's children."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from dataclasses import replace

from finis._base.builtin import ORPHAN
from finis._base.errors import ApiError, Conflict, Error, Invalid, NamespaceTerminating
from finis._base.objects import Object
from finis._controller.errors import Failed, Gone, Pause, Superseded
from finis._controller.reasons import ORPHANING, not_owned, waiting_for
from finis._controller.rules.children import Child, Standing, desired, standing
from finis._controller.rules.finalizers import Add
from finis._controller.rules.kinds import kinds_note, kinds_of
from finis._controller.staged import Place, Staged
from finis._controller.state import State
from finis._controller.subject import Overtaken, Subject
from finis._controller.world import World
from finis._kube.status import is_refusal
from finis.kinds import Job, Pod
from finis.names import CLEANUP_ANNOTATION, ONCE_FINALIZER, OWNER_LABEL

_FIRST_LIST_SECONDS = 30


class Refusal(Exception):
    """Carries an error that is meant for the handler, which may catch it."""

    def __init__(self, error: Error) -> None:
        self.error = error


class Commit:
    def __init__(self, state: State, subject: Subject, world: World) -> None:
        self._state = state
        self._subject = subject
        self._world = world

    async def declare(self, child: Child, staged: Staged) -> Object | None:
        """Make a child that is missing, and stage the repair of one that is not.

        Returns it, or None if the server refused it. Raises `NotOwned` and `Refusal`.
        """
        child, place, parent = self._completed(child), Place.of(child), self._subject.obj
        existing = await self._world.child(place)
        if existing is None and (child.once or not isinstance(self._subject, Overtaken)):
            if child.once:
                # What was declared first may be what this one lives in or mounts.
                await self.repair(staged)
                if staged.failures:
                    raise Failed(staged.failures[0])
            try:
                existing = await self._create(child)
            except Conflict:
                existing = await self._look_at(place)
            except ApiError as error:
                if not is_refusal(error):
                    raise
                if child.once or isinstance(error, NamespaceTerminating):
                    raise Refusal(error) from None
                # One that the server refuses does not stop the others.
                staged.failures.append(error)
        if existing is not None:
            whose = standing(existing, parent.uid)
            if self._is_strangers(child, existing, whose):
                raise not_owned(existing, parent)
            staged.unchecked[place] = child
        staged.children[place] = child
        return existing

    async def repair(self, staged: Staged) -> None:
        """Make the declared children match. What fails is added to `staged.failures`."""
        unchecked, staged.unchecked = staged.unchecked, {}
        if not isinstance(self._subject, Overtaken):
            for place, child in unchecked.items():
                try:
                    await self._repair(place, child)
                except Error as error:
                    staged.failures.append(error)
        # A lost race says least.
        staged.failures.sort(key=lambda failure: isinstance(failure, Conflict))

    async def prune(self, staged: Staged) -> None:
        """After a complete reconcile: delete the children that it did not declare."""
        made = [child for kind in self._state.controller.owns for child in self._world.made(kind)]
        if (spare := staged.undeclared(made)) and ORPHAN not in self._subject.obj.finalizers:
            await self.delete(spare)

    async def delete(self, children: Collection[Object], *, foreground: bool = False) -> None:
        if ORPHAN in self._subject.obj.finalizers:
            raise Pause(ORPHANING)
        for child in children:
            self._world.forget(Place.of(child))
            # A Job stays until its Pods have ended, so that a cleanup can wait for them.
            running = child.kind == Job and child.get("status", {}).get("active")
            await self._state.writer.delete(child, foreground=foreground or bool(running))

    async def remove(self, children: Collection[Object], *, foreground: bool) -> None:
        """`delete`, and end the pass unless they are gone at once."""
        await self.delete(children, foreground=foreground)
        if left := [
            child
            for child in children
            if (now := self._state.children(child.kind).get(child.name, namespace=child.namespace))
            and now.uid == child.uid
        ]:
            raise Pause(waiting_for(left))

    def _completed(self, child: Child) -> Child:
        parent = self._subject.obj
        if child.kind == Job and parent.deleting:
            metadata = child.manifest["metadata"]
            marked = {**(metadata.get("annotations") or {}), CLEANUP_ANNOTATION: "true"}
            manifest = {**child.manifest, "metadata": {**metadata, "annotations": marked}}
            return replace(child, manifest=manifest)
        # A finalizer keeps data readable. It would not keep a Pod running.
        keeps = child.once and child.kind not in (Job, Pod)
        if keeps and self._state.controller._awaits_cleanup(parent):
            return replace(child, finalizer=ONCE_FINALIZER + self._state.name)
        return child

    async def _repair(self, place: Place, child: Child) -> None:
        state, existing = self._state, await self._world.child(place)
        if existing is None:
            # It went while the handler ran.
            raise Superseded
        whose = standing(existing, self._subject.obj.uid)
        if self._is_strangers(child, existing, whose):
            raise Superseded
        if whose is not Standing.ORPHANED:
            await self._answer_for(child)
        try:
            if await state.writer.repair(child, self._subject.obj, existing, whose):
                self._world.forget(place)
        except Invalid:
            if not (child.recreate and whose is Standing.OURS):
                raise
            # Only if the new one would be accepted: a typo must not cost the old one.
            manifest = desired(child, self._subject.obj, state.name, None)
            if not isinstance(await state.writer.try_create(place, manifest), Conflict):
                raise
            await self.remove([existing], foreground=child.kind.group in ("apps", "batch"))
            await state.writer.create(child, self._subject.obj)

    async def _create(self, child: Child) -> Object:
        state, subject = self._state, self._subject
        notes = state.notes.get(subject.obj.uid)
        if notes and notes.lost_a_child and not isinstance(subject, Overtaken):
            # The garbage collector's delete of a child can reach us before the parent's own end.
            seen, fresh = subject.obj, await state.reread(subject.obj)
            notes.lost_a_child = False
            if fresh is None:
                raise Gone
            subject.obj = fresh
            subject.require_unchanged(seen)
        await self._answer_for(child)
        self._world.forget(Place.of(child))
        return await state.writer.create(child, subject.obj)

    async def _answer_for(self, child: Child) -> None:
        """Before the parent has a child that the garbage collector alone would not remove."""
        if child.referenced and not child.finalizer:
            return
        state, subject, parent = self._state, self._subject, self._subject.obj
        kinds = kinds_of(parent, state.name)
        far = not state.ctx.namespaces and child.namespace not in (None, parent.namespace)
        noted = {**kinds, child.kind: kinds.get(child.kind, False) or far}
        texts = kinds_note(noted, state.name) if noted != kinds else {}
        name = state.policy.children
        if not (child.referenced or name in parent.finalizers or parent.deleting):
            await subject.add_finalizers(Add((name,)), texts | state.signature(parent))
        elif texts and not (parent.deleting and child.kind == Job):
            await subject.annotate(texts)
        if subject.obj is not parent:
            subject.require_unchanged(parent)
            await state.record(subject.obj)

    async def _look_at(self, place: Place) -> Object:
        """Learn whose a taken name is, and make sure that we hear when a stranger leaves it."""
        state, world = self._state, self._world
        found = await world.fetch(place)
        ours = found is None or standing(found, self._subject.obj.uid) is Standing.OURS
        if not ours and state.everything(place.kind) is None:
            async with asyncio.timeout(_FIRST_LIST_SECONDS):
                await state.watch_everything(place.kind).wait()
            await world.child(place)
            await world.fetch(place)
        if (found := await world.child(place)) is None:
            raise Superseded
        return found

    def _is_strangers(self, child: Child, existing: Object, whose: Standing) -> bool:
        if whose in (Standing.OURS, Standing.ORPHANED):
            return False
        before = self._state.memos.predecessor(self._subject.obj.uid)
        if before and existing.labels.get(OWNER_LABEL) == before and not existing.owners:
            # It came from the same backup, and may have the only copy of a password.
            return False
        return whose is Standing.FOREIGN or existing.uid != child.claims

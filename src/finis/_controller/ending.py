"""What a pass does about children when their parent is deleted, beside the author's cleanups."""

from __future__ import annotations

import logging
from collections.abc import Collection

from finis._base.builtin import ORPHAN
from finis._base.errors import Blocked, Forbidden
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._base.resource import Resource
from finis._controller.commit import Commit
from finis._controller.errors import Pause
from finis._controller.reasons import ORPHANING, waiting_for
from finis._controller.rules.children import Standing, made_by, standing
from finis._controller.rules.kinds import kinds_note, kinds_of
from finis._controller.state import Notes, State
from finis._controller.subject import Overtaken, Subject
from finis._controller.world import World
from finis._kube.lookup import served
from finis._loop.key import Key
from finis.kinds import Job
from finis.names import JOB_LABEL, JOBS_ANNOTATION

_log = logging.getLogger("finis")
# For what no watch of this process would report.
_POLL_SECONDS = 5


class Ending:
    def __init__(self, state: State, subject: Subject, world: World, commit: Commit) -> None:
        self._state = state
        self._subject = subject
        self._world = world
        self._commit = commit

    async def drain(self, kind: Kind) -> None:
        """`ctx.drain`. It spares the Jobs that a cleanup started."""
        if ORPHAN in self._subject.obj.finalizers:
            raise Pause(ORPHANING)
        # A workload has not ended while its Pods still run.
        foreground = kind.group in ("apps", "batch")
        # What the cache shows is reason enough to hold on. Only "none" needs the server.
        await self._commit.remove(_drained(self._world.made(kind)), foreground=foreground)
        if left := _drained(await self._made(kind)):
            await self._commit.delete(left, foreground=foreground)
            if left := _drained(await self._made(kind)):
                raise Pause(waiting_for(left))

    async def honour_orphaning(self) -> None:
        """Under orphan deletion, cut loose the children that the garbage collector cannot see."""
        state, obj = self._state, self._subject.obj
        if state.policy.children not in obj.finalizers:
            return
        notes = state.notes.get(obj.uid) or Notes()
        if not (notes.orphaning or ORPHAN in obj.finalizers):
            if isinstance(self._subject, Overtaken) or notes.seen_deleted:
                return
            watched = state.watched(Key.of(obj))
            if not (watched and watched.deleting):
                # A re-read can skip the few milliseconds for which it carried `orphan`.
                raise Pause("waiting for the watch to show whether its children are to be orphaned")
            if not await self._siblings_were_orphaned():
                return
        for child in await self._unreferenced(self._all_kinds()):
            if JOB_LABEL not in child.labels:
                await state.writer.orphan(child)

    async def remove_leftovers(self, releasing: Collection[str]) -> None:
        """Before our last finalizer goes: delete the children that nothing else would."""
        state, obj = self._state, self._subject.obj
        if (state.finalizers & set(obj.finalizers)) - {*releasing, *state.controller.replaces}:
            return
        ran_jobs = bool(state.memos.of(obj.uid, JOBS_ANNOTATION))
        dropped = self._dropped_kinds()
        kinds = dropped + [
            kind
            for kind in state.controller.owns
            if state.policy.children in releasing
            or (kind == Job and ran_jobs)
            or any(not child.controller for child in self._world.made(kind))
        ]
        if left := await self._unreferenced(kinds):
            await self._commit.delete(left)
            if left := await self._unreferenced(kinds):
                raise Pause(waiting_for(left), _POLL_SECONDS)
        for kind in dropped:
            for child in await self._labelled(kind):
                await state.writer.release(child)

    async def prune_dropped_kinds(self) -> None:
        """After a complete reconcile: see to the children of kinds that `owns` no longer has."""
        state, obj = self._state, self._subject.obj
        for kind in self._dropped_kinds() if ORPHAN not in obj.finalizers else ():
            try:
                await self._commit.delete(await self._unreferenced([kind]))
                left = await self._labelled(kind)
                for child in left:
                    # Its owner reference sees to the rest.
                    await state.writer.release(child)
            except (Blocked, Forbidden) as refusal:
                # It is the deletion that has to wait for that.
                _log.debug("%s: %s", obj, refusal)
                continue
            if not any(child.deleting and not child.controller for child in left):
                kinds = kinds_of(self._subject.obj, state.name)
                kinds.pop(kind, None)
                await self._subject.annotate(kinds_note(kinds, state.name))

    async def _siblings_were_orphaned(self) -> bool:
        """Whether the garbage collector has taken the owner reference off those that had one."""
        uid = self._subject.obj.uid
        siblings = [child for kind in self._all_kinds() for child in await self._labelled(kind)]
        if any(child.controller and child.controller.uid == uid for child in siblings):
            return False
        return any(standing(child, uid) is Standing.ORPHANED for child in siblings)

    def _all_kinds(self) -> list[Kind]:
        return [*self._state.controller.owns, *self._dropped_kinds()]

    def _dropped_kinds(self) -> list[Kind]:
        noted = kinds_of(self._subject.obj, self._state.name)
        owned = {(kind.group, kind.kind) for kind in self._state.controller.owns} if noted else ()
        return [kind for kind in noted if (kind.group, kind.kind) not in owned]

    async def _unreferenced(self, kinds: Collection[Kind]) -> list[Object]:
        return [child for kind in kinds for child in await self._made(kind) if not child.controller]

    async def _made(self, kind: Kind) -> list[Object]:
        name, uid = self._state.name, self._subject.obj.uid
        return [child for child in await self._labelled(kind) if made_by(child, name, uid)]

    async def _labelled(self, kind: Kind) -> list[Object]:
        state, owned = self._state, kind in self._state.controller.owns
        resource: Resource | None
        if owned:
            resource = await state.served(kind)
        else:
            resource = next(iter(await served(state.api, kind)), None)
        anywhere = any(
            far and (noted.group, noted.kind) == (kind.group, kind.kind)
            for noted, far in kinds_of(self._subject.obj, state.name).items()
        )
        try:
            return await self._world.labelled(resource, anywhere=anywhere) if resource else []
        except Forbidden as refusal:
            if owned and not (anywhere and state.ctx.namespaces):
                raise
            raise Blocked(
                f"it was given children of the kind {kind}, which the operator may not look for: "
                f"let it list, patch and delete those until they are gone ({refusal})"
            ) from None


def _drained(children: list[Object]) -> list[Object]:
    return [child for child in children if child.controller or JOB_LABEL not in child.labels]

"""The writes of one pass: what a handler needs before it can go on, and what it staged."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Collection
from typing import TYPE_CHECKING

import msgspec

from finis._base.builtin import ORPHAN
from finis._base.errors import ApiError, Conflict, Error, Forbidden, Invalid, NamespaceTerminating
from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._controller.declare import as_json
from finis._controller.jobs import record_run
from finis._controller.needs import (
    Confirm,
    Create,
    Delete,
    Discover,
    Fetch,
    Hold,
    Need,
    Pause,
    Place,
    Record,
    RecordJob,
    SaveStatus,
    Staged,
)
from finis._controller.reasons import ORPHANING, waiting_for
from finis._controller.related import place_of
from finis._controller.rules.children import Child, Standing, standing
from finis._controller.rules.conditions import Reason, Status, reason_of
from finis._controller.rules.finalizers import Add
from finis._controller.rules.jobs import ending
from finis._controller.subject import Gone, Overtaken, Subject
from finis._controller.world import LiveWorld
from finis.kinds import Job, Pod
from finis.names import JOB_LABEL, JOBS_ANNOTATION

if TYPE_CHECKING:
    from finis._controller.engine import Engine

_FIRST_LIST_SECONDS = 30


class Again(BaseException):
    """What the handler saw no longer holds: take the next step afresh, within this pass."""


class Commit:
    def __init__(self, engine: Engine, subject: Subject, world: LiveWorld) -> None:
        self.in_scope = False
        self.made_child = False
        self.saved_status: Status | None = None
        self._engine = engine
        self._subject = subject
        self._world = world

    async def meet(self, need: Need, staged: Staged, seen: Object) -> None:
        """Do what the handler stopped for. `seen` is the state that it was given."""
        engine, subject, world = self._engine, self._subject, self._world
        match need:
            case Fetch():
                await world.fetch(need.wanted, metadata_only=need.metadata_only)
            case Discover():
                await world.discover(need.kind)
            case Confirm():
                await world.confirm(need.kind)
            case Create():
                # What it declared first may be what this one lives in or mounts.
                await self.children(staged)
                try:
                    await self._create(need.child)
                except (Forbidden, Invalid) as refusal:
                    world.refused[_place(need.child)] = refusal
            case Delete():
                await self._delete(need.children, foreground=need.foreground)
            case Record():
                await subject.record(need)
            case RecordJob():
                await self._record_job(need)
            case Hold():
                await engine.holds.take(subject, need.target)
                world.forget(place_of(need.target))
            case SaveStatus():
                await self.status(staged, seen, reason_of(subject.obj, engine.name))
                self.saved_status = as_json(staged.status, "the status")

    async def children(self, staged: Staged) -> None:
        """Make and repair the declared children. One that fails does not stop the others."""
        if isinstance(self._subject, Overtaken):
            return
        failures: list[Error] = []
        for place, child in staged.children.items():
            try:
                existing = self._world.child(place)
                if existing is None:
                    await self._create(child)
                    self.made_child = True
                    continue
                whose = standing(existing, self._subject.obj.uid)
                if whose is Standing.FOREIGN or (
                    whose is Standing.UNOWNED and existing.uid != child.claims
                ):
                    # It became a stranger's while the handler ran, and the handler has to be told.
                    raise Again
                if whose is not Standing.ORPHANED:
                    await self._answer_for(child)
                if await self._engine.writer.repair(child, self._subject.obj, existing, whose):
                    self._world.forget(place)
            except Fetch:
                # A stranger has just taken the name, and the handler has to be told.
                raise Again from None
            except NamespaceTerminating as refusal:
                self._world.refused[place] = refusal
                raise Again from None
            except Error as error:
                failures.append(error)
        if failures:
            raise next((f for f in failures if not isinstance(f, Conflict)), failures[0])

    async def complete(self, staged: Staged, seen: Object, *, reconciled: bool) -> None:
        """After a handler that ran to its end: prune, then store the status."""
        engine, subject = self._engine, self._subject
        if reconciled:
            made = [child for kind in engine.controller.owns for child in self._world.made(kind)]
            if (spare := staged.undeclared(made)) and ORPHAN not in subject.obj.finalizers:
                await self._delete(spare)
            await engine.holds.keep_only(subject, staged.holds)
        observed = reconciled and _speaks_for(seen, engine.name, staged)
        await self.status(staged, seen, None, observed=seen.generation if observed else None)

    async def status(
        self, staged: Staged, seen: Object, reason: Reason | None, *, observed: int | None = None
    ) -> None:
        base = seen.status
        wanted = base if staged.status is None else as_json(staged.status, "the status")
        await self._subject.write_status(base, wanted, reason, observed=observed)

    async def events(self, staged: Staged) -> None:
        for reason, message, warning in staged.events:
            await self._engine.ctx.kube.event(self._subject.obj, reason, message, warning=warning)

    async def honour_orphaning(self) -> None:
        """Under orphan deletion, cut loose the children that the garbage collector cannot see."""
        engine, obj = self._engine, self._subject.obj
        if engine.policy.children not in obj.finalizers:
            return
        if obj.uid in engine.orphaning or ORPHAN in obj.finalizers:
            for child in await self._unreferenced(engine.controller.owns):
                if JOB_LABEL not in child.labels:
                    await engine.writer.orphan(child)
                    self._world.forget(child.kind)
        elif not isinstance(self._subject, Overtaken):
            watched = engine.watched(obj)
            if not (watched and watched.deleting):
                # A re-read can skip the few milliseconds for which it carried `orphan`.
                raise Pause("waiting for the watch to show whether its children are to be orphaned")

    async def remove_leftovers(self, releasing: Collection[str]) -> None:
        """Before our last finalizer goes: delete the children that nothing else would."""
        engine, obj = self._engine, self._subject.obj
        if (engine.finalizers & set(obj.finalizers)) - {*releasing, *engine.controller.replaces}:
            return
        ran_jobs = JOBS_ANNOTATION + engine.name in obj.annotations
        kinds = [
            kind
            for kind in engine.controller.owns
            if engine.policy.children in releasing
            or (kind == Job and ran_jobs)
            or any(not child.controller for child in self._world.made(kind))
        ]
        while left := await self._unreferenced(kinds):
            if not (alive := [child for child in left if not child.deleting]):
                raise Pause(waiting_for(left))
            await self._delete(alive)

    async def _unreferenced(self, kinds: Collection[Kind]) -> list[Object]:
        return [c for kind in kinds for c in await self._world.confirm(kind) if not c.controller]

    async def _create(self, child: Child) -> None:
        engine, subject, place = self._engine, self._subject, _place(child)
        if subject.obj.uid in engine.lost_a_child and not isinstance(subject, Overtaken):
            # The garbage collector's delete of a child can reach us before the parent's own end.
            engine.lost_a_child.discard(subject.obj.uid)
            was_deleting, fresh = subject.obj.deleting, await engine.reread(subject.obj)
            if fresh is None:
                raise Gone
            subject.obj = fresh
            if fresh.deleting != was_deleting:
                raise Again
        await self._answer_for(child)
        try:
            await engine.writer.create(child, subject.obj)
        except Conflict:
            await self._look_at(place)
            raise Again from None
        self._world.forget(place)

    async def _answer_for(self, child: Child) -> None:
        """Hold the parent before it has a child that the garbage collector would not remove."""
        subject, name = self._subject, self._engine.policy.children
        if not (child.referenced or name in subject.obj.finalizers or subject.obj.deleting):
            await subject.add_finalizers(Add((name,)), lambda _: True)
            if name not in subject.obj.finalizers:
                raise Again

    async def _look_at(self, place: Place) -> None:
        """Learn whose a taken name is, and make sure that we hear when a stranger leaves it."""
        engine, world = self._engine, self._world
        await world.fetch(place)
        found = world.child(place)
        ours = found is None or standing(found, self._subject.obj.uid) is Standing.OURS
        if not ours and engine.everything(place.kind) is None:
            async with asyncio.timeout(_FIRST_LIST_SECONDS):
                await engine.watch_everything(place.kind).wait()
            await world.fetch(place)

    async def _delete(self, children: Collection[Object], *, foreground: bool = False) -> None:
        if ORPHAN in self._subject.obj.finalizers:
            raise Pause(ORPHANING)
        try:
            await self._engine.writer.delete(children, foreground=foreground)
        finally:
            for child in children:
                self._world.forget(place_of(child))

    async def _record_job(self, need: RecordJob) -> None:
        failure, job = ending(need.job), need.job
        if failure and (last_words := await self._last_words(job)):
            failure += f": {last_words}"
        run = msgspec.structs.replace(
            need.run,
            job=job.uid,
            ended=round(time.time(), 3),
            failures=need.run.failures + 1 if failure else 0,
            message=(failure or "")[:1000],
        )
        await self._subject.record(record_run(self._engine.name, need.name, run))

    async def _last_words(self, job: Object) -> str:
        """The termination message of the Job's latest Pod that left one."""
        api, selector = self._engine.api, f"batch.kubernetes.io/controller-uid={job.uid}"
        pods = []
        with contextlib.suppress(ApiError):
            pods = await api.list(await api.resource(Pod), job.namespace, selector=selector)
        messages = (
            ((container.get("state") or {}).get("terminated") or {}).get("message", "").strip()
            for pod in sorted(pods, key=lambda pod: str(pod.created), reverse=True)
            for container in pod.status.get("containerStatuses") or ()
        )
        return next(filter(None, messages), "")


def _place(child: Child) -> Place:
    return Place(child.kind, child.namespace, child.name)


def _speaks_for(obj: Object, controller: str, staged: Staged) -> bool:
    """Whether observedGeneration is ours to set, and not the word of the kind's real controller."""
    if not is_custom(obj.kind):
        return False
    return staged.status is not None or not any(
        entry.get("subresource") == "status" and entry.get("manager") != controller
        for entry in obj["metadata"].get("managedFields") or ()
    )

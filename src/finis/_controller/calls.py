"""One run of one handler: the calls that its `ctx` makes, each to its end, until it is closed."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from finis._base.errors import Blocked, InputError, NamespaceTerminating, NotServed, Wait
from finis._base.kind import Kind, kind_of
from finis._base.objects import Object, describe, view
from finis._base.selectors import Selector
from finis._controller.commit import Commit, Refusal
from finis._controller.declare import as_json
from finis._controller.ending import Ending
from finis._controller.errors import Failed, Interrupt, JobFailed, NotOwned
from finis._controller.holds import Holds
from finis._controller.jobs import Jobs
from finis._controller.report import Report
from finis._controller.rules.children import Child, FieldPath, Manifest, may_reference
from finis._controller.rules.status import rebase
from finis._controller.staged import Place, Query, Staged
from finis._controller.state import State
from finis._controller.subject import Subject
from finis._controller.suspend import wait
from finis._controller.world import World, out_of_reach
from finis.kinds import Job
from finis.names import PINS_ANNOTATION

T = TypeVar("T")

# What a call may raise to the handler. Anything else ends the pass.
_ANSWERS = (InputError, NotOwned, JobFailed, Wait, Blocked)


@dataclass(frozen=True, slots=True)
class Parts:
    """What the handlers of one pass work with."""

    state: State
    holds: Holds
    subject: Subject
    world: World
    commit: Commit
    jobs: Jobs
    ending: Ending
    report: Report


class Calls:
    def __init__(self, parts: Parts, staged: Staged) -> None:
        self.state = parts.state
        self.staged = staged
        self.seen = parts.subject.obj
        # A status that the server refused may have the only trace of what a cleanup must remove.
        self._refused = copy.deepcopy(staged.status) if self.seen.deleting else None
        # The handler's own, which shows each write.
        self.obj = view(self._with_refused(self.seen))
        # However the handler ends after this was raised, it was not complete.
        self.interrupt: Interrupt | None = None
        self._parts = parts
        self._shown = self.seen
        self._closed = False
        self._writing = asyncio.Lock()
        self._event_loop = asyncio.get_running_loop()

    @property
    def stored(self) -> Object:
        return self._parts.subject.obj

    def require_open(self) -> None:
        if self._closed:
            raise Interrupt(f"this ctx is closed: its pass on {self.seen} has ended")

    def read(self, call: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Run one of the methods below for the handler, from its task or its thread."""
        self.require_open()
        return wait(self._event_loop, lambda: self._run(call, arguments, writes=False))

    def write(self, call: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """`read`, one at a time."""
        self.require_open()
        return wait(self._event_loop, lambda: self._run(call, arguments, writes=True))

    async def close(self) -> None:
        """Refuse further calls, and wait for a write that a thread or another task has begun."""
        self._closed = True
        async with self._writing:
            pass

    async def child(
        self, manifest: Manifest, once: bool | tuple[FieldPath, ...], options: Mapping[str, Any]
    ) -> Object | None:
        kind, metadata = self._declared(kind_of(manifest), "owns"), dict(manifest["metadata"])
        place = await self._place(kind, metadata.pop("namespace", None), metadata["name"])
        if place is None:
            why = f"cannot make {kind.kind} {metadata['name']}: {kind} is not served"
            raise Refusal(NotServed(why))
        referenced = may_reference(self.seen, place.namespace)
        child = Child(*place, {**manifest, "metadata": metadata}, referenced, once)
        found = await self._parts.commit.declare(replace(child, **options), self.staged)
        return found and view(found, kind)

    async def save_status(self) -> None:
        await self._parts.report.save(self.staged)

    async def serves(self, kind: Kind) -> bool:
        if kind not in self.state.controller.owns:
            self._declared(kind, "reads")
        return await self._parts.world.namespaced(kind) is not None

    async def get(
        self, kind: Kind, name: str, namespace: str | None, metadata_only: bool
    ) -> Object | None:
        place = await self._place(await self._readable(kind), namespace, name)
        found = place and await self._parts.world.get(place, metadata_only=metadata_only)
        return view(found, kind) if found else None

    async def list(
        self, kind: Kind, namespace: str | None, everywhere: bool, selector: Selector
    ) -> Sequence[Object]:
        namespaced = await self._parts.world.namespaced(await self._readable(kind))
        if namespaced is None:
            return []
        where = (namespace or self.seen.namespace) if namespaced and not everywhere else None
        if namespaced and where is None and (watched := self.state.ctx.namespaces):
            # A part of the answer would read as "nobody else uses it".
            raise out_of_reach(f"the list of {kind.kind} in all namespaces", watched)
        return [view(o, kind) for o in await self._parts.world.list(Query(kind, where, selector))]

    async def pin(self, key: str, value: Any, overwrite: bool) -> None:
        pins = self.state.memos.of(self.seen.uid, PINS_ANNOTATION)
        if overwrite or key not in pins:
            pins = {**pins, key: as_json(value, f"the pin {key!r}")}
        try:
            await self.state.memos.change(self._parts.subject, PINS_ANNOTATION, pins)
        except Blocked as lost:
            raise Failed(lost) from None

    async def hold(self, kind: Kind, name: str, namespace: str | None) -> None:
        controller, world = self.state.controller, self._parts.world
        if not controller.finalizers:
            raise InputError(f"{controller.name} has no finalizers, so no cleanup to hold it for")
        place = await self._place(await self._readable(kind), namespace, name)
        target = place and await world.get(place, metadata_only=True)
        if not (place and target):
            missing = describe(kind.kind, place.namespace if place else namespace, name)
            raise Wait(f"{missing} does not exist", seconds=300)
        if await self._parts.holds.take(self._parts.subject, target):
            world.forget(place)
        self.staged.holds.add(target.uid)

    async def job(self, name: str, manifest: Mapping[str, Any], every: float | None) -> None:
        self._declared(Job, "owns")
        await self._parts.jobs.run(name, manifest, every, self.staged)

    async def drain(self, kind: Kind) -> None:
        if not self.seen.deleting:
            raise InputError("drain() is for cleanup; a reconcile just stops declaring a child")
        kind = self._declared(kind, "owns")
        if await self._parts.world.namespaced(kind) is not None:
            await self._parts.ending.drain(kind)

    async def _run(
        self, call: Callable[..., Awaitable[T]], arguments: Sequence[Any], *, writes: bool
    ) -> T:
        async with self._writing if writes else nullcontext():
            self.require_open()
            if self.interrupt:
                raise self.interrupt
            try:
                answer = await call(*arguments)
                if writes:
                    await self._show()
                return answer
            except Refusal as refusal:
                # A namespace's end is an answer. Any other refusal may be gone in a minute.
                self.staged.partial |= not isinstance(refusal.error, NamespaceTerminating)
                raise refusal.error from None
            except _ANSWERS:
                raise
            except asyncio.CancelledError:
                self.staged.partial = True
                raise
            except (Exception, Interrupt) as stop:
                # Not as it is: `except Exception` would turn an outage into pruning.
                ending = stop if isinstance(stop, Interrupt) else Failed(stop)
                self.interrupt = self.interrupt or ending
                raise ending from None

    async def _show(self) -> None:
        """Make the handler's `obj` show what a write has stored, unless that ends the pass."""
        if (stored := self.stored) is not self._shown and not self._closed:
            self._shown = stored
            self._parts.subject.require_unchanged(self.seen)
            await self.state.record(stored)
            stored = self._with_refused(stored)
            self.obj._raw, self.obj._meta, self.obj._body = stored._raw, stored._meta, None

    def _with_refused(self, obj: Object) -> Object:
        if self._refused is None:
            return obj
        status = rebase(self.seen.status, self._refused, obj.status)
        return Object.from_dict({**obj.to_dict(), "status": status}, obj.kind)

    def _declared(self, kind: Kind, field: str) -> Kind:
        kinds: Sequence[Kind] = getattr(self.state.controller, field)
        for declared in kinds:
            if declared is kind or declared == kind:
                return declared
        raise InputError(f"add {kind} to {field}= of the controller {self.state.name}")

    async def _readable(self, kind: Kind) -> Kind:
        kind = self._declared(kind, "reads")
        required = not (self.seen.deleting or kind._optional)
        if required and await self._parts.world.namespaced(kind) is None:
            # Its objects may live on in another version, and "none" would prune what they need.
            why = f"cannot read {kind}: it is not served, and is not marked optional"
            raise Refusal(NotServed(why))
        return kind

    async def _place(self, kind: Kind, namespace: str | None, name: str) -> Place | None:
        """None where the kind is not served."""
        namespaced = await self._parts.world.namespaced(kind)
        if not namespaced:
            return None if namespaced is None else Place(kind, None, name)
        if not (namespace := namespace or self.seen.namespace):
            raise InputError(f"{kind.kind} {name} needs a namespace, since {self.seen} has none")
        return Place(kind, namespace, name)

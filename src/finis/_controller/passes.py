"""One pass over one object: take the next step until none is left, or one stops short.

A step adds or drops finalizers, or runs one handler from its top to its end. Whatever the handler
staged is then committed, however it ended. Only a complete one prunes or lets go.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime

from finis._base import metrics
from finis._base.backoff import backoff
from finis._base.errors import ApiError, Blocked, Conflict, Error, NamespaceTerminating, Wait
from finis._base.objects import Object, view
from finis._controller.calls import Calls, Parts
from finis._controller.commit import Commit
from finis._controller.context import Context
from finis._controller.controller import PassOutcome
from finis._controller.ending import Ending
from finis._controller.errors import Failed, Gone, Interrupt, Pause, Superseded
from finis._controller.holds import Holds
from finis._controller.invoke import Handler, require_complete
from finis._controller.jobs import Jobs
from finis._controller.reasons import is_fault, kubectl, reason_for, unadopted
from finis._controller.report import Report
from finis._controller.rules.conditions import Reason
from finis._controller.rules.finalizers import (
    Add,
    CleanUp,
    Drop,
    Ignore,
    Reconcile,
    Unadopted,
    next_step,
)
from finis._controller.staged import Staged
from finis._controller.state import State
from finis._controller.subject import Overtaken, Subject
from finis._controller.tasks import Tasks
from finis._controller.world import World
from finis._kube.status import is_refusal
from finis._loop.key import Key
from finis.names import PAUSE_ANNOTATION, SPEC_ANNOTATION

_log = logging.getLogger("finis")
_PAUSED = Reason("Paused", f"no handler runs while the annotation {PAUSE_ANNOTATION} is true")
# A gone object has no event left to wake it.
_GONE_SECONDS = 300
_LAST_WRITE_SECONDS = 1

Stop = Exception | Pause | Superseded


class Pass:
    def __init__(
        self, state: State, holds: Holds, tasks: Tasks, key: Key, subject: Subject
    ) -> None:
        self._state = state
        self._key = key
        self._subject = subject
        self._world = world = World(state, key, subject.obj.uid)
        self._commit = commit = Commit(state, subject, world)
        self._report = Report(state, subject)
        self._ending = Ending(state, subject, world, commit)
        self._jobs = Jobs(state, subject, world, commit)
        self._holds = holds
        self._tasks = tasks
        self._parts = Parts(
            state, holds, subject, world, commit, self._jobs, self._ending, self._report
        )
        self._in_scope = False
        self._after: float | None = None
        self._error: Exception | None = None
        self._write_error: Exception | None = None
        # What the latest handler asked for, and why the pass stopped short if it did.
        self.staged = Staged()
        self.stop: Stop | None = None

    async def run(self, steps: Callable[[], Awaitable[object]] | None = None) -> float | None:
        """Returns the seconds after which the next pass is due, if one is. Raises to back off.

        `steps` is for the test kit, which wants just `reconcile` or one `clean_up`.
        """
        state, before = self._state, self._subject.obj
        after: Object | None = None
        try:
            try:
                await (steps or self._steps)()
            except (Exception, Pause, Superseded, Failed) as raised:
                stop = raised.cause if isinstance(raised, Failed) else raised
                if isinstance(stop, Exception):
                    self._write_error = stop
                await self._stop_short(stop, Staged())
            after = self._subject.obj
        except Gone:
            self._after = None
        finally:
            state.related.keep_only(self._key, self._world.asked)
        if state.controller.after_pass and self._in_scope:
            stored = None if isinstance(self._subject, Overtaken) else after
            outcome = PassOutcome(
                view(before), stored and view(stored), self._error, self._write_error
            )
            await state.controller.after_pass(outcome, state.ctx.kube)
        # The handler's own fault counts though the object is gone: it may have left a thread
        # running, and only after a failed pass does a namesake wait for that.
        for error in (self._error, after and self._write_error):
            if error and is_fault(error):
                raise error
        return self._after

    async def reconcile(self) -> bool:
        """Returns whether it was complete."""
        state, obj = self._state, self._subject.obj
        if self._holds_any() and (signature := state.signature(obj)):
            await self._subject.annotate(signature)
            self._subject.require_unchanged(obj)
        complete = await self._run(state.controller.reconcile, cleanup=None)
        if complete and obj.uid in state.unready:
            state.unready.remove(obj.uid)
            metrics.became_ready(state.name, _seconds_since(obj.created))
        return complete

    async def clean_up(self, name: str) -> bool:
        """Run one finalizer's cleanup. Returns whether it is done."""
        self._world.live = True
        await self._show_deletion()
        await self._holds.await_holders(self._subject)
        return await self._run(self._state.cleanups[name].cleanup, cleanup=name)

    async def _steps(self) -> None:
        # Each finalizer takes a step to go. More, and a predicate keeps changing its answer.
        for _ in range(len(self._state.finalizers) + 10):
            if await self._step():
                return
        raise Error("`when` or `needed` gives another answer each time that it is asked")

    async def _step(self) -> bool:
        """Take the next step. Returns whether the pass is over."""
        state, subject, policy = self._state, self._subject, self._state.policy
        obj = subject.obj
        if state.controller._is_anothers(obj, state.installation):
            await self._tasks.stop(self._key)
            await self._leave_alone()
            return True
        if paused := obj.annotations.get(PAUSE_ANNOTATION) == "true":
            await self._tasks.stop(self._key)
        if obj.kind.spec and not obj.deleting and policy.matches(view(obj)):
            # Before the finalizer, so that an object that never fitted can simply be deleted.
            _ = obj.spec
        step = next_step(view(obj), policy)
        self._in_scope |= not isinstance(step, Ignore)
        if obj.deleting or isinstance(step, Ignore):
            await self._tasks.stop(self._key)
        if paused and not isinstance(step, Ignore | Add) and not isinstance(subject, Overtaken):
            await self._report.write(Staged(), _PAUSED)
            return True
        match step:
            case Ignore():
                if self._report.shown() or (obj.deleting and self._is_ready()):
                    await self._report.write(Staged(), None)
                return True
            case Add():
                await subject.add_finalizers(
                    step, state.signature(obj), lambda o: next_step(view(o), policy) == step
                )
                if subject.obj.resource_version == obj.resource_version:
                    raise Error(f"the server does not keep the finalizer {', '.join(step.names)}")
            case Drop():
                if obj.deleting:
                    # A cleanup that has been called off may have left a Job running.
                    await self._ending.remove_leftovers(step.names)
                await subject.remove_finalizers(step.names, if_unchanged=True)
            case Unadopted():
                raise unadopted(obj, step.names[0])
            case Reconcile():
                if await self.reconcile() and step.release and not subject.obj.deleting:
                    await subject.remove_finalizers(step.release, if_unchanged=True)
                return True
            case CleanUp():
                return not await self._release(step)
        return False

    async def _release(self, step: CleanUp) -> bool:
        """Run the step's cleanups, and take its finalizers off. Returns whether they are off."""
        self._world.live = True
        await self._ending.honour_orphaning()
        for name in step.names:
            if not await self.clean_up(name):
                return False
            self._world.forget_all()
            seconds = _seconds_since(self._subject.obj.deleting)
            metrics.cleaned_up(self._state.name, name, seconds)
        await self._ending.remove_leftovers(step.release)
        await self._subject.remove_finalizers(step.release, if_unchanged=False)
        if step.names:
            _log.info("%s: cleaned up, and released %s", self._key, ", ".join(step.release))
        self._after = None
        return True

    async def _run(self, handler: Handler | None, *, cleanup: str | None) -> bool:
        """Run a handler once and commit what it staged. Returns whether it was complete."""
        state, seen = self._state, self._subject.obj
        self.staged = staged = Staged()
        await state.memos.settle(self._subject)
        if cleanup:
            await self._jobs.end_reconciles()
        await self._report.catch_up(staged)
        self._subject.require_unchanged(seen)
        await state.record(self._subject.obj)
        if not cleanup:
            await self._tasks.keep_running(self._key, seen)
        calls = Calls(self._parts, staged)
        try:
            stop = await self._call(handler, calls, cleanup)
            stop = await self._commit_all(
                stop, calls.seen, reconciled=bool(handler and not cleanup)
            )
        except (asyncio.CancelledError, Gone):
            # The process is stopping, or a cleanup may follow: the status may name a resource.
            with suppress(Error, TimeoutError, Gone):
                async with asyncio.timeout(_LAST_WRITE_SECONDS):
                    await calls.close()
                    if staged.status is not None:
                        await self._report.write(staged, self._report.shown())
            raise
        self._after = staged.recheck
        if stop is not None:
            await self._stop_short(stop, staged)
        elif notes := state.notes.get(seen.uid):
            notes.blocked = 0
        for reason, message, warning in staged.events:
            await state.ctx.kube.event(self._subject.obj, reason, message, warning=warning)
        return stop is None

    async def _call(
        self, handler: Handler | None, calls: Calls, cleanup: str | None
    ) -> Stop | None:
        """Returns what ended the handler early, if anything did."""
        error: Exception | None = None
        try:
            result = handler and await self._state.invoker.call(handler, calls.obj, Context(calls))
            require_complete(result, cleanup)
        except Interrupt as interrupt:
            if calls.interrupt is None:
                error = Error(str(interrupt))
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            error = Error("a call that the handler waited for was cancelled")
        except Exception as raised:
            error = raised
        await calls.close()
        # It counts though the handler swallowed it, with `except:` or `return_exceptions=True`.
        match calls.interrupt:
            case None:
                self._error = error
                return error
            case Failed(cause=cause):
                self._write_error = cause
                return cause
            case Pause() | Superseded():
                return calls.interrupt
        raise calls.interrupt

    async def _commit_all(
        self, stop: Stop | None, seen: Object, *, reconciled: bool
    ) -> Stop | None:
        """Repair the children and, if nothing has stopped the pass, prune and store the status."""
        staged = self.staged
        try:
            if not isinstance(stop, Superseded):
                await self._commit.repair(staged)
            if staged.failures:
                raise staged.failures[0]
            if stop is None:
                if reconciled and not staged.partial:
                    await self._complete(seen)
                generation = seen.generation if reconciled else None
                try:
                    await self._report.write(staged, None, reconciled=generation)
                except ApiError as error:
                    # The cleanup has seen that status, and is done. No retry would store it.
                    if not (seen.deleting and is_refusal(error)):
                        raise
                    _log.warning("%s: %s", self._key, error)
                    await self._report.salvage(staged, error)
        except (Pause, Superseded) as interrupt:
            return stop if stop and is_fault(stop) else interrupt
        except Exception as error:
            self._write_error = error
            # A child that cannot be made is often the very thing that the handler waits for.
            return stop if stop and (is_fault(stop) or isinstance(error, Conflict)) else error
        return stop

    async def _complete(self, seen: Object) -> None:
        state, staged = self._state, self.staged
        await self._commit.prune(staged)
        await self._ending.prune_dropped_kinds()
        await self._holds.keep_only(self._subject, staged.holds)
        if staged.reads_last_spec or state.memos.of(seen.uid, SPEC_ANNOTATION):
            spec = {"spec": seen.get("spec") or {}}
            await state.memos.change(self._subject, SPEC_ANNOTATION, spec)

    async def _stop_short(self, stop: Stop, staged: Staged) -> None:
        """Store the status as far as it got, say why on the object, and set the next try."""
        self.stop, shown = stop, self._report.shown()
        # Losing a race with another writer is not worth a word: the next pass starts at once.
        raced = stop is self._write_error and isinstance(stop, Conflict)
        reason = shown if raced or isinstance(stop, Superseded) else reason_for(stop)
        waiting = raced or isinstance(stop, Wait | Pause | Superseded)
        try:
            await self._report.write(staged, reason, failing=not waiting)
        except Error as error:
            self._write_error = error
            if staged.status is not None:
                # The handler's status may be what the server refuses.
                await self._report.salvage(staged, error)
                await self._stop_short(stop if is_fault(stop) else error, Staged())
                return
        if reason and reason != shown:
            if not is_fault(stop):
                level = logging.INFO if waiting else logging.WARNING
                _log.log(level, "%s: %s: %s", self._key, *reason)
            if not waiting:
                await self._state.ctx.kube.event(self._subject.obj, *reason, warning=True)
        due = [s for s in (staged.recheck, self._delay(stop)) if s is not None]
        self._after = min(due, default=None)

    def _delay(self, stop: Stop) -> float | None:
        if isinstance(stop, Superseded):
            return 0
        if isinstance(stop, Wait | Pause):
            return stop.seconds
        if isinstance(stop, Blocked | NamespaceTerminating):
            # The person who acts may do so outside the cluster, where no watch sees it.
            notes = self._state.note(self._subject.obj.uid)
            notes.blocked += 1
            return backoff(notes.blocked, first=15, most=120)
        return _GONE_SECONDS if isinstance(self._subject, Overtaken) else None

    async def _show_deletion(self) -> None:
        """Before a cleanup destroys anything. It must run even if this cannot be written."""
        if self._report.is_ready():
            with suppress(Error):
                await self._report.write(Staged(), self._report.shown())

    def _is_ready(self) -> bool:
        obj = self._subject.obj
        return self._report.is_ready() and (self._in_scope or self._state.policy.matches(view(obj)))

    def _holds_any(self) -> bool:
        return not self._state.finalizers.isdisjoint(self._subject.obj.finalizers)

    async def _leave_alone(self) -> None:
        """Say so if `when` chooses an object that another installation has to finish."""
        state, obj = self._state, self._subject.obj
        if state.policy.matches(view(obj)):
            (key,) = state.signature(obj)
            said = (
                f"an installation of {state.name} with another `when` added its finalizers. To "
                f"hand it over to this one: `{kubectl('annotate', obj, f'{key}-')}`"
            )
            if await state.ctx.kube.event(obj, "OtherInstallation", said, warning=True):
                _log.warning("%s: %s", self._key, said)


def _seconds_since(moment: datetime | None) -> float:
    return time.time() - moment.timestamp() if moment else 0

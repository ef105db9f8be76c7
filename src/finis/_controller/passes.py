"""One pass over one object: take the next step until none is left, or one stops short."""

from __future__ import annotations

import asyncio
import logging
import time
from datetime import datetime
from enum import Enum, auto
from typing import TYPE_CHECKING

from finis._base import metrics
from finis._base.backoff import backoff
from finis._base.errors import Blocked, Conflict, Error, NamespaceTerminating, Wait
from finis._base.objects import Object, view
from finis._controller.commit import Again, Commit
from finis._controller.context import Context
from finis._controller.controller import PassOutcome
from finis._controller.invoke import Handler, require_complete
from finis._controller.needs import Fetch, Need, Pause, Staged
from finis._controller.reasons import is_fault, reason_for
from finis._controller.rules.conditions import reason_of
from finis._controller.rules.finalizers import Add, CleanUp, Drop, Ignore, Reconcile, next_step
from finis._controller.subject import Gone, Overtaken, Subject
from finis._controller.world import LiveWorld
from finis._loop.key import Key

if TYPE_CHECKING:
    from finis._controller.engine import Engine

_log = logging.getLogger("finis")
# A handler that needs something new each time that it runs would never end its pass.
# Reads are cheap and are forgotten between passes, so a pass may make many more of those.
_MOST_RUNS = 5000
_WRITE_COST = 25
# Whatever a paused pass waits for wakes it; this is for when that is not watched.
_PAUSE_SECONDS = 300


class _Ended(Enum):
    COMPLETE = auto()
    SHORT = auto()


class Pass:
    def __init__(self, engine: Engine, key: Key, subject: Subject) -> None:
        self._engine = engine
        self._key = key
        self._subject = subject
        self._world = LiveWorld(engine, key, subject.obj.uid)
        self._commit = Commit(engine, subject, self._world)
        self._cleaned: set[str] = set()
        self._budget = _MOST_RUNS
        self._after: float | None = None
        self._error: Exception | None = None
        self._write_error: Exception | None = None

    async def run(self) -> float | None:
        """Returns the seconds after which the next pass is due, if one is. Raises to back off."""
        engine, before = self._engine, self._subject.obj
        after: Object | None = None
        try:
            await self._steps()
            after = self._subject.obj
        except Gone:
            self._after = None
        finally:
            engine.related.keep_only(self._key, self._world.asked)
        if engine.controller.after_pass and self._commit.in_scope:
            stored = None if isinstance(self._subject, Overtaken) else after
            outcome = PassOutcome(
                view(before), stored and view(stored), self._error, self._write_error
            )
            await engine.controller.after_pass(outcome, engine.ctx.kube)
        # The handler's own fault counts though the object is gone: it may have left a thread
        # running, and only after a failed pass does a namesake wait for that.
        for error in (self._error, after and self._write_error):
            if error and is_fault(error):
                raise error
        return self._after

    async def _steps(self) -> None:
        try:
            while self._budget > 0:
                self._budget -= 1
                try:
                    if await self._step():
                        return
                except Again:
                    continue
            raise Error(
                "the handler ran again and again in one pass, and still needs something new: "
                "do its names, pins or status change each time?"
            )
        except (Exception, Pause) as stop:
            if isinstance(stop, Exception):
                self._write_error = stop
            await self._stop_short(stop, Staged(), self._subject.obj)

    async def _step(self) -> bool:
        """Take the next step. Returns whether the pass is over."""
        engine, subject, policy = self._engine, self._subject, self._engine.policy
        obj = subject.obj
        if obj.kind.spec and not obj.deleting and policy.matches(view(obj)):
            # Before the finalizer, so that an object that never fitted can simply be deleted.
            _ = obj.spec
        step = next_step(view(obj), policy)
        self._commit.in_scope |= not isinstance(step, Ignore)
        match step:
            case Ignore():
                if reason_of(obj, engine.name):
                    await subject.write_status(obj.status, obj.status, None)
                return True
            case Add():
                await subject.add_finalizers(step, lambda o: next_step(view(o), policy) == step)
                if subject.obj.resource_version == obj.resource_version:
                    raise Error(f"the server does not keep the finalizer {', '.join(step.names)}")
                return False
            case Drop():
                if obj.deleting:
                    # A cleanup that has been called off may have left a Job running.
                    await self._commit.remove_leftovers(step.names)
                await subject.remove_finalizers(step.names, if_unchanged=True)
                return False
            case Reconcile():
                ended = await self._run(engine.controller.reconcile, cleanup=None)
                if ended is _Ended.COMPLETE and obj.uid in engine.unready:
                    engine.unready.remove(obj.uid)
                    metrics.became_ready(engine.name, _seconds_since(obj.created))
                return True
            case CleanUp():
                return not await self._clean_up(step)

    async def _clean_up(self, step: CleanUp) -> bool:
        """Returns whether the step's finalizers are off."""
        self._world.live = True
        await self._commit.honour_orphaning()
        for name in step.names:
            if name not in self._cleaned:
                cleanup = self._engine.cleanups[name].cleanup
                if await self._run(cleanup, cleanup=name) is _Ended.SHORT:
                    return False
                self._cleaned.add(name)
                self._world.forget_all()
                seconds = _seconds_since(self._subject.obj.deleting)
                metrics.cleaned_up(self._engine.name, name, seconds)
        await self._commit.remove_leftovers(step.release)
        await self._subject.remove_finalizers(step.release, if_unchanged=False)
        if step.names:
            _log.info("%s: cleaned up, and released %s", self._key, ", ".join(step.release))
        self._after = None
        return True

    async def _run(self, handler: Handler | None, *, cleanup: str | None) -> _Ended:
        """Run a handler once and commit what it staged. Raises `Again` if it must run again."""
        engine, obj = self._engine, self._subject.obj
        ctx = Context(
            engine.controller,
            obj,
            self._world,
            cleanup=cleanup is not None,
            saved_status=self._commit.saved_status,
        )
        staged = ctx._staged
        stop: Exception | Pause | None = None
        try:
            result = handler and await engine.invoker.call(handler, view(obj), ctx)
            require_complete(result, cleanup)
        except Need as need:
            if not isinstance(need, Fetch):
                self._budget -= _WRITE_COST
            try:
                await self._commit.meet(need, staged, obj)
            except Pause as pause:
                stop = pause
            except Exception as error:
                stop = self._write_error = error
            else:
                raise Again from None
        except Pause as pause:
            stop = pause
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            stop = self._error = Error("a call that the handler waited for was cancelled")
        except Exception as error:
            stop = self._error = error
        try:
            await self._commit.children(staged)
            if stop is None:
                await self._commit.complete(staged, obj, reconciled=bool(handler) and not cleanup)
        except Exception as error:
            self._write_error = error
            # A child that cannot be made is often the very thing that the handler waits for.
            stop = stop if stop and (is_fault(stop) or isinstance(error, Conflict)) else error
        self._after = staged.recheck
        if stop is None:
            engine.blocked.pop(obj.uid, None)
        else:
            await self._stop_short(stop, staged, obj)
        await self._commit.events(staged)
        if self._commit.made_child:
            # The handler was told that this child does not exist.
            self._after = 0
        return _Ended.COMPLETE if stop is None else _Ended.SHORT

    async def _stop_short(self, stop: Exception | Pause, staged: Staged, seen: Object) -> None:
        """Store the status as far as it got, say why on the object, and set the next try."""
        engine, subject = self._engine, self._subject
        shown = reason_of(subject.obj, engine.name)
        # Losing a race with another writer is not worth a word: the next pass starts at once.
        raced = stop is self._write_error and isinstance(stop, Conflict)
        reason = shown if raced else reason_for(stop)
        try:
            await self._commit.status(staged, seen, reason)
        except Error as error:
            self._write_error = error
            if staged.status is not None:
                # The handler's status may be what the server refuses.
                await self._stop_short(stop if is_fault(stop) else error, Staged(), subject.obj)
                return
        if reason and reason != shown:
            waiting = isinstance(stop, Wait | Pause)
            if not is_fault(stop):
                level = logging.INFO if waiting else logging.WARNING
                _log.log(level, "%s: %s: %s", self._key, *reason)
            if not waiting:
                await engine.ctx.kube.event(subject.obj, *reason, warning=True)
        due = [s for s in (staged.recheck, self._delay(stop)) if s is not None]
        self._after = min(due, default=None)

    def _delay(self, stop: Exception | Pause) -> float | None:
        if isinstance(stop, Wait):
            return stop.seconds
        if isinstance(stop, Blocked | NamespaceTerminating):
            # The person who acts may do so outside the cluster, where no watch sees it.
            blocked, uid = self._engine.blocked, self._subject.obj.uid
            blocked[uid] = blocked.get(uid, 0) + 1
            return backoff(blocked[uid], first=15, most=120)
        if isinstance(stop, Pause) or isinstance(self._subject, Overtaken):
            return _PAUSE_SECONDS
        return None


def _seconds_since(moment: datetime | None) -> float:
    return time.time() - moment.timestamp() if moment else 0

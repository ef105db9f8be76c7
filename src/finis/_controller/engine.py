"""One running Controller: what it watches, what wakes an object, and which pass it then gets."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial, wraps
from typing import Any

from finis._base import metrics
from finis._base.builtin import ORPHAN
from finis._base.errors import Error, Wait
from finis._base.objects import Change, Object
from finis._controller.controller import Controller
from finis._controller.errors import Pause
from finis._controller.holds import Holds
from finis._controller.once import OnceChildren
from finis._controller.passes import Pass
from finis._controller.rbac import rules_for
from finis._controller.rules.children import parent_of
from finis._controller.rules.records import split_path
from finis._controller.state import State
from finis._controller.subject import Overtaken, Subject
from finis._controller.tasks import Tasks
from finis._loop.context import LoopContext
from finis._loop.key import Key
from finis._loop.loop import Loop, Watch
from finis._loop.record.cleanup import Cleanup
from finis._loop.sources import Events
from finis.names import CONTROLLER_LABEL, HOLD_FINALIZER, HOLDS_ANNOTATION, OWNER_LABEL


class Engine:
    """The attributes below exist once the main Loop has entered its lifespan."""

    state: State
    holds: Holds
    _once: OnceChildren
    _tasks: Tasks

    def __init__(self, controller: Controller) -> None:
        self.controller = controller
        self.name = controller.name
        self._metadata_watches = {
            kind: Watch(kind, self._related_changed, metadata_only=True)
            for kind in (*controller.owns, *controller.reads)
        }
        self._child_watches = {
            kind: Watch(
                kind,
                self._child_changed,
                selector={CONTROLLER_LABEL: self.name},
                belongs_to=self._parent_key,
            )
            for kind in controller.owns
        }
        # UIDs that have gone, to be forgotten once no cleanup can need what is known of them.
        self._gone: dict[Key, set[str]] = {}

    def loops(self) -> list[Loop]:
        controller = self.controller
        cleanup = Cleanup(
            self._ours, self._clean_up_gone, _believed=lambda obj: self.state.memos.believed(obj)
        )
        main = Loop(
            self.name,
            [controller.kind],
            self._handle,
            watches=[
                *self._child_watches.values(),
                *(self._metadata_watches[kind] for kind in controller.reads),
            ],
            sources=[self._source(source) for source in controller.sources],
            cleanup=cleanup if controller.finalizers or controller.owns else None,
            wakes=self._own_changed,
            lifespan=self._lifespan,
            rules=rules_for(controller),
            # The limit is on each handler instead, so that it can be shown on the object.
            timeout=None,
            sharding="cache",
            identity=controller._identity,
        )
        if not (controller.reads and controller.finalizers):
            return [main]
        releasing = Loop(
            f"{self.name}-holds",
            controller.reads,
            self._let_go,
            metadata_only=True,
            wakes=lambda change: HOLD_FINALIZER + self.name in change.object.finalizers,
            # Any shard may have had the last holder.
            sharding="none",
            rules=[{"kind": kind, "verbs": ["patch"]} for kind in controller.reads],
            identity=f"{controller.kind.group}/{controller.kind.kind} {controller._identity}",
        )
        return [main, releasing]

    @asynccontextmanager
    async def _lifespan(self, ctx: LoopContext) -> AsyncIterator[None]:
        controller, settings = self.controller, ctx._runner.runtime.settings
        self.state = state = State(
            controller,
            ctx,
            self._child_watches,
            self._metadata_watches,
            home=settings.home,
            lease=settings.lease,
        )
        self.holds = Holds(state, self._ask_to_let_go)
        self._once, self._tasks = OnceChildren(state), Tasks(state)
        await state.memos.load()
        async with AsyncExitStack() as stack:
            deleting = partial(ctx.cache(controller.kind).by, _stage, "deleting")
            stack.enter_context(metrics.terminating(self.name, tuple(state.cleanups), deleting))
            opened = controller.lifespan(ctx.kube) if controller.lifespan else nullcontext()
            state.shared = await stack.enter_async_context(opened)
            stack.push_async_callback(self._tasks.stop_all)
            for chore in (state.memos.await_decisions(), self._drop_stale_records()):
                stack.push_async_callback(_end, asyncio.create_task(chore))
            yield

    async def _handle(self, key: Key, ctx: LoopContext) -> float | None:
        state = self.state
        state.invoker.require_idle(key)
        if key in self._gone:
            before = state.cached(key)
            await self._forget_gone(key)
            if (now := state.cached(key)) and not (before and before.uid == now.uid):
                # A namesake came meanwhile, and its predecessor's cleanup has to come first.
                return 0
        try:
            if obj := state.cached(key):
                return await self._pass(Subject(obj, state.api, state.status))
            state.related.keep_only(key, set())
            with suppress(Pause):
                await self._tasks.stop(key)
            return None
        finally:
            if not ((task := asyncio.current_task()) and task.cancelling()):
                await self._once.settle(key)

    async def _clean_up_gone(self, obj: Object, ctx: LoopContext) -> float | None:
        """Run the cleanups of an object that went in spite of its finalizers."""
        key, subject = Key.of(obj), Overtaken(obj, self.name)
        self.state.invoker.require_idle(key)
        self._gone.setdefault(key, set()).add(obj.uid)
        try:
            after = await self._pass(subject)
        except Exception:
            await ctx.record(subject.obj)
            raise
        if after is None:
            await self._forget_gone(key, only=obj.uid)
        else:
            # With the status that it got to.
            await ctx.record(subject.obj)
        return after

    def _pass(self, subject: Subject) -> Awaitable[float | None]:
        return Pass(self.state, self.holds, self._tasks, Key.of(subject.obj), subject).run()

    async def _forget_gone(self, key: Key, only: str | None = None) -> None:
        state = self.state
        for uid in [only] if only else list(self._gone.get(key, ())):
            held = state.memos.of(uid, HOLDS_ANNOTATION)
            await state.memos.drop(uid)
            self.holds.forget(uid, held)
            state.forget(uid)
            self._gone[key].remove(uid)
        if not self._gone.get(key, True):
            del self._gone[key]

    async def _drop_stale_records(self) -> None:
        """Those of objects that went while no process ran, or just as the last one died."""
        state, kind = self.state, self.controller.kind
        keys = {uid: Key(kind, *split_path(path)) for uid, path in state.memos.paths().items()}
        await state.ctx.cache(kind).wait()
        missing = {
            uid: key
            for uid, key in keys.items()
            if state.reaches(key.namespace)
            and state.ctx._runner.in_shard(key)
            and not ((obj := state.cached(key)) and obj.uid == uid)
        }
        while missing:
            try:
                # The cache may not have caught up with the last process's writes.
                living = {obj.uid for obj in await state.stored_objects()}
            except Error:
                await asyncio.sleep(10)
                continue
            for uid in missing.keys() - living:
                self._gone.setdefault(missing[uid], set()).add(uid)
                state.wake(missing[uid])
            return

    def _ours(self, obj: Object) -> tuple[str, ...]:
        """This installation's finalizers on a whole object of its kind."""
        controller = self.controller
        try:
            return controller._held(obj, self.state.installation if self._started else None)
        except Exception:
            # The author's `when` raised, and a pass will say so. Until then, it may be ours.
            return tuple(name for name in obj.finalizers if name in controller._finalizer_names)

    @property
    def _started(self) -> bool:
        return hasattr(self, "state")

    def _ask_to_let_go(self, key: Key) -> None:
        if releasing := self.state.ctx._runner.runtime.runners.get(f"{self.name}-holds"):
            releasing.enqueue(key)

    async def _let_go(self, key: Key, ctx: LoopContext) -> None:
        target = ctx.cache(key.kind).get(key.name, namespace=key.namespace)
        if target is None or HOLD_FINALIZER + self.name not in target.finalizers:
            return
        if not (self._started and self.state.ctx._runner.synced):
            raise Wait("the holders have not been listed yet", seconds=1)
        await self.holds.let_go(target)

    def _source(self, source: Callable[[Any], Events]) -> Callable[[LoopContext], Events]:
        @wraps(source)
        def start(ctx: LoopContext) -> Events:
            return source(self.state.shared)

        return start

    def _own_changed(self, change: Change) -> bool:
        state, obj, old = self.state, change.object, change.old
        if change.type != "DELETED":
            if obj.deleting and state.policy.children in obj.finalizers:
                notes = state.note(obj.uid)
                notes.orphaning |= ORPHAN in obj.finalizers
                notes.seen_deleted |= bool(old and not old.deleting and not change.listed)
            if change.type == "ADDED" and not change.listed:
                state.unready.add(obj.uid)
            self.holds.note(obj)
            return True
        key = Key.of(obj)
        if self._leaves_nothing(key, obj.uid):
            state.related.keep_only(key, set())
            self.holds.forget(obj.uid, {})
            state.forget(obj.uid)
            return False
        self._gone.setdefault(key, set()).add(obj.uid)
        return True

    def _leaves_nothing(self, key: Key, uid: str) -> bool:
        """Whether a pass after that object's end would have nothing to stop, delete or release."""
        state = self.state
        if state.controller.task or uid in state.memos or key in self._once or key in self._gone:
            return False
        # A namesake that a reply has shown may have had a pass, and must keep what that read.
        return state.ctx._runner.is_idle(key) and state.cached(key) is None

    def _child_changed(self, change: Change, ctx: LoopContext) -> Iterable[Key]:
        state, new, old = self.state, change.object, change.old
        state.writer.note(change)
        state.related.note(change)
        if key := self._once.note(change):
            yield key
        parents = ctx.cache(self.controller.kind)
        # A child that was taken from its parent is news to that parent too.
        for child in (new, old) if old and parent_of(old) != parent_of(new) else (new,):
            if key := self._parent_key(child):
                if parents.resource and not parents.resource.namespaced:
                    key = key._replace(namespace=None)
                parent = parents.get(key.name, namespace=key.namespace)
                lost = change.type == "DELETED"
                if lost and parent and parent.uid == child.labels.get(OWNER_LABEL):
                    state.note(parent.uid).lost_a_child = True
                if parent or key in self._gone:
                    yield key

    def _parent_key(self, child: Object) -> Key | None:
        found = parent_of(child)
        return found and Key(self.controller.kind, *found)

    def _related_changed(self, change: Change, ctx: LoopContext) -> Iterable[Key]:
        self.state.related.note(change)
        return ()


async def _end(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])


def _stage(obj: Object) -> Iterable[str]:
    return ("deleting",) if obj.deleting else ()

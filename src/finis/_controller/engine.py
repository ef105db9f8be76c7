"""One running Controller: what it watches, what wakes an object, and what outlives a pass."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from finis._base import metrics
from finis._base.builtin import ORPHAN
from finis._base.errors import NotServed
from finis._base.kind import Kind
from finis._base.objects import Change, Object
from finis._base.resource import Resource
from finis._controller.children import ChildWriter
from finis._controller.controller import Controller
from finis._controller.holds import Holds
from finis._controller.invoke import Invoker
from finis._controller.passes import Pass
from finis._controller.rbac import rules_for
from finis._controller.related import Related
from finis._controller.rules.children import parent_of
from finis._controller.rules.finalizers import Policy
from finis._controller.status import StatusWriter
from finis._controller.subject import Overtaken, Subject
from finis._loop.cache import Cache
from finis._loop.context import LoopContext
from finis._loop.key import Key
from finis._loop.loop import Loop, Watch
from finis.names import CHILDREN_FINALIZER, CONTROLLER_LABEL, OWNER_LABEL

_log = logging.getLogger("finis")


class Engine:
    def __init__(self, controller: Controller) -> None:
        self.controller = controller
        self.name = controller.name
        self.finalizers = frozenset(controller._finalizer_names)
        self.cleanups = {finalizer.name: finalizer for finalizer in controller.finalizers}
        self.policy = Policy(
            tuple(self.cleanups),
            controller.replaces,
            CHILDREN_FINALIZER + self.name,
            controller._matches,
            lambda name, obj: (needed := self.cleanups[name].needed) is None or needed(obj),
        )
        self.related = Related(self._wake)
        self.invoker = Invoker(self.name, controller.timeout, self._wake)
        self.holds = Holds(self)
        # UIDs seen with the finalizer `orphan`, which is gone again within milliseconds.
        self.orphaning: set[str] = set()
        # UIDs that have lost a child since their last pass.
        self.lost_a_child: set[str] = set()
        # UIDs that were created while we ran and have yet to see a complete reconcile.
        self.unready: set[str] = set()
        # How many passes in a row have found each UID blocked.
        self.blocked: dict[str, int] = {}
        self.metadata_watches = {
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
        self._everything: dict[Kind, Cache] = {}
        self._overtaken: dict[Key, list[Overtaken]] = {}

    def loops(self) -> list[Loop]:
        controller = self.controller
        main = Loop(
            self.name,
            [controller.kind],
            self._handle,
            watches=[
                *self._child_watches.values(),
                *(self.metadata_watches[kind] for kind in controller.reads),
            ],
            wakes=self._own_changed,
            lifespan=self._lifespan,
            rules=rules_for(controller),
            # The limit is on each handler instead, so that it can be shown on the object.
            timeout=None,
            sharding="cache",
        )
        return [main, self.holds.loop()] if controller.reads and controller.finalizers else [main]

    @property
    def synced(self) -> bool:
        return hasattr(self, "ctx") and self.ctx._runner.synced

    def children(self, kind: Kind) -> Cache:
        """The objects of a kind that carry this controller's label."""
        return self.ctx.cache(self._child_watches[kind])

    def everything(self, kind: Kind) -> Cache | None:
        """The metadata of all objects of a kind, if that is being watched."""
        cache = self._everything.get(kind)
        return cache if cache and cache.ready else None

    def watch_everything(self, kind: Kind) -> Cache:
        self._everything[kind] = self.ctx.watch(self.metadata_watches[kind])
        return self._everything[kind]

    async def served(self, kind: Kind) -> Resource | None:
        """None only where no version of the kind is served, so that it can have no objects."""
        try:
            return await self.api.resource(kind)
        except NotServed:
            if await self.api.discovery.versions(kind.group, kind.kind):
                raise
            return None

    def watched(self, obj: Object) -> Object | None:
        """The last state under that name that `_own_changed` was told. A reply can be newer."""
        return self._own._informer_for(obj.namespace).store.watched(obj.namespace, obj.name)

    async def reread(self, obj: Object) -> Object | None:
        """The object as the server has it now; None if this UID is gone."""
        resource = await self.api.resource(obj.kind)
        await self.ctx._runner.runtime.informers.reread(resource, obj.namespace, obj.name)
        fresh = self.ctx.cache(obj.kind).get(obj.name, namespace=obj.namespace)
        return fresh if fresh and fresh.uid == obj.uid else None

    @asynccontextmanager
    async def _lifespan(self, ctx: LoopContext) -> AsyncIterator[None]:
        self.ctx, self.api = ctx, ctx.kube._api
        self.writer = ChildWriter(self.api, self.name)
        self.status = StatusWriter(self.api, self.name)
        for kind in self.controller.reads:
            self.watch_everything(kind)
        kind = self.controller.kind
        self._own = ctx.cache(kind)
        async with AsyncExitStack() as stack:
            deleting = partial(ctx.cache(kind).by, _stage, "deleting")
            stack.enter_context(metrics.terminating(self.name, tuple(self.cleanups), deleting))
            stack.callback(self._report_unfinished)
            if self.controller.lifespan:
                await stack.enter_async_context(self.controller.lifespan(ctx.kube))
            yield

    async def _handle(self, key: Key, ctx: LoopContext) -> float | None:
        self.invoker.require_idle(key)
        # A namesake waits: its predecessor's cleanup could destroy what it has just made.
        while waiting := self._overtaken.get(key):
            after = await Pass(self, key, waiting[0]).run()
            if after is not None:
                return after
            self._forget(waiting.pop(0).obj)
            if not waiting:
                del self._overtaken[key]
                ctx._runner.owed.discard(key)
                if ctx._runner.stopping:
                    return None
        obj = ctx.cache(key.kind).get(key.name, namespace=key.namespace)
        if obj is None:
            self.related.keep_only(key, set())
            return None
        if (watched := self.watched(obj)) and watched.uid != obj.uid:
            # Its predecessor's DELETED event, still to come, may call for a cleanup.
            return None
        try:
            return await Pass(self, key, Subject(obj, self.api, self.status)).run()
        finally:
            if obj.uid in self.blocked and not ((now := self.watched(obj)) and now.uid == obj.uid):
                # It went during the pass, which counted it after `_forget` had run.
                del self.blocked[obj.uid]

    def _wake(self, key: Key) -> None:
        self.ctx.enqueue(key)

    def _own_changed(self, change: Change) -> bool:
        obj = change.object
        if change.type != "DELETED":
            if ORPHAN in obj.finalizers and obj.deleting:
                self.orphaning.add(obj.uid)
            if change.type == "ADDED" and not change.listed:
                self.unready.add(obj.uid)
            self.holds.note(obj)
            return True
        held = (change.listed or not obj.deleting) and self._held(obj)
        if held and not change.listed:
            # The DELETE overtook the finalizer (kubernetes/kubernetes#77988).
            _log.warning("%s: deleted in spite of its finalizer; cleaning up all the same", obj)
            self._overtaken.setdefault(Key.of(obj), []).append(Overtaken(obj))
            self.ctx._runner.owed.add(Key.of(obj))
            return True
        if held:
            # Someone may have released it on purpose, to keep what it stood for.
            self._possible_leak(obj, "vanished while the watch was down, and is not cleaned up")
        self._forget(obj)
        return True

    def _held(self, obj: Object) -> tuple[str, ...]:
        try:
            return self.controller._held(obj)
        except Exception:
            # The author's `when` raised, and a pass will say so. Until then, it may be ours.
            return tuple(self.finalizers.intersection(obj.finalizers))

    def _child_changed(self, change: Change, ctx: LoopContext) -> Iterable[Key]:
        self.writer.note(change)
        self.related.note(change)
        parents, new, old = ctx.cache(self.controller.kind), change.object, change.old
        # A child that was taken from its parent is news to that parent too.
        for child in (new, old) if old and parent_of(old) != parent_of(new) else (new,):
            if key := self._parent_key(child):
                if parents.resource and not parents.resource.namespaced:
                    key = key._replace(namespace=None)
                parent = parents.get(key.name, namespace=key.namespace)
                if (
                    change.type == "DELETED"
                    and parent
                    and parent.uid == child.labels.get(OWNER_LABEL)
                ):
                    self.lost_a_child.add(parent.uid)
                if parent or key in self._overtaken:
                    yield key

    def _parent_key(self, child: Object) -> Key | None:
        found = parent_of(child)
        return found and Key(self.controller.kind, *found)

    def _related_changed(self, change: Change, ctx: LoopContext) -> Iterable[Key]:
        # Woken directly: even a pass's own write changes the answer that it was given.
        self.related.note(change)
        return ()

    def _forget(self, obj: Object) -> None:
        self.orphaning.discard(obj.uid)
        self.lost_a_child.discard(obj.uid)
        self.unready.discard(obj.uid)
        self.blocked.pop(obj.uid, None)
        self.status.forget(obj.uid)
        self.holds.note(obj, gone=True)

    def _report_unfinished(self) -> None:
        for waiting in self._overtaken.values():
            for subject in waiting:
                self._possible_leak(subject.obj, "is gone, and its cleanup ends with this process")

    def _possible_leak(self, obj: Object, why: str) -> None:
        _log.warning("%s: possible leak: uid %s %s", obj, obj.uid, why)
        for name in self._held(obj):
            metrics.possible_leak(self.name, name)


def _stage(obj: Object) -> Iterable[str]:
    return ("deleting",) if obj.deleting else ()

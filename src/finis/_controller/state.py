"""What outlives a pass of one Controller, and the caches that its passes read."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import msgspec

from finis._base.errors import InputError, NotServed, Wait
from finis._base.kind import Kind
from finis._base.objects import Change, Object
from finis._base.resource import Resource
from finis._client.client import Client
from finis._client.sync import SyncClient
from finis._controller.children import ChildWriter
from finis._controller.controller import Controller
from finis._controller.errors import Pause
from finis._controller.invoke import Invoker
from finis._controller.memos import Memos
from finis._controller.related import Related
from finis._controller.revisions import Revisions
from finis._controller.rules.conditions import Status
from finis._controller.rules.finalizers import Policy
from finis._controller.status import StatusWriter
from finis._kube.writes import Observer
from finis._loop.cache import Cache
from finis._loop.context import LoopContext
from finis._loop.key import Key
from finis._loop.loop import Watch
from finis.names import CHILDREN_FINALIZER, INSTALLATION_ANNOTATION


class Unsaved(NamedTuple):
    """A staged status that could not be stored. It may have the only trace of a resource."""

    base: Status
    wanted: Status
    generation: int


@dataclass(slots=True)
class Notes:
    """What this process has learnt about one UID."""

    # It was seen with the finalizer `orphan`, which is gone again within milliseconds.
    orphaning: bool = False
    # The watch showed its deletion begin, so `orphaning` is the whole truth.
    seen_deleted: bool = False
    lost_a_child: bool = False
    # The Jobs of its reconciles, and their Pods, have ended.
    jobs_ended: bool = False
    # How many passes in a row have found it blocked.
    blocked: int = 0
    unsaved: Unsaved | None = None


class State:
    def __init__(
        self,
        controller: Controller,
        ctx: LoopContext,
        children: Mapping[Kind, Watch],
        metadata: Mapping[Kind, Watch],
        *,
        home: str | None,
        lease: str | None,
    ) -> None:
        """`children` and `metadata` are the watches of each kind: of ours alone, and of all.

        Records are stored in the namespace `home`; for None, in annotations alone.
        """
        self.controller = controller
        self.name = controller.name
        self.ctx, self.api = ctx, ctx.kube._api
        self.finalizers = frozenset(controller._finalizer_names)
        self.cleanups = {finalizer.name: finalizer for finalizer in controller.finalizers}
        self.policy = Policy(
            tuple(self.cleanups),
            controller.replaces,
            CHILDREN_FINALIZER + self.name,
            controller._matches,
            lambda name, obj: (needed := self.cleanups[name].needed) is None or needed(obj),
            adopts=bool(controller.reconcile and controller.owns and not self.cleanups),
        )
        self.installation = msgspec.structs.replace(controller._installation, lease=lease or "")
        self.related = Related(self._input_changed)
        self.invoker = Invoker(self.name, controller.timeout, self.wake)
        self.writer = ChildWriter(self.api, self.name)
        self.status = StatusWriter(self.api, self.name)
        revisions = Revisions(self.api, home or "", self.name, controller.kind, ctx.namespaces)
        self.memos = Memos(self.name, revisions, self.stored_objects, self.wake)
        self.memos.can_store = home is not None
        # Only of those UIDs about which there is something to say.
        self.notes: dict[str, Notes] = {}
        # UIDs that were created while we ran and have yet to see a complete reconcile.
        self.unready: set[str] = set()
        # Whether a handler has set the condition Ready, which may else be another controller's.
        self.sets_ready = False
        # What the controller's `lifespan` yielded.
        self.shared: object = None
        self._child_watches = children
        self._metadata_watches = metadata
        self._everything: dict[Kind, Cache] = {}
        self._event_loop = asyncio.get_running_loop()
        for kind in controller.reads:
            self.watch_everything(kind)

    def note(self, uid: str) -> Notes:
        return self.notes.setdefault(uid, Notes())

    def forget(self, uid: str) -> None:
        self.notes.pop(uid, None)
        self.unready.discard(uid)
        self.status.forget(uid)

    def wake(self, key: Key) -> None:
        self.ctx.enqueue(key)

    def kube(self) -> Client:
        """The client that handlers get."""
        return self.ctx.kube

    def sync_kube(self, require_open: Callable[[], None]) -> SyncClient:
        if asyncio._get_running_loop() is self._event_loop:
            raise InputError("ctx.sync_kube would block the event loop: await ctx.kube instead")
        return self._blocking(require_open)

    def _blocking(self, require_open: Callable[[], None]) -> SyncClient:
        # A thread that has timed out may have kept the client, and cannot be cancelled.
        kube = copy.copy(self.kube())
        assert self.api.observer
        kube._api = replace(
            self.api, observer=cast("Observer", _Until(self.api.observer, require_open))
        )
        return SyncClient(kube, self._event_loop)

    def yielded_by(self, opener: object) -> object:
        if opener != self.controller.lifespan:
            raise InputError(f"pass ctx.lifespan the function that {self.name} has as lifespan=")
        return self.shared

    async def record(self, obj: Object) -> None:
        """Before anything is made for this state: a DELETE may yet overtake a young finalizer."""
        try:
            await self.ctx.record(obj)
        except Wait as wait:
            raise Pause(wait.reason, wait.seconds) from None

    def unfinished(self) -> list[Object]:
        """Objects that are gone and may yet be cleaned up."""
        ledger = self.ctx._runner.ledger
        return ledger.unfinished() if ledger else []

    def reaches(self, namespace: str | None) -> bool:
        return not self.ctx.namespaces or namespace in (None, *self.ctx.namespaces)

    def signature(self, obj: Object) -> dict[str, str | None]:
        """The annotation that goes with our finalizers, if the object does not have it."""
        key, text = INSTALLATION_ANNOTATION + self.name, self.installation.text_for(obj)
        return {} if obj.annotations.get(key) == text else {key: text}

    def cached(self, key: Key) -> Object | None:
        return self.ctx.cache(self.controller.kind).get(key.name, namespace=key.namespace)

    def watched(self, key: Key) -> Object | None:
        """The last state under that name that the watch has shown. A reply can be newer."""
        informer = self.ctx.cache(self.controller.kind)._informer_for(key.namespace)
        return informer.store.watched(key.namespace, key.name)

    def children(self, kind: Kind) -> Cache:
        """The objects of a kind that carry this controller's label."""
        return self.ctx.cache(self._child_watches[kind])

    def everything(self, kind: Kind) -> Cache | None:
        """The metadata of all objects of a kind, if that is being watched."""
        cache = self._everything.get(kind)
        return cache if cache and cache.ready else None

    def watch_everything(self, kind: Kind) -> Cache:
        self._everything[kind] = self.ctx.watch(self._metadata_watches[kind])
        return self._everything[kind]

    async def served(self, kind: Kind) -> Resource | None:
        """None only where no version of the kind is served, so that it can have no objects."""
        try:
            return await self.api.resource(kind)
        except NotServed:
            if await self.api.discovery.versions(kind.group, kind.kind):
                raise
            return None

    async def list_in_reach(
        self, resource: Resource, *, selector: str = "", metadata_only: bool = False
    ) -> list[Object]:
        """Ask the server, in every namespace that this process runs for."""
        return [
            obj
            for namespace in (resource.namespaced and self.ctx.namespaces) or (None,)
            for obj in await self.api.list(
                resource, namespace, selector=selector, metadata_only=metadata_only
            )
        ]

    async def stored_objects(self) -> list[Object]:
        """The metadata of the controller's kind as the server has it, other shards' included."""
        resource = await self.served(self.controller.kind)
        return await self.list_in_reach(resource, metadata_only=True) if resource else []

    async def reread(self, obj: Object) -> Object | None:
        """The object as the server has it now; None if this UID is gone."""
        fresh = await self.api.find(await self.api.resource(obj.kind), obj.namespace, obj.name)
        same = fresh is not None and fresh.uid == obj.uid
        if observer := self.api.observer:
            if not same:
                observer.removed(obj)
            if fresh:
                observer.wrote(fresh, alone=False)
        return fresh if same else None

    def _input_changed(self, key: Key, change: Change) -> None:
        # Even a pass's own write changes the answer that it was given.
        self.ctx._runner.wake(key, change, even_own=True)


class _Until:
    """An observer that lets writes through only while a check passes."""

    def __init__(self, observer: Observer, check: Callable[[], None]) -> None:
        self._observer = observer
        self._check = check

    def __getattr__(self, name: str) -> object:
        return getattr(self._observer, name)

    def before_write(self) -> None:
        self._check()
        self._observer.before_write()

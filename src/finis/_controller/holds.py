"""`ctx.hold`: a finalizer on another object, for as long as any of ours has a use for it.

Each holder records what it holds in an annotation of its own, before the finalizer goes on. A
second Loop takes the finalizer off once no holder has that record, so it needs no word from the
last holder, which may have been removed by force or while we were down.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import msgspec

from finis._base.errors import Blocked, InputError, Wait
from finis._base.kind import Kind
from finis._base.objects import Object, Ref
from finis._controller.needs import Record
from finis._controller.rules.records import read_record
from finis._controller.subject import Gone, Overtaken, Subject
from finis._kube.api import Api
from finis._kube.concurrency import Batched
from finis._kube.finalizers import add_finalizers, remove_finalizers
from finis._loop.context import LoopContext
from finis._loop.key import Key
from finis._loop.loop import Loop
from finis.names import HOLD_FINALIZER, HOLDS_ANNOTATION

if TYPE_CHECKING:
    from finis._controller.engine import Engine


class Holds:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._finalizer = HOLD_FINALIZER + engine.name
        self._annotation = HOLDS_ANNOTATION + engine.name
        self._ctx: LoopContext | None = None
        self._by_holder: dict[str, dict[str, Key]] = {}
        self._holders: Counter[str] = Counter()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._held_on_server = Batched(self._list_held)

    def loop(self) -> Loop:
        controller = self._engine.controller

        def remember(ctx: LoopContext) -> contextlib.nullcontext[None]:
            self._ctx = ctx
            return contextlib.nullcontext()

        return Loop(
            f"{controller.name}-holds",
            controller.reads,
            self._let_go,
            metadata_only=True,
            wakes=lambda change: self._finalizer in change.object.finalizers,
            lifespan=remember,
            # Any shard may have had the last holder.
            sharding="none",
            rules=[{"kind": kind, "verbs": ["patch"]} for kind in controller.reads],
        )

    def note(self, holder: Object, *, gone: bool = False) -> None:
        """Take a holder's latest state, and look again at whatever it has stopped holding."""
        after = {} if gone else self._held_by(holder)
        before = self._by_holder.pop(holder.uid, {})
        if after:
            self._by_holder[holder.uid] = after
        self._holders.update(after.keys() - before.keys())
        for uid in before.keys() - after.keys():
            self._holders[uid] -= 1
            if not self._holders[uid]:
                del self._holders[uid]
                self._look_again(before[uid])

    async def take(self, holder: Subject, target: Object) -> None:
        entry = list(target.ref[:4])
        await holder.record(Record(self._annotation, lambda held: {**held, target.uid: entry}))
        ours = self._engine.ctx.cache(holder.obj.kind)
        stored = ours.get(holder.obj.name, namespace=holder.obj.namespace)
        if not (isinstance(holder, Overtaken) or (stored and stored.uid == holder.obj.uid)):
            # It went during the pass, so no further event would end a hold counted now.
            raise Gone
        self.note(holder.obj)
        async with self._lock(target):
            # Looked up after the record and under the lock: a release may have been under way.
            cache = self._engine.ctx.cache(self._engine.metadata_watches[target.kind])
            cached = cache.get(target.name, namespace=target.namespace)
            current = cached if cached and cached.uid == target.uid else target
            await add_finalizers(_without_bodies(self._engine.api), current, [self._finalizer])

    async def keep_only(self, holder: Subject, uids: set[str]) -> None:
        if self._annotation in holder.obj.annotations:
            await holder.record(
                Record(self._annotation, lambda held: {u: held[u] for u in held if u in uids})
            )

    def _look_again(self, held: Key) -> None:
        # An earlier release of the controller may have read another version, or other kinds.
        for kind in self._engine.controller.reads:
            if self._ctx and (kind.group, kind.kind) == (held.kind.group, held.kind.kind):
                self._ctx.enqueue(held._replace(kind=kind))

    async def _let_go(self, key: Key, ctx: LoopContext) -> None:
        target = ctx.cache(key.kind).get(key.name, namespace=key.namespace)
        if target is None or self._finalizer not in target.finalizers:
            return
        if not self._engine.synced:
            raise Wait("the holders have not been listed yet", seconds=1)
        if target.uid in self._holders or target.uid in await self._held_on_server():
            return
        async with self._lock(target):
            if target.uid not in self._holders:
                await remove_finalizers(_without_bodies(ctx.kube._api), target, [self._finalizer])

    async def _list_held(self) -> set[str]:
        held, engine = set[str](), self._engine
        if resource := await engine.served(engine.controller.kind):
            async for page in engine.api.pages(resource, engine.ctx.namespace, metadata_only=True):
                held.update(uid for obj in page.objects for uid in self._held_by(obj))
        return held

    def _held_by(self, holder: Object) -> dict[str, Key]:
        if self._annotation not in holder.annotations:
            return {}
        if holder.deleting and self._engine.finalizers.isdisjoint(holder.finalizers):
            return {}
        try:
            record = read_record(holder, self._annotation)
            refs = msgspec.convert(record, dict[str, Ref])
            return {
                u: Key(Kind(r.api_version, r.kind), r.namespace, r.name) for u, r in refs.items()
            }
        except (Blocked, InputError, msgspec.ValidationError):
            # Damaged by hand. The holder's own pass says so; meanwhile, keep what we knew of.
            return self._by_holder.get(holder.uid, {})

    def _lock(self, target: Object) -> asyncio.Lock:
        return self._locks.setdefault(target.uid, asyncio.Lock())


def _without_bodies(api: Api) -> Api:
    """What is held is often a credential, which a controller that runs Jobs must never receive."""
    return replace(api, metadata_replies=True)

"""A sweep as a controller."""

from __future__ import annotations

import logging
import uuid
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import finis
from finis.controllers.sweep import _owners
from finis.controllers.sweep._batch import Batched
from finis.controllers.sweep._cluster import identify
from finis.controllers.sweep._journal import Journal, Location
from finis.controllers.sweep._remover import Remover
from finis.controllers.sweep._rule import Sweep, protection, read_in_use, stale
from finis.kinds import CustomResourceDefinition, Event

_log = logging.getLogger("finis")

# Two keys that stand for chores, not for objects.
_CHORE = finis.Kind(f"{finis.names.PREFIX}/v1", "Sweep")
_KINDS = finis.Key(_CHORE, None, "kinds")
_IN_USE = finis.Key(_CHORE, None, "in-use")
# No watch tells of an aggregated API's kinds, or of an `in_use` that declares no `reads`.
_CHORE_SECONDS = 30
# Discovery lags a moment behind a CRD.
_SETTLE_SECONDS = 2


def loop(
    sweep: Sweep,
    *,
    journal: Location | None = None,
    dry_run: bool = False,
    name: str = "finis-sweep",
) -> finis.Loop:
    """A `Loop` that keeps sweeping, and caches metadata only. With `dry_run` it only logs."""
    running: dict[finis.LoopContext, _Running] = {}

    @asynccontextmanager
    async def lifespan(ctx: finis.LoopContext) -> AsyncIterator[None]:
        with nullcontext() if dry_run else Journal(journal, await identify(ctx.kube)) as opened:
            if opened:
                _log.info("%s: the journal is %s", name, opened.path)
            running[ctx] = _Running(sweep, ctx, Remover(ctx.kube, sweep, opened), dry_run)
            try:
                running[ctx].start()
                yield
            finally:
                del running[ctx]

    async def handle(key: finis.Key, ctx: finis.LoopContext) -> float | None:
        return await running[ctx].handle(key)

    return finis.Loop(
        name,
        sweep.kinds or (),
        handle,
        watches=[
            finis.Watch(
                kind, lambda change, ctx: [_IN_USE], metadata_only=True, all_namespaces=True
            )
            for kind in sweep.reads
        ],
        metadata_only=True,
        selector=sweep.selector,
        wakes=lambda change: _concerns(sweep, change),
        # A dry run is no copy of anything, and must not keep a real sweep standing by.
        identity=f"dry run {uuid.uuid4()}" if dry_run else None,
        lifespan=lifespan,
        rules=_rules(sweep),
        # A chore must run in every process.
        sharding="none" if sweep.kinds is None or sweep.in_use else "cache",
    )


@dataclass
class _Running:
    sweep: Sweep
    ctx: finis.LoopContext
    remover: Remover
    dry_run: bool
    # Where no kinds are named: a watch for each that is served.
    watches: dict[finis.Kind, finis.Watch] = field(default_factory=dict)
    # The last list of names in use. It only ever spares: a removal reads the list anew.
    in_use: frozenset[str] = frozenset()
    # Objects that hold a selected finalizer, and so want another look when that list shrinks.
    holders: dict[finis.Key, finis.Object] = field(default_factory=dict)
    crd_changed: bool = False
    # Finding an owner reads much of the cluster, so the passes under way share one look.
    asked: dict[finis.Key, list[_owners.Pair]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._live_owners = Batched(self._find_live_owners)

    async def _find_live_owners(self) -> dict[tuple[str, str], str]:
        pairs = [pair for pairs in self.asked.values() for pair in pairs]
        kube = self.ctx.kube
        ending = await _owners.ending(kube, [obj for obj, _ in pairs])
        return await _owners.alive(kube, [(obj, name) for obj, name in pairs if obj.uid in ending])

    async def _awaited(
        self, key: finis.Key, obj: finis.Object, names: Sequence[str]
    ) -> dict[str, str]:
        """The finalizers whose cleanup is due and whose owner runs, and what shows that."""
        if self.sweep.unsafe:
            return {}
        self.asked[key] = [(obj, name) for name in names]
        try:
            signs = await self._live_owners()
        finally:
            del self.asked[key]
        return {name: signs[obj.uid, name] for name in names if (obj.uid, name) in signs}

    def start(self) -> None:
        if self.sweep.in_use:
            self.ctx.enqueue(_IN_USE)
        if self.sweep.kinds is None:
            self.ctx.enqueue(_KINDS)
            self.ctx.watch(finis.Watch(CustomResourceDefinition, self._on_crd, metadata_only=True))

    async def handle(self, key: finis.Key) -> float | None:
        if key == _KINDS:
            return await self._follow_kinds()
        if key == _IN_USE:
            self.in_use = await read_in_use(self.sweep, self.ctx.kube) or frozenset()
            for holder, obj in self.holders.items():
                if not self.in_use.issuperset(stale(self.sweep, obj)):
                    self.ctx.enqueue(holder)
            return None if self.sweep.reads else _CHORE_SECONDS
        await self._sweep(key)
        return None

    async def _sweep(self, key: finis.Key) -> None:
        obj = None
        if self.sweep.kinds is not None or key.kind in self.watches:
            cache = self.ctx.cache(self.watches.get(key.kind, key.kind))
            obj = cache.get(key.name, namespace=key.namespace)
        before = self.holders.pop(key, None)
        if before and not (obj and obj.uid == before.uid):
            self.remover.forget(before)
        if obj is None or not (names := stale(self.sweep, obj)):
            return
        if reason := protection(self.sweep, names):
            _log.warning("%s: %s", obj, reason)
        names = tuple(
            name for name in names if name not in self.in_use and not protection(self.sweep, [name])
        )
        self.holders[key] = obj
        if not names or not (whole := await self.remover.read(obj)):
            return
        awaited = await self._awaited(key, whole, names)
        names = tuple(name for name in names if name not in awaited)
        # A deletion that begins now would make a cleanup due that was not asked about.
        undoable = not (whole.deleting or self.sweep.unsafe)
        try:
            removed = await self.remover.remove(whole, names, undoable=undoable)
        except finis.Refused as refusal:
            _log.warning("%s: %s", obj, refusal)
            return
        if removed:
            verb = "would remove" if self.dry_run else "removed"
            _log.info("%s: %s %s", obj, verb, ", ".join(removed))
        if not self.dry_run and removed == stale(self.sweep, obj):
            del self.holders[key]
        if awaited:
            _log.warning("%s: left to its controller: %s", obj, "; ".join(awaited.values()))
            raise finis.Wait("its controller is alive", _CHORE_SECONDS)

    async def _follow_kinds(self) -> float:
        unsettled, self.crd_changed = self.crd_changed, False
        served, unseen = await self.ctx.kube.resources()
        kinds = {
            resource.kind
            for resource in served
            if {"list", "watch", "patch"} <= resource.verbs
            and (resource.namespaced or self.ctx.namespace is None)
            and resource.name != "events.events.k8s.io"  # The core group's, a second time.
        }
        for kind in kinds - self.watches.keys():
            self.watches[kind] = finis.Watch(
                kind, self._on_change, selector=self.sweep.selector, metadata_only=True
            )
            self.ctx.watch(self.watches[kind])
        for kind in self.watches.keys() - kinds:
            self.ctx.unwatch(self.watches.pop(kind))
        for entry in unseen:
            _log.warning("cannot sweep %s: %s", entry.resource, entry.reason)
        return _SETTLE_SECONDS if unsettled else _CHORE_SECONDS

    def _on_change(self, change: finis.Change, ctx: finis.LoopContext) -> Iterable[finis.Key]:
        return [finis.Key.of(change.object)] if _concerns(self.sweep, change) else []

    def _on_crd(self, change: finis.Change, ctx: finis.LoopContext) -> Iterable[finis.Key]:
        self.crd_changed = True
        return [_KINDS]


def _concerns(sweep: Sweep, change: finis.Change) -> bool:
    return any(obj and stale(sweep, obj) for obj in (change.object, change.old))


def _rules(sweep: Sweep) -> list[dict[str, Any]]:
    events = {"kind": Event, "verbs": ["create"]}
    if sweep.kinds is None:
        verbs = ["get", "list", "watch", "patch"]
        return [{"apiGroups": ["*"], "resources": ["*"], "verbs": verbs}, events]
    return [
        *({"kind": kind, "verbs": ["get", "patch"]} for kind in sweep.kinds),
        events,
        *_owners.RULES,
    ]

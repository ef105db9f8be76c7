"""One running controller: its Loop, what wakes a parent, and what becomes of a failed pass."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager

import finis
from finis.controllers.metacontroller._definition import Definition
from finis.controllers.metacontroller._events import Recorder
from finis.controllers.metacontroller._index import Index
from finis.controllers.metacontroller._ownership import DECORATOR_ANNOTATION
from finis.controllers.metacontroller._pass import Memory, ParentPass, Shared
from finis.controllers.metacontroller._related import Related
from finis.controllers.metacontroller._revisions import KnownPaths
from finis.controllers.metacontroller._rollout import ChildId
from finis.controllers.metacontroller._settings import COMPONENT, Settings
from finis.controllers.metacontroller._spec import REVISION
from finis.controllers.metacontroller._webhook import Throttled, Webhook, open_session

_log = logging.getLogger("finis")
# Losing this many races in a row is no longer bad luck.
_QUIET_RACES = 10
_ERRORS_NAMED = 5


class Instance:
    """`on_released` is told when a parent that the controller waits for no longer needs us."""

    def __init__(
        self,
        controller: finis.Object,
        definition: Definition,
        hooks: Mapping[str, Webhook],
        settings: Settings,
        recorder: Recorder,
        known_paths: KnownPaths,
        on_released: Callable[[], None],
    ) -> None:
        self.controller = controller
        self.definition = definition
        self._hooks = hooks
        self._settings = settings
        self._recorder = recorder
        self._known_paths = known_paths
        self._on_released = on_released
        self._shared: Shared | None = None
        self._memories: dict[finis.Key, Memory] = {}
        # Who may adopt an orphan or wait for a name. A pass under way has yet to be filed.
        self._adopters: Index[finis.Key] = Index()
        self._waiters: Index[finis.Key] = Index()
        self._passing: set[finis.Key] = set()
        # Under `-n`, the children of a cluster-scoped parent may still be anywhere.
        self._everywhere = not all(p.resource.namespaced for p in definition.parents.values())
        # Optional, so that parents can be finalized after a child's CRD has gone.
        kinds = [finis.optional(kind) for kind in definition.children]
        kinds += [REVISION] if definition.rolls else []
        self.loop = finis.Loop(
            # A name may be longer than a Loop's; the UID keeps those apart.
            f"{controller.kind.kind.lower()}/{controller.name[:64]}"
            + (f"-{controller.uid}" if len(controller.name) > 64 else ""),
            list(definition.parents),
            self._handle,
            watches=[finis.Watch(k, self._owners, all_namespaces=self._everywhere) for k in kinds],
            wakes=self._wakes,
            lifespan=self._lifespan,
            cleanup=finis.Cleanup([definition.finalizer], self._finalize_vanished)
            if "finalize" in hooks
            else None,
            field_manager=COMPONENT,
            backoff=(0.005, 1000),
            # Each call and request has a time limit of its own, and a hook's may be any length.
            timeout=None,
        )

    def unlisted(self) -> list[finis.Error | None]:
        """An entry for each cache that has yet to fill: what is in its way, if anything is."""
        if self._shared is None:
            return [None]
        kinds = (*self.loop.kinds, *(watch.kind for watch in self.loop.watches))
        caches = [self._shared.ctx.cache(kind) for kind in kinds]
        return [cache.trouble for cache in caches if not cache.ready]

    @asynccontextmanager
    async def _lifespan(self, ctx: finis.LoopContext) -> AsyncIterator[None]:
        customize = self._hooks.get("customize")
        confined = customize is None or customize.version == "v1"
        related = Related(ctx, confined=confined, all_namespaces=self._everywhere or not confined)
        async with open_session() as session:
            self._shared = Shared(
                self.controller,
                self.definition,
                self._hooks,
                self._settings,
                ctx,
                session,
                related,
                self._known_paths,
            )
            yield

    async def _handle(self, key: finis.Key, ctx: finis.LoopContext) -> float | None:
        assert self._shared
        self._shared.controller = self.controller
        parent = ctx.cache(key.kind).get(key.name, namespace=key.namespace)
        if parent and not self.definition.concerns(parent):
            parent = None
        memory = self._memories.get(key)
        if memory and not (parent and parent.uid == memory.uid):
            self._forget(key)
        if parent is None:
            return None
        memory = self._memories.setdefault(key, Memory(parent.uid))
        if memory.resync_at <= time.monotonic():
            memory.resync_at = math.inf
        work = ParentPass(self._shared, parent, memory)
        errors: list[Exception] = []
        self._passing.add(key)
        try:
            await work.run()
        except Throttled as throttled:
            if throttled.seconds is None:
                raise
            return throttled.seconds
        except finis.Wait:
            if why := work.outcome.delayed:
                await self._recorder.record(ctx.kube, parent, "Delayed", why, warning=False)
            raise
        except Exception as error:
            errors.append(error)
        finally:
            self._passing.remove(key)
            self._waiters.by_name(key, ((child.namespace, child.name) for child in memory.taken))
            if memory.selector is not None:
                self._adopters.by_labels(key, key.namespace, memory.selector)
        for reason, message in work.outcome.warnings:
            if await self._recorder.record(ctx.kube, parent, reason, message, warning=True):
                _log.warning("%s: %s", parent, message)
        # A Loop is not woken by its own writes, but a hook has to see them.
        after = 0 if work.outcome.changed else self._until_resync(memory)
        errors = [*work.outcome.errors, *errors]
        if any(isinstance(error, finis.NotServed) for error in errors):
            # No watch tells of a CRD that is missing, and the back-off grows to many minutes.
            after = min(after, self._settings.discovery_interval)
        if errors:
            if after < math.inf:
                ctx.enqueue(key, after)
            raise await self._report(ctx, parent, memory, errors)
        memory.races = 0
        return max(after, 0) if after < math.inf else None

    async def _finalize_vanished(
        self, parent: finis.Object, ctx: finis.LoopContext
    ) -> float | None:
        assert self._shared
        # Among the memories, so that whatever the calls leave behind is forgotten with the parent.
        memory = self._memories.setdefault(finis.Key.of(parent), Memory(parent.uid))
        return None if await ParentPass(self._shared, parent, memory).finalize_vanished() else 1

    async def _report(
        self, ctx: finis.LoopContext, parent: finis.Object, memory: Memory, errors: list[Exception]
    ) -> Exception:
        """Record a failed pass on its parent, and return the error that stands for it."""
        faults = [e for e in errors if not isinstance(e, finis.Conflict | finis.NotFound)]
        memory.races = 0 if faults else memory.races + 1
        if not faults and memory.races < _QUIET_RACES:
            return finis.Conflict(f"sync {parent}", code=409, message=str(errors[0]))
        faults = list({str(fault): fault for fault in faults or errors}.values())
        named, more = faults[:_ERRORS_NAMED], len(faults) - _ERRORS_NAMED
        rest = f"; and {more} more" if more > 0 else ""
        message = f"Sync error: {self.controller}: {'; '.join(map(_for_tenants, named))}{rest}"
        await self._recorder.record(ctx.kube, parent, "SyncError", message, warning=True)
        said = "; ".join(map(str, named)) + rest
        return next((f for f in faults if not isinstance(f, finis.Error)), finis.Error(said))

    def _until_resync(self, memory: Memory) -> float:
        period = self.definition.spec.resync_period_seconds
        return min(
            self._settings.resync_interval,
            math.inf if period is None else max(period, 1),
            memory.resync_at - time.monotonic(),
        )

    def _forget(self, key: finis.Key) -> None:
        assert self._shared
        memory = self._memories.pop(key)
        self._adopters.remove(key)
        self._waiters.remove(key)
        self._shared.related.forget(key)
        for hook in self._hooks.values():
            hook.forget(memory.uid)

    def _wakes(self, change: finis.Change) -> bool:
        old, new = change.old, change.object
        ours = self.definition.finalizer
        released = change.type == "DELETED" or (old and ours not in new.finalizers)
        if (
            released
            and self.definition.parents[new.kind].closed
            and ours in (old or new).finalizers
        ):
            self._on_released()
        if change.type != "MODIFIED" or old is None:
            return True
        # Whatever is ignored, our own finalizer is not: its coming and going decides the scope.
        moved = (ours in old.finalizers) != (ours in new.finalizers)
        return moved or self.definition.parents[new.kind].notices(old, new)

    def _owners(self, change: finis.Change, ctx: finis.LoopContext) -> Iterator[finis.Key]:
        """The parents that a child has or had, that might adopt it, or that want its name."""
        for state in filter(None, (change.object, change.old)):
            yield from self._controlling(state, ctx)
        obj, gone = change.object, change.type == "DELETED"
        adoptable = self.definition.composite and not (gone or obj.controller or obj.deleting)
        if not (adoptable or gone):
            return
        child, labels = ChildId.of(obj), obj.labels
        for key in (self._waiters if gone else self._adopters).candidates(obj) | self._passing:
            memory = self._memories[key]
            if gone:
                wakes = child in memory.taken
            else:
                near = key.namespace in (None, child.namespace)
                wakes = near and memory.selector is not None and memory.selector.matches(labels)
            if wakes:
                yield key

    def _controlling(self, obj: finis.Object, ctx: finis.LoopContext) -> Iterator[finis.Key]:
        owner, decorator = obj.controller, obj.annotations.get(DECORATOR_ANNOTATION)
        if owner and (self.definition.composite or decorator == self.controller.name):
            for kind in self.definition.parents:
                parent = ctx.cache(kind).get(owner.name, namespace=obj.namespace)
                if parent and parent.uid == owner.uid:
                    yield finis.Key.of(parent)


def _for_tenants(fault: Exception) -> str:
    """They read the Event, and a text that is not ours may quote a child's password."""
    if isinstance(fault, finis.ApiError):
        return fault.redacted
    return str(fault) if isinstance(fault, finis.Error) else type(fault).__name__

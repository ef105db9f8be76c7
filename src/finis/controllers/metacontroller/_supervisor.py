"""The Loop over controller objects, which starts and stops a Loop for each of them."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import finis
from finis.controllers.metacontroller import _hold, _spec
from finis.controllers.metacontroller._definition import (
    Definition,
    NoStatusSubresource,
    define,
    webhooks,
)
from finis.controllers.metacontroller._events import Recorder
from finis.controllers.metacontroller._instance import Instance
from finis.controllers.metacontroller._revisions import KnownPaths
from finis.controllers.metacontroller._settings import COMPONENT, Settings
from finis.controllers.metacontroller._webhook import Webhook

_log = logging.getLogger("finis")
_FIRST_DELAY = 0.05


def metacontroller(
    *,
    selector: str = "",
    server_side_apply: bool = False,
    apply_manager: str = COMPONENT,
    discovery_interval: float = 30,
    resync_interval: float | None = 1800,
    events_per_second: float = 1 / 300,
    events_burst: int = 25,
) -> finis.Loop:
    """A Loop that runs every DecoratorController and CompositeController that `selector` matches.

    With `server_side_apply`, children are applied as the field manager `apply_manager` rather than
    merged. A controller that cannot start is tried again at least every `discovery_interval`
    seconds, and every parent is synced at least every `resync_interval` seconds (None: never).
    One object gets `events_burst` Events at once, and then `events_per_second`.

    Raises `InputError` for a malformed selector, or an interval that is not above 0.

        finis.run(metacontroller(selector="team=storage"))
    """
    if not (discovery_interval > 0 and (resync_interval is None or resync_interval > 0)):
        raise finis.InputError("discovery_interval and resync_interval must be more than 0 seconds")
    settings = Settings(
        server_side_apply=server_side_apply,
        apply_manager=apply_manager,
        discovery_interval=discovery_interval,
        resync_interval=resync_interval or math.inf,
    )
    return finis.Loop(
        COMPONENT,
        [finis.optional(_spec.COMPOSITE), finis.optional(_spec.DECORATOR)],
        _Supervisor(settings, Recorder(events_per_second, events_burst)).handle,
        selector=selector,
        # A controller object may name any kind, and hooks hand out roles.
        rules=[{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}],
        # For the record that the controllers' Loops share. A controller object needs none: if it
        # vanishes, its parents keep their finalizers and wait.
        cleanup=finis.Cleanup((), _nothing),
        backoff=(_FIRST_DELAY, discovery_interval),
        # Releasing parents takes as long as they are many.
        timeout=None,
    )


async def _nothing(controller: finis.Object, ctx: finis.LoopContext) -> None:
    pass


@dataclass
class _Running:
    instance: Instance
    announced: bool = False


class _Supervisor:
    def __init__(self, settings: Settings, recorder: Recorder) -> None:
        self._settings = settings
        self._recorder = recorder
        self._running: dict[finis.Key, _Running] = {}
        self._hooks: dict[finis.Key, tuple[_spec.Spec, dict[str, Webhook]]] = {}
        self._definitions: dict[finis.Key, Definition] = {}
        self._delays: dict[finis.Key, float] = {}
        self._known_paths: KnownPaths = {}
        self._awaited: dict[finis.Key, int] = {}
        self._told_of_role = False
        self._discovered = time.monotonic()

    async def handle(self, key: finis.Key, ctx: finis.LoopContext) -> float | None:
        controller = ctx.cache(key.kind).get(key.name)
        running = self._running.get(key)
        # First, so that no pass under the old spec adds a finalizer behind our back.
        if running and not (controller and _same_orders(running.instance.controller, controller)):
            await self._stop(key, ctx)
        delay = self._delays.pop(key, _FIRST_DELAY)
        if controller is None:
            self._hooks.pop(key, None)
            self._definitions.pop(key, None)
            self._awaited.pop(key, None)
            return None
        try:
            spec = _spec.spec_of(controller)
        except finis.InputError as error:
            await self._say(ctx, controller, "CreateError", f"Cannot start: {error}", warning=True)
            return None

        shares: dict[str, _hold.Outstanding] = {}
        for namespace in ctx.namespaces or [None]:
            name = _hold.hold_name(namespace)
            leaving = _hold.types_to_leave(controller, spec, name)
            shares[name] = await _hold.leave(ctx.kube, controller, spec, leaving, namespace)
        outstanding = _hold.Outstanding.of(shares.values())
        self._awaited[key] = len(outstanding.parents)
        finished = _spec.is_closing(controller, spec) and not outstanding.resources
        if finished:
            await self._stop(key, ctx)
        stored = controller
        for name, share in shares.items():
            held = _hold.types_to_hold(controller, spec) | share.types
            written = await self._store(ctx, stored, name, held)
            if written is None or not _same_orders(written, controller):
                return 0
            stored = written
        if outstanding.types:
            way_out = (
                " Delete them to run their cleanup, or remove spec.hooks.finalize to let them go "
                "without it."
            )
            message = f"Waiting: {outstanding}.{way_out if outstanding.parents else ''}"
            await self._say(ctx, stored, "AwaitingParents", message, warning=True)

        waiting = bool(outstanding.types)
        try:
            if not finished:
                waiting |= not await self._run(key, ctx, stored, spec, outstanding.resources)
        except finis.Error as error:
            reason = "SyncError" if isinstance(error, NoStatusSubresource) else "CreateError"
            started = key in self._running and self._running[key].announced
            message = str(error) if started else f"Cannot start: {error}"
            await self._say(ctx, stored, reason, message, warning=True)
            if isinstance(error, finis.InputError) and not waiting:
                # Only an edit can help, and that wakes us.
                return None
            waiting = True
        if not waiting:
            return self._settings.discovery_interval
        self._delays[key] = min(delay * 1.5, self._settings.discovery_interval)
        return max(delay, min(len(outstanding.parents) / 200, self._settings.discovery_interval))

    async def _store(
        self, ctx: finis.LoopContext, controller: finis.Object, name: str, types: set[str]
    ) -> finis.Object | None:
        """The Go program never writes a controller object, so its role need not allow that."""
        try:
            return await _hold.store(ctx.kube, controller, name, types)
        except finis.Forbidden as error:
            if not types:
                raise
            if not self._told_of_role:
                self._told_of_role = True
                message = (
                    "Controller objects get no finalizer. One that is deleted leaves its own on "
                    f"its parents, which then wait until it is applied again: {error}"
                )
                await self._say(ctx, controller, "NarrowRole", message, warning=True)
            return controller

    async def _run(
        self,
        key: finis.Key,
        ctx: finis.LoopContext,
        controller: finis.Object,
        spec: _spec.Spec,
        awaited: Sequence[finis.Resource],
    ) -> bool:
        """Have the controller running as the cluster now serves its types. True once it works."""
        # Hooks outlive the restart that deletion causes: their Secrets are often gone by then.
        if key not in self._hooks or self._hooks[key][0] != spec:
            self._hooks[key] = spec, webhooks(controller, spec)
        hooks = self._hooks[key][1]
        if time.monotonic() - self._discovered > self._settings.discovery_interval:
            # A miss is always checked with the server, but not a subresource that a CRD has gained.
            self._discovered = time.monotonic()
            await ctx.kube.resources()
        definition = await define(ctx.kube, controller, spec, awaited, self._definitions.get(key))
        self._definitions[key] = definition
        if key in self._running and self._running[key].instance.definition != definition:
            await self._stop(key, ctx)
        if key not in self._running:
            for hook in hooks.values():
                await hook.credentials.get(ctx.kube)
            await self._say(ctx, controller, "Starting")
            await self._warn_of_duplicates(ctx, controller, spec)
            instance = Instance(
                controller,
                definition,
                hooks,
                self._settings,
                self._recorder,
                self._known_paths,
                # Each look lists the parents, so the more there are, the rarer it is.
                on_released=lambda: ctx.enqueue(key, 0.2 + self._awaited.get(key, 0) / 200),
            )
            ctx.start(instance.loop)
            self._running[key] = _Running(instance)
        running = self._running[key]
        running.instance.controller = controller
        unlisted = running.instance.unlisted()
        for trouble in filter(None, unlisted):
            raise finis.Error(str(trouble))
        if not (unlisted or running.announced):
            running.announced = True
            await self._say(ctx, controller, "Started")
        return not unlisted

    async def _stop(self, key: finis.Key, ctx: finis.LoopContext) -> None:
        if running := self._running.pop(key, None):
            self._delays.pop(key, None)
            await self._say(ctx, running.instance.controller, "Stopping")
            await ctx.stop(running.instance.loop)
            await self._say(ctx, running.instance.controller, "Stopped")

    async def _warn_of_duplicates(
        self, ctx: finis.LoopContext, controller: finis.Object, spec: _spec.Spec
    ) -> None:
        for type_name, count in Counter(rule.type_name for rule in spec.parent_rules).items():
            if count > 1:
                message = f"spec.resources has {count} rules for {type_name}; only the last counts"
                await self._say(ctx, controller, "DuplicateResource", message, warning=True)

    async def _say(
        self,
        ctx: finis.LoopContext,
        controller: finis.Object,
        reason: str,
        message: str = "",
        *,
        warning: bool = False,
    ) -> None:
        message = message or f"{reason} {controller}, generation {controller.generation}"
        news = await self._recorder.record(ctx.kube, controller, reason, message, warning=warning)
        if news and warning:
            _log.warning("%s: %s", controller, message)


def _same_orders(one: finis.Object, other: finis.Object) -> bool:
    return (one.uid, one.deleting, one.spec) == (other.uid, other.deleting, other.spec)

"""Making a parent's children what its hook asked for."""

from __future__ import annotations

from collections.abc import Awaitable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import finis
from finis.controllers.metacontroller import _record
from finis.controllers.metacontroller._definition import Definition
from finis.controllers.metacontroller._gojson import Json, fingerprint, same
from finis.controllers.metacontroller._ownership import (
    DECORATOR_ANNOTATION,
    owner_reference,
    within_reach,
)
from finis.controllers.metacontroller._rollout import ChildId
from finis.controllers.metacontroller._settings import Settings

Desired = Mapping[ChildId, Json]
Observed = Mapping[ChildId, finis.Object]


@dataclass
class Outcome:
    #: Something was written that the hook has yet to see.
    changed: bool = False
    errors: list[finis.Error] = field(default_factory=list)
    delete_failed: bool = False
    #: An Event's reason and message.
    warnings: list[tuple[str, str]] = field(default_factory=list)


@dataclass
class Children:
    """One pass's work on the children of one parent."""

    ctx: finis.LoopContext
    definition: Definition
    settings: Settings
    parent: finis.Object
    observed: Observed
    outcome: Outcome
    #: Kept between passes. For each child, the live and the desired state that the server last
    #: found equal, though they may not look it: it drops `[]`, rewrites `1000m`, hides stringData.
    settled: dict[ChildId, bytes]
    #: Kept between passes. Wanted names that belong to others.
    taken: set[ChildId]

    async def reconcile(self, desired: Desired) -> None:
        """Deletes come first. One failure does not stop the rest."""
        self.taken.intersection_update(desired)
        for gone in self.settled.keys() - self.observed.keys():
            del self.settled[gone]
        for child, live in self.observed.items():
            unwanted = child not in desired and not live.deleting
            if unwanted and not await self._attempt(self._delete(live)):
                self.outcome.delete_failed = True
        for child, manifest in desired.items():
            await self._attempt(self._ensure(child, manifest))

    async def is_current(self, child: ChildId, manifest: Json) -> bool:
        """Whether a child exists, and would stay as it is if `manifest` were applied."""
        live = self.observed.get(child)
        if live is None or _kind(manifest) != live.kind:
            return False
        try:
            return not await self._differs(child, live, manifest)
        except finis.Invalid:
            return False

    async def _attempt(self, write: Awaitable[None]) -> bool:
        try:
            await write
        except finis.Error as error:
            self.outcome.errors.append(error)
            return False
        return True

    async def _ensure(self, child: ChildId, manifest: Json) -> None:
        declared, live = self.definition.children.get(_kind(manifest)), self.observed.get(child)
        if declared is None or not within_reach(self.parent, child.namespace):
            await self._create_stray(child, manifest, declared=declared is not None)
        elif live is None:
            await self._create_unless_taken(child, manifest)
        elif live.deleting or declared.strategy.method in (None, "OnDelete"):
            return
        elif declared.strategy.method in ("InPlace", "RollingInPlace"):
            await self._update(child, live, manifest)
        elif await self._differs(child, live, manifest):
            await self._delete(live)

    async def _create_unless_taken(self, child: ChildId, manifest: Json) -> None:
        if self.ctx.cache(_kind(manifest)).get(child.name, namespace=child.namespace):
            self.taken.add(child)
            message = f"{child} exists and is not a child of this object, so it is left alone"
            self.outcome.warnings.append(("ChildNotOwned", message))
        else:
            self.taken.discard(child)
            self._settle(child, await self._create(manifest), manifest)
            self.outcome.changed = True

    async def _create_stray(self, child: ChildId, manifest: Json, *, declared: bool) -> None:
        """As the Go program does, though no later pass can see it."""
        reachable = within_reach(self.parent, child.namespace)
        why = (
            "it lies outside this object's namespace"
            if declared
            else f"the controller does not declare {_kind(manifest)}"
        )
        message = f"{child} is created, but never updated, deleted or shown to the hook: {why}"
        self.outcome.warnings.append(("ChildNotWatched", message))
        with suppress(finis.Conflict):
            await self._create(manifest)
            # The garbage collector deletes what has its owner in another namespace. Another pass
            # would create it again, and so on for ever.
            self.outcome.changed |= reachable

    async def _create(self, manifest: Json) -> finis.Object:
        resource = await self.ctx.kube.resource(_kind(manifest))
        if resource.namespaced and not manifest["metadata"].get("namespace"):
            raise finis.InputError(
                f"{manifest['kind']} {manifest['metadata']['name']} needs a metadata.namespace, "
                "since its parent has none"
            )
        try:
            if self.settings.server_side_apply:
                # With this version, an apply creates what is absent and conflicts with a stranger.
                return await self._apply(manifest, {"resourceVersion": "1"})
            owner = owner_reference(self.parent)
            return await self.ctx.kube.create(_record.creation(manifest, owner))
        except finis.NotFound as error:
            # No race to retry in silence: its namespace does not exist.
            raise finis.Error(str(error)) from None

    async def _update(self, child: ChildId, live: finis.Object, manifest: Json) -> None:
        if self._is_settled(child, live, manifest):
            return
        kube, stored = self.ctx.kube, live
        if self.settings.server_side_apply:
            if _record.RECORD in live.annotations:
                removal = {"annotations": {_record.RECORD: None}, **_guard(live)}
                stored = await kube.patch(live, {"metadata": removal})
            stored = await self._apply(manifest, _guard(stored))
        elif update := _record.update(live.to_dict(), manifest, owner_reference(self.parent)):
            stored = await kube.replace(update.manifest)
        self._settle(child, stored, manifest)
        self.outcome.changed |= stored.resource_version != live.resource_version

    async def _differs(self, child: ChildId, live: finis.Object, manifest: Json) -> bool:
        if self._is_settled(child, live, manifest):
            return False
        body, trial = live.to_dict(), None
        if self.settings.server_side_apply:
            trial = await self._apply(manifest, _guard(live), dry_run=True)
        elif update := _record.update(body, manifest, owner_reference(self.parent)):
            if update.record_changed:
                return True
            try:
                trial = await self.ctx.kube.replace(update.manifest, dry_run=True)
            except finis.Invalid:
                # An immutable field has to change, which is what Recreate is for.
                return True
        if trial and not same(_record.content(trial.to_dict()), _record.content(body)):
            return True
        self._settle(child, live, manifest)
        return False

    async def _apply(self, manifest: Json, guard: Json, *, dry_run: bool = False) -> finis.Object:
        owned = _record.with_owner(_record.content(manifest), owner_reference(self.parent))
        return await self.ctx.kube.apply(
            _record.with_metadata(owned, **guard),
            field_manager=self.settings.apply_manager,
            force=True,
            dry_run=dry_run,
        )

    async def _delete(self, live: finis.Object) -> None:
        kube = self.ctx.kube
        try:
            # It may have been orphaned or taken over since the hook saw it.
            await kube.delete(live, if_unchanged=True)
        except finis.Conflict:
            # Not always another pass: a busy child would outrun a slow hook for ever.
            if fresh := await kube.refresh(live):
                if _ties(fresh) != _ties(live):
                    raise
                await kube.delete(fresh, if_unchanged=True)
        self.outcome.changed = True

    def _is_settled(self, child: ChildId, live: finis.Object, manifest: Json) -> bool:
        known = self.settled.get(child) == _state(live, manifest)
        return known or _record.is_echo(live.to_dict(), manifest)

    def _settle(self, child: ChildId, live: finis.Object, manifest: Json) -> None:
        self.settled[child] = _state(live, manifest)


def _kind(manifest: Json) -> finis.Kind:
    return finis.Kind(manifest["apiVersion"], manifest["kind"])


def _ties(live: finis.Object) -> object:
    """All that decides whose child an object is."""
    return live.controller, live.labels, live.annotations.get(DECORATOR_ANNOTATION)


def _guard(live: finis.Object) -> dict[str, str]:
    return {"uid": live.uid, "resourceVersion": live.resource_version}


def _state(live: finis.Object, manifest: Json) -> bytes:
    states = map(_record.without_server_fields, (live.to_dict(), manifest))
    return fingerprint(live.uid, *states)

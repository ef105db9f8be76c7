"""Making a parent's children what its hook asked for."""

from __future__ import annotations

from collections.abc import Awaitable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import finis
from finis.controllers.metacontroller import _managed_fields, _record
from finis.controllers.metacontroller._definition import Definition
from finis.controllers.metacontroller._gojson import Json, fingerprint, same
from finis.controllers.metacontroller._merge import by_key
from finis.controllers.metacontroller._ownership import (
    DECORATOR_ANNOTATION,
    within_reach,
)
from finis.controllers.metacontroller._recreate import must_replace
from finis.controllers.metacontroller._rights import reread
from finis.controllers.metacontroller._rollout import ChildId
from finis.controllers.metacontroller._settings import Settings

Desired = Mapping[ChildId, Json]
Observed = Mapping[ChildId, finis.Object]


class Settled(NamedTuple):
    """Fingerprints of a manifest and of a live child that the server found equal to it."""

    uid: str
    desired: bytes
    live: bytes

    @classmethod
    def of(cls, live: finis.Object, manifest: Json) -> Settled:
        states = map(_record.without_server_fields, (manifest, live.to_dict()))
        return cls(live.uid, *map(fingerprint, states))


@dataclass
class Outcome:
    #: Something was written that the hook has yet to see.
    changed: bool = False
    errors: list[finis.Error] = field(default_factory=list)
    delete_failed: bool = False
    #: Why no hook may be called yet.
    delayed: str = ""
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
    #: Kept between passes, so that the server is not asked again about what only looks different.
    settled: dict[ChildId, Settled]
    #: Kept between passes. Wanted names that belong to others.
    taken: set[ChildId]
    #: The reference that its children get. A parent that is gone can own none.
    owner: Json | None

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
        if self._is_settled(child, live, manifest):
            return True
        try:
            if not self.definition.children[live.kind].strategy.in_place:
                return not await self._must_replace(child, live, manifest)
            with suppress(finis.Invalid):
                return not await self._update_differs(live, manifest)
        except finis.Error as error:
            # The pass goes on: a bad revision must not stop the repair of a good one's children.
            self.outcome.errors.append(error)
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
        resource = declared.resource if declared else await self.ctx.kube.resource(_kind(manifest))
        if not resource.namespaced:
            child = child._replace(namespace=None)
        if not within_reach(self.parent, child.namespace):
            self._refuse(child)
        elif resource.namespaced and not child.namespace:
            raise finis.InputError(f"{child} needs a metadata.namespace, since its parent has none")
        elif declared is None:
            await self._create_undeclared(child, manifest)
        elif live is None:
            await self._create_unless_taken(child, manifest)
        elif (
            live.deleting
            or declared.strategy.method in (None, "OnDelete")
            or self._is_settled(child, live, manifest)
        ):
            return
        elif declared.strategy.in_place:
            await self._update(child, live, manifest)
        elif await self._must_replace(child, live, manifest):
            await self._delete(live)

    def _refuse(self, child: ChildId) -> None:
        fate = (
            "in another namespace, the garbage collector would delete it at once"
            if child.namespace
            else "in cluster scope, the garbage collector would never delete it. If it exists "
            "already, it is left alone and will outlive this object"
        )
        message = f"{child} is not created: {fate}. Only a cluster-scoped parent can own it"
        self.outcome.warnings.append(("ChildRefused", message))

    async def _create_unless_taken(self, child: ChildId, manifest: Json) -> None:
        if self.ctx.cache(_kind(manifest)).get(child.name, namespace=child.namespace):
            self.taken.add(child)
            message = f"{child} exists and is not a child of this object, so it is left alone"
            self.outcome.warnings.append(("ChildNotOwned", message))
        else:
            self.taken.discard(child)
            self.settled[child] = Settled.of(await self._create(manifest), manifest)
            self.outcome.changed = True

    async def _create_undeclared(self, child: ChildId, manifest: Json) -> None:
        """As the Go program does, though no later pass can see it."""
        message = (
            f"{child} is created and goes with this object, but is never updated or shown to the "
            f"hook: the controller does not declare {_kind(manifest)}"
        )
        self.outcome.warnings.append(("ChildNotWatched", message))
        with suppress(finis.Conflict):
            await self._create(manifest)

    async def _create(self, manifest: Json) -> finis.Object:
        try:
            # An apply needs a name, so a child with `generateName` starts out with a record.
            if self.settings.server_side_apply and manifest["metadata"].get("name"):
                # With this version, an apply creates what is absent and conflicts with a stranger.
                return await self._apply(manifest, {"resourceVersion": "1"})
            return await self.ctx.kube.create(self._creation(manifest))
        except finis.NotFound as error:
            # No race to retry in silence: its namespace does not exist.
            raise finis.Error(str(error)) from None

    async def _update(self, child: ChildId, live: finis.Object, manifest: Json) -> None:
        stored, body = live, live.to_dict()
        merged = self._merged_in_place(body, manifest)
        if not self.settings.server_side_apply:
            if not same(merged, body):
                stored = await self.ctx.kube.replace(merged)
        elif _needs_merge(body, merged):
            stored = await self._merge_then_apply(live, merged, manifest)
        else:
            stored = await self._apply(_record.with_tolerations(manifest, body), _guard(live))
        self.settled[child] = Settled.of(stored, manifest)
        self.outcome.changed |= stored.resource_version != live.resource_version

    async def _merge_then_apply(
        self, live: finis.Object, merged: Json, manifest: Json
    ) -> finis.Object:
        """The record goes last, so that a process that is stopped half-way starts over."""
        kube, body = self.ctx.kube, live.to_dict()
        if _differ(merged, body):
            live = await kube.patch(live, _overwrite(body, merged))
        live = await self._apply(_record.with_tolerations(manifest, body), _guard(live))
        claims = _managed_fields.without_merges(live.to_dict())
        metadata = {"annotations": {_record.RECORD: None}, "managedFields": claims, **_guard(live)}
        return await kube.patch(live, {"metadata": metadata})

    async def _update_differs(self, live: finis.Object, manifest: Json) -> bool:
        """Whether an update would change the child, by a dry run."""
        body = live.to_dict()
        merged = self._merged_in_place(body, manifest)
        if not _differ(merged, body):
            return False
        if not self.settings.server_side_apply:
            trial = await self.ctx.kube.replace(merged, dry_run=True)
        elif _needs_merge(body, merged):
            trial = await self.ctx.kube.patch(live, _overwrite(body, merged), dry_run=True)
        else:
            manifest = _record.with_tolerations(manifest, body)
            trial = await self._apply(manifest, _guard(live), dry_run=True)
        return _differ(trial.to_dict(), body)

    async def _must_replace(self, child: ChildId, live: finis.Object, manifest: Json) -> bool:
        now, before = Settled.of(live, manifest), self.settled.get(child)
        if update := self._merge(live.to_dict(), manifest):
            changed = update.record_changed if _record.RECORD in live.annotations else None
            if before and before.uid == live.uid:
                changed = changed is not False and before.desired != now.desired
            if await must_replace(
                self.ctx.kube,
                live,
                update.manifest,
                self._creation(manifest),
                hook_changed=changed,
                update_differs=lambda: self._update_differs(live, manifest),
            ):
                return True
        self.settled[child] = now
        return False

    def _creation(self, manifest: Json) -> Json:
        return _record.creation(manifest, self.owner)

    def _merge(self, body: Json, manifest: Json) -> _record.Update | None:
        return _record.update(body, manifest, self.owner, self.settings.apply_manager)

    def _merged_in_place(self, body: Json, manifest: Json) -> Json:
        update = self._merge(body, manifest)
        return _record.with_tolerations(update.manifest, body) if update else body

    async def _apply(self, manifest: Json, guard: Json, *, dry_run: bool = False) -> finis.Object:
        owned = _record.with_owner(_record.as_stored(manifest), self.owner)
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
            if fresh := await reread(kube, live):
                if _ties(fresh) != _ties(live):
                    raise
                await kube.delete(fresh, if_unchanged=True)
        self.outcome.changed = True

    def _is_settled(self, child: ChildId, live: finis.Object, manifest: Json) -> bool:
        known = self.settled.get(child) == Settled.of(live, manifest)
        return known or _record.is_echo(live.to_dict(), manifest)


def _kind(manifest: Json) -> finis.Kind:
    return finis.Kind(manifest["apiVersion"], manifest["kind"])


def _ties(live: finis.Object) -> object:
    """All that decides whose child an object is."""
    return live.controller, live.labels, live.annotations.get(DECORATOR_ANNOTATION)


def _guard(live: finis.Object) -> dict[str, str]:
    return {"uid": live.uid, "resourceVersion": live.resource_version}


def _differ(one: Json, other: Json) -> bool:
    return not same(_record.content(one), _record.content(other))


def _needs_merge(body: Json, merged: Json) -> bool:
    """Whether an apply alone would go wrong: it removes only what an apply has set."""
    if _record.RECORD in (body["metadata"].get("annotations") or {}):
        return True
    merged_before = _managed_fields.has_merged_fields(body) and _differ(merged, body)
    return merged_before or _empties(body, merged)


def _empties(live: object, merged: object) -> bool:
    """Where an apply takes all that a map or a list had, the server leaves null and not `{}`."""
    if isinstance(live, list) and isinstance(merged, list) and (keyed := by_key(live, merged)):
        live, merged = keyed
    if isinstance(live, dict) and isinstance(merged, dict) and merged:
        return any(_empties(live.get(key), value) for key, value in merged.items())
    return bool(live) and merged in ({}, [])


def _overwrite(body: Json, merged: Json) -> list[Json]:
    """An update as a JSON patch, since a role for server-side apply need not allow `update`."""
    path = {field: "/" + field.replace("~", "~0").replace("/", "~1") for field in body | merged}
    steps = [{"op": "add", "path": path[field], "value": merged[field]} for field in merged]
    return steps + [{"op": "remove", "path": path[field]} for field in body if field not in merged]

"""One pass over one parent: its finalizer, its hook, its children and its status."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

import aiohttp

import finis
from finis.controllers.metacontroller import _revisions, _rollout
from finis.controllers.metacontroller._children import Children, Desired, Outcome
from finis.controllers.metacontroller._definition import Definition
from finis.controllers.metacontroller._gojson import Json, fingerprint, same
from finis.controllers.metacontroller._messages import (
    CompositeReply,
    CustomizeReply,
    DecoratorReply,
    R,
    object_map,
)
from finis.controllers.metacontroller._ownership import (
    DECORATOR_ANNOTATION,
    UID_LABEL,
    Claimer,
    child_selector,
    controlled,
)
from finis.controllers.metacontroller._record import with_metadata
from finis.controllers.metacontroller._related import Related
from finis.controllers.metacontroller._rollout import ChildId
from finis.controllers.metacontroller._settings import Settings
from finis.controllers.metacontroller._spec import REVISION, CompositeSpec, LabelSelector
from finis.controllers.metacontroller._webhook import Webhook
from finis.kinds import Secret

_log = logging.getLogger("finis")
_COLLECTORS = {"foregroundDeletion", "orphan"}


@dataclass
class Shared:
    """What all passes of one running controller use."""

    controller: finis.Object
    definition: Definition
    hooks: Mapping[str, Webhook]
    settings: Settings
    ctx: finis.LoopContext
    session: aiohttp.ClientSession
    related: Related


@dataclass(slots=True)
class Memory:
    """What one pass over a parent leaves for the next. Losing it costs a few requests, no more."""

    uid: str
    #: A composite's selector for children, by which an orphan wakes its future parent.
    selector: finis.Selector | None = None
    settled: dict[ChildId, bytes] = field(default_factory=dict)
    taken: set[ChildId] = field(default_factory=set)
    #: The status last sent and what the server kept of it: a schema may prune fields.
    status: bytes = b""
    resync_at: float = math.inf
    races: int = 0


class ParentPass:
    def __init__(self, shared: Shared, parent: finis.Object, memory: Memory) -> None:
        self.outcome = Outcome()
        self._shared = shared
        self._kube = shared.ctx.kube
        self._finalizer = shared.definition.finalizer
        self._type = shared.definition.parents[parent.kind]
        self._parent = parent
        self._memory = memory
        self._observed: dict[finis.Kind, list[finis.Object]] = {}
        self._related: dict[finis.Kind, list[finis.Object]] = {}
        self._hook = "sync"

    async def run(self) -> None:
        """Raises what ends the pass early. Errors that do not are left in `outcome`."""
        if not await self._settle_finalizer():
            return
        parent, hooks = self._parent, self._shared.hooks
        if "finalize" in hooks and (parent.deleting or not self._type.selects(parent)):
            self._hook = "finalize"
        if self._hook not in hooks:
            return
        if spec := self._shared.definition.composite:
            finalized = await self._compose(spec)
        else:
            finalized = await self._decorate()
        # Last, or a delete that failed might never be tried again.
        if finalized and self._finalizer in parent.finalizers and not self.outcome.delete_failed:
            await self._kube.remove_finalizer(self._parent, self._finalizer)

    async def finalize_vanished(self) -> bool:
        """Call finalize for a parent that is gone, and whose children the garbage collector has."""
        self._hook, definition = "finalize", self._shared.definition
        self._observed = {kind: [] for kind in definition.children}
        await self._collect_related()
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        body = with_metadata(self._parent.to_dict(), deletionTimestamp=now)
        reply: CompositeReply | DecoratorReply
        if definition.composite:
            reply = await self._ask(body, CompositeReply)
        else:
            reply = await self._ask(body, DecoratorReply)
        if reply.children and not reply.finalized:
            # It can never have them, so waiting would only keep its name from being used again.
            leak = "%s: possible leak: uid %s is gone, and its finalize hook asks for children"
            _log.warning(leak, self._parent, self._parent.uid)
        return bool(reply.finalized or reply.children)

    async def _settle_finalizer(self) -> bool:
        """Returns whether the parent is still this controller's business."""
        stored: finis.Object | None = self._parent
        if "finalize" not in self._shared.hooks:
            stored = await self._kube.remove_finalizer(self._parent, self._finalizer)
        elif self._type.selects(self._parent):
            stored = await self._kube.add_finalizer(self._parent, self._finalizer)
        if stored is None:
            return False
        self._parent = stored
        return self._type.selects(stored) or self._finalizer in stored.finalizers

    async def _decorate(self) -> bool:
        name = self._shared.controller.name
        for kind in self._shared.definition.children:
            owned = controlled(self._cache(kind), self._parent)
            ours = [obj for obj in owned if obj.annotations.get(DECORATOR_ANNOTATION) == name]
            self._observed[kind] = ours
        await self._collect_related()
        reply = await self._ask(self._parent.to_dict(), DecoratorReply)
        self._resync_after(reply.resync_after_seconds)
        desired = {
            child: _with_entry(manifest, "annotations", DECORATOR_ANNOTATION, name)
            for child, manifest in self._identified(reply.children).items()
        }
        if reply.status is not None:
            await self._write_status(reply.status)
        await self._write_metadata(labels=reply.labels or {}, annotations=reply.annotations or {})
        if self._tends_children():
            await self._children().reconcile(desired)
        return self._hook == "finalize" and bool(reply.finalized)

    async def _compose(self, spec: CompositeSpec) -> bool:
        parent, claimer = self._parent, Claimer(self._kube, self._parent)
        selector = child_selector(parent, generated=spec.generate_selector)
        self._memory.selector = selector.compiled()
        for kind in self._shared.definition.children:
            self._observed[kind] = await claimer.claim(self._cache(kind), selector)
        await self._collect_related()
        children = self._children()
        if self._shared.definition.rolls and self._tends_children():
            reply, desired = await self._roll(spec, claimer, selector, children)
        else:
            reply, desired = await self._ask(parent.to_dict(), CompositeReply), None
        self._resync_after(reply.resync_after_seconds)
        finalized = self._hook == "finalize" and bool(reply.finalized)
        if self._tends_children() and not (finalized and parent.deleting):
            await children.reconcile(self._selected(spec, reply) if desired is None else desired)
        try:
            await self._own_status(
                {**(reply.status or {}), "observedGeneration": parent.generation}
            )
        except finis.Error as error:
            self.outcome.errors.append(error)
            # After a lost race, another pass can still store the final status.
            return finalized and not isinstance(error, finis.Conflict)
        return finalized

    async def _roll(
        self, spec: CompositeSpec, claimer: Claimer, selector: LabelSelector, children: Children
    ) -> tuple[CompositeReply, Desired]:
        """Ask the hook about each revision, save the rollout's next step, and blend the replies."""
        parent, resource, body = self._parent, self._type.resource, self._parent.to_dict()
        paths = spec.parent_resource.revision_history.field_paths or ("spec",)
        selector = _revisions.revision_selector(selector, resource)
        labels = _revisions.labels_for(parent, selector, generated=spec.generate_selector)
        stored = await claimer.claim(self._cache(REVISION), selector)
        revisions = _revisions.load(stored, parent, resource, _rollout.make_patch(body, paths))
        versions = [body, *(_rollout.with_patch(body, old.patch, paths) for old in revisions[1:])]
        replies = [await self._ask(version, CompositeReply) for version in versions]
        desires = [self._selected(spec, reply) for reply in replies]

        desired, types = dict(desires[0]), self._shared.definition.children
        strategies = {(kind.group, kind.kind): type_.strategy for kind, type_ in types.items()}
        wanted = {
            child: strategy
            for child in desired
            if (strategy := strategies.get((child.group, child.kind))) and strategy.rolls
            if child.namespace == parent.namespace
        }
        current = set()
        for child in wanted if len(revisions) > 1 else ():
            if await children.is_current(child, desired[child]):
                current.add(child)
        condition = _rollout.advance(revisions, wanted, children.observed, current)
        status = _rollout.with_condition(replies[0].status, condition)
        self.outcome.changed |= await _revisions.save(self._kube, parent, revisions, labels)

        remaining = [replies[0]]
        for revision, reply, older in zip(revisions[1:], replies[1:], desires[1:], strict=True):
            desired |= {child: older[child] for child in revision.claims if child in older}
            remaining += [reply] if revision.claims else []
        delays = (reply.resync_after_seconds or 0 for reply in remaining)
        soonest = min((delay for delay in delays if delay > 0), default=None)
        return CompositeReply(status, soonest, all(r.finalized for r in remaining)), desired

    def _tends_children(self) -> bool:
        """Otherwise the garbage collector has them, and we would only fight it."""
        finalizers = self._parent.finalizers
        held = self._finalizer in finalizers and _COLLECTORS.isdisjoint(finalizers)
        return held or not self._parent.deleting

    def _cache(self, kind: finis.Kind) -> finis.Cache:
        cache: finis.Cache = self._shared.ctx.cache(kind)
        if cache.resource is None:
            raise finis.NotServed(f"the cluster no longer serves {kind}; install its CRD again")
        return cache

    def _children(self) -> Children:
        shared, memory = self._shared, self._memory
        observed = {ChildId.of(obj): obj for objects in self._observed.values() for obj in objects}
        return Children(
            shared.ctx,
            shared.definition,
            shared.settings,
            self._parent,
            observed,
            self.outcome,
            memory.settled,
            memory.taken,
        )

    async def _collect_related(self) -> None:
        async def ask() -> CustomizeReply:
            return await self._call("customize", {"parent": self._parent.to_dict()}, CustomizeReply)

        if "customize" in self._shared.hooks:
            self._related = await self._shared.related.collect(self._parent, ask)

    async def _ask(self, parent: Json, shape: type[R]) -> R:
        version = self._shared.hooks[self._hook].version
        names = ("object", "attachments") if shape is DecoratorReply else ("parent", "children")
        request = {
            names[0]: parent,
            names[1]: object_map(self._observed, self._parent, version),
            "related": object_map(self._related, self._parent, version),
            "finalizing": self._hook == "finalize",
        }
        return await self._call(self._hook, request, shape)

    async def _call(self, hook: str, request: Json, shape: type[R]) -> R:
        shared = self._shared
        request = {"controller": shared.controller.to_dict(), **request}
        sensitive = Secret in (self._parent.kind, *self._observed, *self._related)
        return await shared.hooks[hook].call(
            shared.session, self._kube, self._parent.uid, request, shape, sensitive=sensitive
        )

    def _identified(self, manifests: list[Json] | None) -> dict[ChildId, Json]:
        """By identity, the last of duplicates, and by default in the parent's namespace."""
        types = self._shared.definition.children.items()
        cluster_scoped = {(k.group, k.kind) for k, type_ in types if not type_.resource.namespaced}
        desired = {}
        for manifest in manifests or ():
            if self._parent.namespace and not manifest["metadata"].get("namespace"):
                manifest = with_metadata(manifest, namespace=self._parent.namespace)
            metadata = manifest["metadata"]
            group, kind = manifest["apiVersion"].rpartition("/")[0], manifest["kind"]
            namespace = None if (group, kind) in cluster_scoped else metadata.get("namespace")
            desired[ChildId(group, kind, namespace or None, metadata["name"])] = manifest
        return desired

    def _selected(self, spec: CompositeSpec, reply: CompositeReply) -> Desired:
        """A composite's children, each sure to be found again by the parent's selector."""
        desired, selector = self._identified(reply.children), self._memory.selector
        for child, manifest in desired.items():
            if spec.generate_selector and UID_LABEL not in _labels(manifest):
                desired[child] = _with_entry(manifest, "labels", UID_LABEL, self._parent.uid)
            if selector and not selector.matches(_labels(desired[child])):
                raise finis.InputError(
                    f"the labels that the hook gave {child} do not match the selector {selector}"
                )
        return desired

    def _resync_after(self, seconds: float | None) -> None:
        if seconds and seconds > 0:
            self._memory.resync_at = min(self._memory.resync_at, time.monotonic() + seconds)

    async def _own_status(self, status: Json) -> None:
        """A composite's status is its hook's alone, so a busy parent need not wait for a lull."""
        try:
            await self._write_status(status)
        except finis.Conflict:
            if fresh := await self._kube.refresh(self._parent):
                self._parent = fresh
                await self._write_status(status)

    async def _write_status(self, status: Json) -> None:
        stored = self._parent.status
        if same(stored, status) or self._memory.status == fingerprint(status, stored):
            return
        subresource = "status" if "status" in self._type.resource.subresources else None
        manifest = {**self._parent.to_dict(), "status": status}
        self._wrote_parent(await self._kube.replace(manifest, subresource=subresource))
        self._memory.status = fingerprint(status, self._parent.status)

    async def _write_metadata(self, **maps: Mapping[str, str | None]) -> None:
        stored = self._parent["metadata"]
        patch: Json = {
            name: entries
            for name, entries in maps.items()
            if any((stored.get(name) or {}).get(key) != value for key, value in entries.items())
        }
        if patch:
            patch["resourceVersion"] = self._parent.resource_version
            self._wrote_parent(await self._kube.patch(self._parent, {"metadata": patch}))

    def _wrote_parent(self, stored: finis.Object) -> None:
        if stored.resource_version != self._parent.resource_version:
            self.outcome.changed |= self._type.notices(self._parent, stored)
        self._parent = stored


def _labels(manifest: Json) -> dict[str, str]:
    return manifest["metadata"].get("labels") or {}


def _with_entry(manifest: Json, field: str, key: str, value: str) -> Json:
    entries = {**(manifest["metadata"].get(field) or {}), key: value}
    return with_metadata(manifest, **{field: entries})

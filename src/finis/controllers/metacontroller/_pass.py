"""One pass over one parent: its finalizer, its hook, its children and its status."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import aiohttp

import finis
from finis.controllers.metacontroller import _revisions, _rollout
from finis.controllers.metacontroller._children import Children, Desired, Outcome, Settled
from finis.controllers.metacontroller._definition import Definition, is_gone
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
    owner_reference,
)
from finis.controllers.metacontroller._record import with_metadata
from finis.controllers.metacontroller._related import Related
from finis.controllers.metacontroller._rights import reread, set_finalizer
from finis.controllers.metacontroller._rollout import ChildId
from finis.controllers.metacontroller._settings import Settings
from finis.controllers.metacontroller._spec import REVISION, CompositeSpec, LabelSelector
from finis.controllers.metacontroller._webhook import Webhook
from finis.kinds import Secret
from finis.names import OWNER_LABEL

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
    known_paths: _revisions.KnownPaths


@dataclass(slots=True)
class Memory:
    """What one pass over a parent leaves for the next. Losing it costs a few requests, no more."""

    uid: str
    #: A composite's selector for children, by which an orphan wakes its future parent.
    selector: finis.Selector | None = None
    settled: dict[ChildId, Settled] = field(default_factory=dict)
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
        self._gone: set[finis.Kind] = set()

    async def run(self) -> None:
        """Raises what ends the pass early. Errors that do not are left in `outcome`."""
        if not await self._settle_finalizer():
            return
        parent, hooks = self._parent, self._shared.hooks
        await self._record()
        if "finalize" in hooks and (parent.deleting or not self._type.selects(parent)):
            await self._start_finalizing()
        if self._hook not in hooks:
            return
        if spec := self._shared.definition.composite:
            finalized = await self._compose(spec)
        else:
            finalized = await self._decorate()
        # Last, or a delete that failed might never be tried again.
        if finalized and self._finalizer in parent.finalizers and not self.outcome.delete_failed:
            await set_finalizer(self._kube, self._parent, self._finalizer, present=False)

    async def finalize_vanished(self) -> bool:
        """Call finalize for a parent that is gone. Returns whether its cleanup is done.

        The garbage collector has its children. Those that the hook asks for now, such as a Job
        that cleans up, are tied to it by a label and deleted at the end.
        """
        await self._start_finalizing()
        definition, uid = self._shared.definition, self._parent.uid
        decorator = None if definition.composite else self._shared.controller.name
        for kind in definition.children:
            self._observed[kind] = [
                obj
                for obj in self._cache(kind).owned_by(uid)
                if not obj.controller and obj.labels.get(OWNER_LABEL) == uid
                if obj.annotations.get(DECORATOR_ANNOTATION) == decorator
            ]
        await self._collect_related()
        reply: CompositeReply | DecoratorReply
        if decorator:
            reply = await self._ask(self._parent.to_dict(), DecoratorReply)
        else:
            reply = await self._ask(self._parent.to_dict(), CompositeReply)
        desired = {}
        for child, manifest in self._identified(
            None if reply.finalized else reply.children
        ).items():
            if decorator:
                manifest = _with_entry(manifest, "annotations", DECORATOR_ANNOTATION, decorator)
            # One of another type could never be found again.
            if finis.Kind(manifest["apiVersion"], manifest["kind"]) in definition.children:
                desired[child] = _with_entry(manifest, "labels", OWNER_LABEL, uid)
        await self._children(owned=False).reconcile(desired)
        for error in self.outcome.errors:
            raise error
        return bool(reply.finalized)

    async def _start_finalizing(self) -> None:
        """An uninstall may delete a child's CRD first, and with it those children."""
        self._hook = "finalize"
        for kind, type_ in self._shared.definition.children.items():
            served = self._shared.ctx.cache(kind).resource
            if not served and await is_gone(self._kube, type_.resource):
                self._gone.add(kind)

    async def _record(self) -> None:
        """No hook makes anything while a DELETE that missed the finalizer could go unnoticed."""
        try:
            await self._shared.ctx.record(self._parent)
        except finis.Wait as wait:
            self.outcome.delayed = wait.reason
            raise

    async def _settle_finalizer(self) -> bool:
        """Returns whether the parent is still this controller's business."""
        stored: finis.Object | None = self._parent
        if "finalize" not in self._shared.hooks:
            stored = await set_finalizer(self._kube, self._parent, self._finalizer, present=False)
        elif self._type.selects(self._parent) and not self._type.closed:
            stored = await set_finalizer(self._kube, self._parent, self._finalizer, present=True)
        if stored is None:
            return False
        self._parent = stored
        return self._shared.definition.concerns(stored)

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
        known = self._shared.known_paths
        revisions = _revisions.load(stored, parent, resource, paths, known)
        versions = [body, *(_rollout.with_patch(body, old.patch, paths) for old in revisions[1:])]
        replies = [await self._ask(version, CompositeReply) for version in versions]
        desires = [self._selected(spec, reply) for reply in replies]

        desired, types = dict(desires[0]), self._shared.definition.children
        strategies = {(kind.group, kind.kind): type_.strategy for kind, type_ in types.items()}
        wanted = {
            child: strategy
            for child in desired
            if (strategy := strategies.get((child.group, child.kind))) and strategy.rolls
            if child.namespace == parent.namespace and desired[child]["metadata"].get("name")
        }
        current = set()
        for child in wanted if len(revisions) > 1 else ():
            if await children.is_current(child, desired[child]):
                current.add(child)
        condition = _rollout.advance(revisions, wanted, children.observed, current)
        status = _rollout.with_condition(replies[0].status, condition)
        self.outcome.changed |= await _revisions.save(
            self._kube, parent, revisions, labels, paths, known
        )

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
        if cache.resource is None and kind not in self._gone:
            raise finis.NotServed(f"the cluster no longer serves {kind}; install its CRD again")
        return cache

    def _children(self, *, owned: bool = True) -> Children:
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
            owner_reference(self._parent) if owned else None,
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
        # `null` is what a hook sends that forgot to return, but with no child it does no harm.
        childless = hook == "customize" or not any(self._observed.values())
        return await shared.hooks[hook].call(
            shared.session,
            self._kube,
            self._parent.uid,
            request,
            shape,
            sensitive=sensitive,
            may_be_null=childless,
        )

    def _identified(self, manifests: list[Json] | None) -> dict[ChildId, Json]:
        """By identity, the last of duplicates, and by default in the parent's namespace."""
        types = self._shared.definition.children.items()
        cluster_scoped = {(k.group, k.kind) for k, type_ in types if not type_.resource.namespaced}
        desired = {}
        for index, manifest in enumerate(manifests or ()):
            metadata = dict(manifest["metadata"])
            # As the Go program does, which also takes an empty one out of the record.
            if stated := metadata.pop("namespace", None) or self._parent.namespace:
                metadata["namespace"] = stated
            # Each child that the server is to name is a new one, until the hook returns its name.
            name = metadata.get("name") or f"{metadata['generateName']}<{index}>"
            group, kind = manifest["apiVersion"].rpartition("/")[0], manifest["kind"]
            namespace = None if (group, kind) in cluster_scoped else stated
            desired[ChildId(group, kind, namespace, name)] = {**manifest, "metadata": metadata}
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
            if fresh := await reread(self._kube, self._parent):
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
        edits = {}
        for name, entries in maps.items():
            stored = self._parent["metadata"].get(name) or {}
            if any(stored.get(key) != value for key, value in entries.items()):
                edits[name] = {k: v for k, v in {**stored, **entries}.items() if v is not None}
        if edits:
            manifest = with_metadata(self._parent.to_dict(), **edits)
            self._wrote_parent(await self._kube.replace(manifest))

    def _wrote_parent(self, stored: finis.Object) -> None:
        if stored.resource_version != self._parent.resource_version:
            self.outcome.changed |= self._type.notices(self._parent, stored)
        self._parent = stored


def _labels(manifest: Json) -> dict[str, str]:
    return manifest["metadata"].get("labels") or {}


def _with_entry(manifest: Json, field: str, key: str, value: str) -> Json:
    """As the Go program adds one, which turns the nulls beside it into empty strings."""
    entries = manifest["metadata"].get(field) or {}
    if entries.get(key) == value:
        return manifest
    entries = {name: text or "" for name, text in entries.items()}
    return with_metadata(manifest, **{field: {**entries, key: value}})

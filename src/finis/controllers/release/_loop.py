"""The parent's side: hold it while it lives, and let it go after a clean pass."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import finis
from finis.controllers.release._children import ChildrenPass
from finis.controllers.release._rule import Release, named_parent, parents_of
from finis.kinds import Event, Namespace

_log = logging.getLogger("finis")
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# Keeps a fight with a controller that puts finalizers back from becoming a hot loop.
_PAUSE_SECONDS = 0.1


def loop(release: Release, *, name: str = "finis-release") -> finis.Loop:
    """A `Loop` that carries out `release`, and caches metadata only.

    Its start raises `InputError` if the children's scope does not fit the parent's.

        finis.run(loop(Release(parent=Database, children=[Pod], finalizers=["example.com/drain"])))
    """
    annotation = finis.names.REASON_ANNOTATION + name
    if release.parent_finalizer != finis.names.RELEASE_FINALIZER:
        # Two processes with a rule each would otherwise clear each other's reason without end.
        annotation += "-" + hashlib.sha256(release.parent_finalizer.encode()).hexdigest()[:8]
    parents = _Parents(release, annotation, _own_namespace())
    return finis.Loop(
        name,
        [release.parent],
        parents.handle,
        watches=[
            finis.Watch(Namespace, parents.in_namespace, metadata_only=True),
            *(
                finis.Watch(finis.optional(kind), parents.of_child, metadata_only=True)
                for kind in release.children
            ),
        ],
        metadata_only=True,
        lifespan=parents.lifespan,
        rules=_rules(release),
        cleanup=finis.Cleanup(parents.finalizers, parents.release_vanished),
        identity=release.parent_finalizer,
    )


@dataclass(frozen=True)
class _Parents:
    release: Release
    annotation: str
    own_namespace: str | None
    warned: set[finis.Key] = field(default_factory=set)

    @asynccontextmanager
    async def lifespan(self, ctx: finis.LoopContext) -> AsyncIterator[None]:
        # The watches wait for kinds that are not served yet, and `handle` checks those.
        with suppress(finis.NotServed, finis.Unreachable):
            parent = await ctx.kube.resource(self.release.parent)
            _check_scopes(ctx, parent, [await ctx.kube.resource(k) for k in self.release.children])
        yield

    async def handle(self, key: finis.Key, ctx: finis.LoopContext) -> float | None:
        release, kube = self.release, ctx.kube
        parents = ctx.cache(release.parent)
        parent = parents.get(key.name, namespace=key.namespace)
        if parent is None or parents.resource is None:
            self.warned.discard(key)
            return None
        _check_scopes(ctx, parents.resource, [ctx.cache(k).resource for k in release.children])
        if not parent.deleting and release.parent_finalizer not in parent.finalizers:
            parent = await kube.add_finalizer(parent, release.parent_finalizer)
        if parent is None:
            return None
        if not self._looks_doomed(parent, ctx):
            # It makes nothing, so it has no reason to wait where it cannot record.
            with suppress(finis.Wait):
                await ctx.record(parent)
            await self._warn_of_own_namespace(parent, kube)
            return None
        parent = await self._doomed(parent, kube)
        # A foreground deletion still waits for a child that was made after the parent was let go.
        if not (parent and {release.parent_finalizer, "foregroundDeletion"} & {*parent.finalizers}):
            return None
        children = ChildrenPass(kube, release, parent)
        await children.run()
        await self._report(parent, children.failures, kube)
        if not children.clean:
            return _PAUSE_SECONDS
        # While only its namespace is deleting, the children can still gain finalizers.
        if parent.deleting and release.parent_finalizer in parent.finalizers:
            await kube.remove_finalizer(parent, release.parent_finalizer)
            _log.info("%s: its children are released", parent)
        return None

    def finalizers(self, parent: finis.Object) -> tuple[str, ...]:
        name = self.release.parent_finalizer
        # One that children have too is their operator's, which may well remove it before we do.
        return () if parent.deleting and name in self.release.finalizers else (name,)

    async def release_vanished(self, parent: finis.Object, ctx: finis.LoopContext) -> float | None:
        """For a parent that a DELETE removed although it had the finalizer."""
        namesake = ctx.cache(self.release.parent).get(parent.name, namespace=parent.namespace)
        # The label holds a name, which may now be the namesake's.
        by_owner = replace(self.release, match_label=None, match_also=None)
        children = ChildrenPass(ctx.kube, by_owner if namesake else self.release, parent)
        await children.run()
        if children.failures:
            raise finis.Error(min(children.failures))
        return None if children.clean else _PAUSE_SECONDS

    def in_namespace(self, change: finis.Change, ctx: finis.LoopContext) -> Iterable[finis.Key]:
        if not change.object.deleting:
            return ()
        parents = ctx.cache(self.release.parent).list(namespace=change.object.name)
        return [finis.Key.of(parent) for parent in parents if parent.namespace]

    def of_child(self, change: finis.Change, ctx: finis.LoopContext) -> Iterable[finis.Key]:
        release, child = self.release, change.object
        due = child.kind in release.force_delete or {*child.finalizers} & {*release.finalizers}
        if change.type == "DELETED" or not due:
            return ()
        owners = (owner.name for owner in parents_of(release, child))
        names = filter(None, (*owners, named_parent(release, child)))
        parents = [ctx.cache(release.parent).get(n, namespace=child.namespace) for n in names]
        return [finis.Key.of(p) for p in parents if p and self._looks_doomed(p, ctx)]

    def _looks_doomed(self, parent: finis.Object, ctx: finis.LoopContext) -> bool:
        # A namespace deletes its Pods first and waits for them, before the parent is touched.
        namespace = ctx.cache(Namespace).get(parent.namespace) if parent.namespace else None
        return bool(parent.deleting or (namespace and namespace.deleting))

    async def _doomed(self, cached: finis.Object, kube: finis.Client) -> finis.Object | None:
        """The parent as it is now, if the server confirms what the caches say."""
        parent = await kube.refresh(cached)
        if parent is None or parent.deleting:
            return parent
        # The cache may still show an earlier namespace of the same name.
        namespace = await kube.get(Namespace, parent.namespace or "", metadata_only=True)
        return parent if namespace.deleting else None

    async def _report(self, parent: finis.Object, failures: list[str], kube: finis.Client) -> None:
        """Show failures on the parent too, since a terminating namespace takes no Events."""
        reason = message = None
        if failures:
            more = f" (and {len(failures) - 1} more)" if len(failures) > 1 else ""
            message = f"{min(failures)}{more}"
            reason = json.dumps({"reason": "ReleaseFailed", "message": message[:1024]})
            await kube.event(parent, "ReleaseFailed", message, warning=True)
        if parent.annotations.get(self.annotation) != reason:
            # The failure to tell of, or the release, matters more than the telling.
            with suppress(finis.Error):
                await kube.patch(parent, {"metadata": {"annotations": {self.annotation: reason}}})
        if message:
            raise finis.Error(message)

    async def _warn_of_own_namespace(self, parent: finis.Object, kube: finis.Client) -> None:
        key = finis.Key.of(parent)
        if parent.namespace and parent.namespace == self.own_namespace and key not in self.warned:
            self.warned.add(key)
            said = (
                f"the controller that releases its children runs in namespace {parent.namespace} "
                "too, so deleting that would get stuck: install the controller in another"
            )
            _log.warning("%s: %s", parent, said)
            await kube.event(parent, "ControllerInSameNamespace", said, warning=True)


def _check_scopes(
    ctx: finis.LoopContext, parent: finis.Resource, children: Iterable[finis.Resource | None]
) -> None:
    if ctx.namespaces and not parent.namespaced:
        raise finis.InputError(
            f"{parent.name} are in no namespace and may have children in any: "
            f"run for all namespaces, not just {', '.join(ctx.namespaces)}"
        )
    for child in children:
        if child and parent.namespaced and not child.namespaced:
            raise finis.InputError(
                f"{child.name} are in no namespace, so they cannot be children of {parent.name}: "
                "a parent of the same name in another namespace would claim them too"
            )


def _own_namespace() -> str | None:
    """The namespace of this process's Pod, if it runs in one."""
    if "POD_NAMESPACE" not in os.environ and "KUBERNETES_SERVICE_HOST" in os.environ:
        with suppress(OSError):
            return _OWN_NAMESPACE.read_text().strip()
    return os.environ.get("POD_NAMESPACE")


def _rules(release: Release) -> list[dict[str, Any]]:
    return [
        {"kind": release.parent, "verbs": ["get", "patch"]},
        *({"kind": kind, "verbs": ["get", "patch"]} for kind in release.children),
        *({"kind": kind, "verbs": ["delete"]} for kind in release.force_delete),
        {"kind": Namespace, "verbs": ["get"]},
        {"kind": Event, "verbs": ["create"]},
    ]

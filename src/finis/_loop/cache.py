"""A Loop's view of one watched kind."""

from __future__ import annotations

import asyncio
import builtins
from collections.abc import Callable, Iterable, Sequence
from typing import Generic

from finis._base.errors import Error, Wait
from finis._base.kind import Kind, Spec
from finis._base.objects import Object, view
from finis._base.resource import Resource
from finis._base.selectors import Selector, SelectorLike
from finis._cache.informer import Informer
from finis.names import OWNER_LABEL


class Cache(Generic[Spec]):
    """Reads without a request. It shows this process's writes at once, and others' a moment late.

    Reading one that is not `ready` raises `Wait`, so that "not listed yet" never reads as "none".
    """

    def __init__(self, kind: Kind[Spec], informers: Sequence[Informer]) -> None:
        self._kind = kind
        # One for each namespace that the process runs for, in their order, or one for all.
        self._informers = informers
        self._by_namespace = {informer.source.namespace: informer for informer in informers}
        self._ready = [each.answered if kind._optional else each.listed for each in informers]

    @property
    def ready(self) -> bool:
        """Whether the kind has been listed or, if optional, is known not to be served."""
        return all(map(asyncio.Event.is_set, self._ready))

    async def wait(self) -> None:
        """Return once it is `ready`."""
        for ready in self._ready:
            await ready.wait()

    @property
    def resource(self) -> Resource | None:
        """How the kind is served; None while it is not."""
        for informer in self._informers:
            # One namespace that is still empty must not read as "served, and there are none".
            if informer.resource is None:
                break
        return informer.resource

    @property
    def trouble(self) -> Error | None:
        """Why the watch is down, while it is."""
        return next((each.trouble for each in self._informers if each.trouble), None)

    def get(self, name: str, *, namespace: str | None = None) -> Object[Spec] | None:
        """The object of that name. `namespace` is ignored for a cluster-scoped kind."""
        self._require_ready()
        resource = self._informers[0].resource
        namespace = namespace if resource and resource.namespaced else None
        obj = self._informer_for(namespace).store.get(namespace, name)
        return obj and view(obj, self._kind)

    def list(
        self, *, namespace: str | None = None, selector: SelectorLike = None
    ) -> builtins.list[Object[Spec]]:
        """Objects in order of name; without `namespace`, from every one that is watched.

        Labels are indexed, so a selector that few objects match is cheap however many there are.
        """
        self._require_ready()
        resource, wanted = self._informers[0].resource, Selector(selector)
        namespace = (namespace or None) if resource and resource.namespaced else None
        return [
            view(obj, self._kind)
            for informer in ([self._informer_for(namespace)] if namespace else self._informers)
            for obj in informer.store.matching(namespace, wanted)
        ]

    def owned_by(self, uid: str) -> builtins.list[Object[Spec]]:
        """Objects that name this UID in an owner reference, or in finis's owner label."""
        return self.by(_owners, uid)

    def by(
        self, indexer: Callable[[Object], Iterable[str]], value: str
    ) -> builtins.list[Object[Spec]]:
        """Objects for which `indexer(obj)` includes `value`, in order of name.

        The index is built on first use and then kept current, so pass the same function each time.
        It should read metadata alone. While it fails on any object, `by` raises its error.
        """
        self._require_ready()
        return [
            view(obj, self._kind)
            for informer in self._informers
            for obj in informer.store.by(indexer, value)
        ]

    def _informer_for(self, namespace: str | None) -> Informer:
        """The one that would hold an object of that namespace."""
        return self._by_namespace.get(namespace) or self._informers[0]

    def _require_ready(self) -> None:
        if not self.ready:
            cause = f": {self.trouble}" if self.trouble else ""
            raise Wait(f"{self._kind} has not been listed yet{cause}", seconds=1)


def _owners(obj: Object) -> Iterable[str]:
    uids = [owner.uid for owner in obj.owners]
    if labelled := obj.labels.get(OWNER_LABEL):
        uids.append(labelled)
    return uids

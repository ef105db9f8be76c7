"""A Loop's view of one watched kind."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable
from typing import Generic

from finis._base.errors import Error, Wait
from finis._base.kind import Kind, Spec
from finis._base.objects import Object, view
from finis._base.resource import Resource
from finis._base.selectors import Selector, SelectorLike
from finis._cache.informer import Informer
from finis._cache.store import Store
from finis.names import OWNER_LABEL


class Cache(Generic[Spec]):
    """Reads without a request. It shows this process's writes at once, and others' a moment late.

    Reading one that is not `ready` raises `Wait`, so that "not listed yet" never reads as "none".
    """

    def __init__(self, kind: Kind[Spec], informer: Informer) -> None:
        self._kind = kind
        self._informer = informer
        self._ready = informer.answered if kind._optional else informer.listed

    @property
    def ready(self) -> bool:
        """Whether the kind has been listed or, if optional, is known not to be served."""
        return self._ready.is_set()

    async def wait(self) -> None:
        """Return once it is `ready`."""
        await self._ready.wait()

    @property
    def resource(self) -> Resource | None:
        """How the kind is served; None while it is not."""
        return self._informer.resource

    @property
    def trouble(self) -> Error | None:
        """Why the watch is down, while it is."""
        return self._informer.trouble

    def get(self, name: str, *, namespace: str | None = None) -> Object[Spec] | None:
        """The object of that name. `namespace` is ignored for a cluster-scoped kind."""
        store, resource = self._store(), self.resource
        obj = store.get(namespace if resource and resource.namespaced else None, name)
        return obj and view(obj, self._kind)

    def list(
        self, *, namespace: str | None = None, selector: SelectorLike = None
    ) -> builtins.list[Object[Spec]]:
        """Objects in order of name; without `namespace`, from every one that is watched."""
        store, resource, matches = self._store(), self.resource, Selector(selector).matches
        narrow = namespace and resource and resource.namespaced
        objects = store.scan(namespace if narrow else None)
        return [view(obj, self._kind) for obj in objects if matches(obj.labels)]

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
        return [view(obj, self._kind) for obj in self._store().by(indexer, value)]

    def _store(self) -> Store:
        if not self._ready.is_set():
            cause = f": {self.trouble}" if self.trouble else ""
            raise Wait(f"{self._kind} has not been listed yet{cause}", seconds=1)
        return self._informer.store


def _owners(obj: Object) -> Iterable[str]:
    uids = [owner.uid for owner in obj.owners]
    if labelled := obj.labels.get(OWNER_LABEL):
        uids.append(labelled)
    return uids

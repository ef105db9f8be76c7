"""Run one handler on plain dicts, with no cluster."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, cast

from finis._base.errors import InputError, Wait
from finis._base.kind import Kind, kind_of
from finis._base.objects import Object
from finis._client.client import Client
from finis._client.sync import SyncClient
from finis._controller.controller import Controller
from finis._controller.errors import Superseded
from finis._controller.holds import Holds
from finis._controller.passes import Pass
from finis._controller.reasons import reason_for
from finis._controller.rules.conditions import put_condition
from finis._controller.staged import Event
from finis._controller.state import State
from finis._controller.subject import Subject, with_metadata
from finis._controller.tasks import Tasks
from finis._loop.context import LoopContext
from finis._loop.key import Key
from finis._loop.loop import Watch
from finis.names import CONTROLLER_LABEL, JOB_LABEL, PINS_ANNOTATION, REASON_CONDITION
from finis.testing._memory import Manifest, MemoryApi, MemoryCache, now


@dataclass(frozen=True)
class Result:
    """What one pass of a handler came to.

    `object` and `existing` are the state that it leaves: pass them on to run the next pass.
    `status` and `pins` are what the handler set. `holds` are written as `Secret default/key`.
    """

    done: bool
    """Whether a reconcile ran to its end, or a cleanup returned `DONE`."""
    reason: str | None
    """If not, as the object would show it: `Waiting`, `Blocked`, `NotOwned`, `JobFailed`, ..."""
    message: str | None
    status: dict[str, Any]
    children: list[dict[str, Any]] = field(repr=False)
    """The manifests given to `ctx.child`, in order."""
    jobs: dict[str, dict[str, Any]] = field(repr=False)
    """The Jobs that exist, by the name given to `ctx.job`. They are entries of `existing`."""
    deleted: list[str]
    """The children that were pruned or drained, as `ConfigMap default/name`."""
    events: list[Event]
    """Each as (reason, message, warning)."""
    pins: dict[str, Any] = field(repr=False)
    holds: list[str]
    recheck: float | None
    """The seconds given to `ctx.recheck` or `Wait`."""
    object: dict[str, Any] = field(repr=False)
    existing: list[dict[str, Any]] = field(repr=False)


def run_reconcile(
    controller: Controller,
    obj: Manifest,
    existing: Iterable[Manifest] = (),
    *,
    unserved: Iterable[Kind] = (),
    kube: Any = None,
    lifespan: Any = None,
) -> Result:
    """Run the controller's `reconcile` on `obj`, in a cluster that holds only `existing`.

    A missing UID or namespace is filled in. `unserved` are optional kinds that the cluster lacks,
    `kube` stands in for `ctx.kube` and `ctx.sync_kube`, and `lifespan` for what the controller's
    would yield. An exception that the runtime would retry with back-off is raised:

        result = run_reconcile(disks, {"metadata": {"name": "data"}, "spec": {"size": 3}})
        assert result.done and result.status["size"] == 3
    """
    if controller.reconcile is None:
        raise InputError(f"{controller.name} has no reconcile")
    return _run(controller, None, obj, existing, unserved, kube, lifespan)


def run_cleanup(
    controller: Controller,
    obj: Manifest,
    existing: Iterable[Manifest] = (),
    *,
    finalizer: str | None = None,
    unserved: Iterable[Kind] = (),
    kube: Any = None,
    lifespan: Any = None,
) -> Result:
    """`run_reconcile` for the cleanup of `finalizer`, which a controller with one need not name.

    Raises `InputError` if the controller has no such finalizer.
    """
    cleanups = {entry.name: entry.cleanup for entry in controller.finalizers}
    name = finalizer or (next(iter(cleanups)) if len(cleanups) == 1 else "")
    if name not in cleanups:
        known = ", ".join(cleanups) or "it has none"
        raise InputError(f"pass one of the finalizers of {controller.name} as finalizer=: {known}")
    return _run(controller, name, obj, existing, unserved, kube, lifespan)


class _Surroundings:
    """Stands in for the `LoopContext`, and for its client."""

    namespaces = ()

    def __init__(self, api: MemoryApi) -> None:
        self.kube = self
        self._api = api

    def cache(self, watched: Kind | Watch) -> MemoryCache:
        if isinstance(watched, Watch):
            return MemoryCache(self._api, watched.kind, watched.selector, watched.metadata_only)
        return MemoryCache(self._api, watched)

    watch = cache

    def enqueue(self, key: Key) -> None:
        pass

    async def event(self, *said: object, warning: bool = False) -> None:
        """The result shows those that the handler staged."""

    async def record(self, obj: Object) -> None:
        pass


class _State(State):
    client: Any = None

    def kube(self) -> Client:
        return cast("Client", self._stand_in("kube"))

    def _blocking(self, require_open: Callable[[], None]) -> SyncClient:
        return cast("SyncClient", self._stand_in("sync_kube"))

    def unfinished(self) -> list[Object]:
        return []

    def _stand_in(self, name: str) -> object:
        if self.client is None:
            raise InputError(f"the handler uses ctx.{name}, and there is no cluster: pass kube=")
        return self.client


def _run(
    controller: Controller,
    cleanup: str | None,
    manifest: Manifest,
    existing: Iterable[Manifest],
    unserved: Iterable[Kind],
    kube: Any,
    shared: Any,
) -> Result:
    kind = controller.kind
    body = {"apiVersion": kind.api_version, "kind": kind.kind, **manifest}
    if kind_of(body) != kind:
        raise InputError(f"{controller.name} handles {kind}, not {kind_of(body)}")
    declared = (kind, *controller.owns, *controller.reads)
    api = MemoryApi(declared, frozenset(unserved), controller.name)
    obj = api.put(body, kind, "default")
    # As the steps before a handler leave it.
    names = [*obj.finalizers, *(finalizer.name for finalizer in controller.finalizers)]
    obj = with_metadata(obj, finalizers=list(dict.fromkeys(names)))
    if cleanup and not obj.deleting:
        obj = with_metadata(obj, deletionTimestamp=now())
    obj = api.put(obj.to_dict(), kind, obj.namespace)
    for other in existing:
        api.put(other, kind_of(other), obj.namespace or "default")

    async def one_pass() -> Result:
        state = _State(
            replace(controller, after_pass=None, task=None),
            cast("LoopContext", _Surroundings(api)),
            {k: Watch(k, selector={CONTROLLER_LABEL: controller.name}) for k in controller.owns},
            {k: Watch(k, metadata_only=True) for k in declared},
            home=None,
            lease=None,
        )
        state.client, state.shared = kube, shared
        state.memos.trust(obj)
        subject = Subject(obj, state.api, state.status)
        running = Pass(state, Holds(state, lambda _: None), Tasks(state), Key.of(obj), subject)

        async def step() -> bool:
            if cleanup:
                return await running.clean_up(cleanup)
            _ = obj.spec
            return await running.reconcile()

        await running.run(step)
        return _result(running, state, subject.obj, api)

    # A test may be async itself, and its event loop cannot be entered twice.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: asyncio.run(one_pass())).result()


def _result(ended: Pass, state: State, obj: Object, api: MemoryApi) -> Result:
    staged, stop = ended.staged, ended.stop
    reason, message = (
        reason_for(stop) if stop and not isinstance(stop, Superseded) else (None, None)
    )
    delays = [staged.recheck, stop.seconds if isinstance(stop, Wait) else None]
    left = [(other, other.to_dict()) for other in api.objects.values() if other.uid != obj.uid]
    return Result(
        done=stop is None,
        reason=reason,
        message=message,
        status=put_condition(obj.status, REASON_CONDITION + state.name, None),
        children=[child.manifest for child in staged.children.values()],
        jobs={other.labels[JOB_LABEL]: body for other, body in left if JOB_LABEL in other.labels},
        deleted=[str(child) for child in api.deleted],
        events=staged.events,
        pins=dict(state.memos.of(obj.uid, PINS_ANNOTATION)),
        holds=[str(other) for other, _ in left if other.uid in staged.holds],
        recheck=min((delay for delay in delays if delay is not None), default=None),
        object=obj.to_dict(),
        existing=[body for _, body in left],
    )

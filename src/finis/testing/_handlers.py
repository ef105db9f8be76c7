"""Run one handler on plain dicts, with no cluster."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from finis._base.errors import Error, InputError, Wait
from finis._base.kind import Kind
from finis._base.objects import view
from finis._controller.context import Context
from finis._controller.controller import Controller
from finis._controller.invoke import Handler, Invoker, require_complete
from finis._controller.needs import Event, Need, Pause, Staged
from finis._controller.reasons import is_fault, reason_for
from finis._controller.rules.records import read_record
from finis.names import JOB_LABEL, PINS_ANNOTATION
from finis.testing._memory import Manifest, MemoryWorld, deleting

_MOST_RUNS = 200


@dataclass(frozen=True)
class Result:
    """What one pass of a handler came to.

    `object` and `existing` are the state that it leaves: pass them on to run the next pass.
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
) -> Result:
    """Run the controller's `reconcile` on `obj`, in a cluster that holds only `existing`.

    A missing UID or namespace is filled in. `unserved` are optional kinds that the cluster lacks,
    and `kube` stands in for `ctx.kube` and `ctx.sync_kube`. An exception that the runtime would
    retry with back-off is raised.
    """
    if controller.reconcile is None:
        raise InputError(f"{controller.name} has no reconcile")
    world = MemoryWorld(controller, obj, existing, unserved, kube)
    return _run(controller, controller.reconcile, world, cleanup=None)


def run_cleanup(
    controller: Controller,
    obj: Manifest,
    existing: Iterable[Manifest] = (),
    *,
    finalizer: str | None = None,
    unserved: Iterable[Kind] = (),
    kube: Any = None,
) -> Result:
    """`run_reconcile` for the cleanup of `finalizer`, which a controller with one need not name."""
    cleanups = {entry.name: entry.cleanup for entry in controller.finalizers}
    name = finalizer or (next(iter(cleanups)) if len(cleanups) == 1 else "")
    if name not in cleanups:
        known = ", ".join(cleanups) or "it has none"
        raise InputError(f"pass one of the finalizers of {controller.name} as finalizer=: {known}")
    world = MemoryWorld(controller, obj, existing, unserved, kube)
    world.obj = deleting(world.obj)
    return _run(controller, cleanups[name], world, cleanup=name)


def _run(
    controller: Controller, handler: Handler, world: MemoryWorld, *, cleanup: str | None
) -> Result:
    def work() -> tuple[Staged, Exception | Pause | None]:
        return asyncio.run(_pass(controller, handler, world, cleanup))

    # A test may be async itself, and its event loop cannot be entered twice.
    with ThreadPoolExecutor(1) as thread:
        staged, stop = thread.submit(work).result()
    for child in staged.children.values():
        world.apply(child)
    if stop is None and not cleanup:
        made = [child for kind in controller.owns for child in world.made(kind)]
        world.delete(staged.undeclared(made))
    world.store_status(staged)

    reason, message = reason_for(stop) if stop else (None, None)
    delays = [staged.recheck, stop.seconds if isinstance(stop, Wait) else None]
    left = [(obj, obj.to_dict()) for obj in world.objects.values()]
    return Result(
        done=stop is None,
        reason=reason,
        message=message,
        status=world.obj.status,
        children=[child.manifest for child in staged.children.values()],
        jobs={obj.labels[JOB_LABEL]: body for obj, body in left if JOB_LABEL in obj.labels},
        deleted=[str(child) for child in world.deleted],
        events=staged.events,
        pins=read_record(world.obj, PINS_ANNOTATION + controller.name),
        holds=[str(obj) for obj, _ in left if obj.uid in staged.holds],
        recheck=min((delay for delay in delays if delay is not None), default=None),
        object=world.obj.to_dict(),
        existing=[body for _, body in left],
    )


async def _pass(
    controller: Controller, handler: Handler, world: MemoryWorld, cleanup: str | None
) -> tuple[Staged, Exception | Pause | None]:
    invoker = Invoker(controller.name, controller.timeout, lambda _: None)
    for _ in range(_MOST_RUNS):
        ctx = Context(controller, world.obj, world, cleanup=cleanup is not None)
        try:
            if not cleanup:
                _ = world.obj.spec
            result = await invoker.call(handler, view(world.obj), ctx)
        except Need as need:
            world.meet(need, ctx._staged)
            continue
        except (Exception, Pause) as stop:
            if is_fault(stop):
                raise
            return ctx._staged, stop
        require_complete(result, cleanup)
        return ctx._staged, None
    raise Error(
        f"the handler ran {_MOST_RUNS} times in one pass and still needs something new: "
        "do its names, pins or status change each time?"
    )

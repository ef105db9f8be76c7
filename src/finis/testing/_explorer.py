"""The crash explorer: live an object's life once for every fault that can fall in it."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from finis._base.errors import InputError
from finis._base.kind import kind_of
from finis._client.connect import connect
from finis._controller.controller import Controller
from finis.testing._life import Life, Setting
from finis.testing._running import ensure_served
from finis.testing._script import Mishap


@dataclass(frozen=True)
class Exploration:
    """An exploration that found nothing."""

    steps: tuple[str, ...]
    """The object's life without a fault."""
    faults: int
    """How many lives had a fault."""
    missed: int
    """How many more were meant to, but went another way and never came to that point."""


async def explore(
    controller: Controller | Callable[[], Controller],
    sample: Mapping[str, Any],
    outside: Callable[[], Iterable[object] | Awaitable[Iterable[object]]] | None,
    *,
    kubeconfig: str | os.PathLike[str],
    namespace: str | None = None,
    all_namespaces: bool = False,
    edits: Sequence[Mapping[str, Any]] = (),
    meanwhile: Callable[[], object] | None = None,
    patience: float = 10,
) -> Exploration:
    """Raise `Counterexample` with the shortest sequence that leaks, sticks or keeps writing.

    `sample` is created, changed by each merge patch of `edits`, and deleted: once undisturbed, then
    once for each crash, lost reply and delete that can fall around a write or a handler call.
    `outside()` lists what exists outside the cluster. `meanwhile()` is called between passes, to
    do what a kubelet or another controller would. An object that has made no end after `patience`
    seconds of retries sticks.

    Handlers run in this process. If they keep state in memory, pass a function that makes the
    controller, and each restart calls it.
    """
    __tracebackhide__ = True
    restart: Callable[[], Controller]
    restart = (lambda: controller) if isinstance(controller, Controller) else controller
    first = restart() if callable(restart) else None
    if not isinstance(first, Controller):
        raise InputError("explore() takes a finis.Controller, or a function that returns one")
    kind = first.kind
    sample = {"apiVersion": kind.api_version, "kind": kind.kind, **sample}
    if kind_of(sample) != kind:
        raise InputError(f"{first.name} handles {kind}, but the sample is a {kind_of(sample)}")
    namespace = namespace or (sample.get("metadata") or {}).get("namespace")

    async with connect(kubeconfig, namespace=namespace, field_manager="finis-explorer") as kube:
        await ensure_served(kube, kind)
        watched = None if all_namespaces else kube.namespace
        setting = Setting(
            kube, first, restart, sample, edits, outside, meanwhile, watched, patience
        )
        undisturbed = Life(setting, None)
        await undisturbed.live()
        # Shortest first: one mishap before two, and then the earliest.
        faults = sorted(
            undisturbed.script.possible, key=lambda fault: fault.mishap is Mishap.CRASH_AND_DELETE
        )
        struck = 0
        for fault in faults:
            life = Life(setting, fault)
            await life.live()
            struck += life.script.struck
    return Exploration(tuple(undisturbed.script.steps), struck, len(faults) - struck)

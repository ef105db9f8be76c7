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
from finis._loop.loop import Loop
from finis._run.serve import Runnable, loops_of
from finis.testing._life import Life, Setting
from finis.testing._running import ensure_served
from finis.testing._script import Mishap

_Program = Runnable | Sequence[Runnable]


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
    controller: _Program | Callable[[], _Program],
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

    `controller` is a Controller, a Loop or a list of those, and runs in this process. If it keeps
    state in memory, pass a function that makes it, and each restart calls that.

    `outside` may be async, or None if the controller makes nothing outside; one that never lists
    anything new is refused. Back-off and `Wait` are skipped, so `patience` has to cover only what
    really takes time. Set `all_namespaces` if children live in other namespaces.
    """
    __tracebackhide__ = True

    def restart() -> Sequence[Runnable]:
        made = controller() if callable(controller) else controller
        return made if isinstance(made, Sequence) else [made]

    first = restart()
    handled = [kind for one in first for kind in loops_of([one])[0].kinds]
    if not handled:
        raise InputError("there is nothing to explore: pass a Controller or a Loop")
    sample = {"apiVersion": handled[0].api_version, "kind": handled[0].kind, **sample}
    # A Loop may start another for the sample's kind at run time.
    if kind_of(sample) not in handled and not any(isinstance(one, Loop) for one in first):
        kinds = ", ".join(map(str, dict.fromkeys(handled)))
        raise InputError(f"the sample is a {kind_of(sample)}, but what is handled is {kinds}")
    namespace = namespace or (sample.get("metadata") or {}).get("namespace")

    async with connect(kubeconfig, namespace=namespace, field_manager="finis-explorer") as kube:
        for one in first:
            if isinstance(one, Controller):
                await ensure_served(kube, one.kind)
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

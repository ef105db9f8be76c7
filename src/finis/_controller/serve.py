"""Running controllers inside a program's event loop."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Protocol, TypeAlias, TypeGuard

from finis._base.errors import InputError
from finis._client.client import Client
from finis._client.connect import connect
from finis._loop.addresses import parse_shard
from finis._loop.loop import Loop
from finis._loop.runtime import Settings, running


class _Controller(Protocol):
    @property
    def name(self) -> str: ...

    def loops(self) -> list[Loop]: ...


Runnable: TypeAlias = _Controller | Loop


def is_runnable(value: object) -> TypeGuard[Runnable]:
    return isinstance(value, Loop) or hasattr(type(value), "loops")


def loops_of(controllers: Sequence[Runnable]) -> list[Loop]:
    if not controllers:
        raise InputError("there is nothing to run: pass at least one Controller or Loop")
    loops: list[Loop] = []
    for controller in controllers:
        if not is_runnable(controller):
            raise InputError(f"a {type(controller).__name__} is not a Controller or a Loop")
        loops += [controller] if isinstance(controller, Loop) else controller.loops()
    return loops


async def serve(
    *controllers: Runnable,
    kube: Client | None = None,
    kubeconfig: str | os.PathLike[str] | None = None,
    context: str | None = None,
    namespace: str | None = None,
    workers: int = 16,
    lease: str | None = None,
    lease_duration: float = 15,
    shard: str | None = None,
    listen: str | Sequence[str] | None = None,
) -> None:
    """Run controllers and loops until cancelled, for every namespace or just `namespace`.

    It connects as `finis.connect` does, unless it is given `kube`. On cancellation, running passes
    get ten seconds to end; those that do not are cancelled, and keep their finalizers.
    """
    loops = loops_of(controllers)
    settings = Settings(namespace, workers, shard=parse_shard(shard) if shard else None)
    async with AsyncExitStack() as stack:
        kube = kube or await stack.enter_async_context(connect(kubeconfig, context=context))
        async with running(kube, settings) as runtime:
            for loop in loops:
                runtime.start(loop)
            await asyncio.Event().wait()

"""Running controllers: inside a program's event loop, or as the whole program."""

from __future__ import annotations

import asyncio
import os
from contextlib import AsyncExitStack

from finis._base.errors import InputError
from finis._client.client import Client
from finis._client.connect import connect
from finis._loop.loop import Loop
from finis._loop.runtime import Settings, running


async def serve(
    *controllers: Loop,
    kube: Client | None = None,
    kubeconfig: str | os.PathLike[str] | None = None,
    context: str | None = None,
    namespace: str | None = None,
    workers: int = 16,
) -> None:
    """Run controllers and loops until cancelled, for every namespace or just `namespace`.

    It connects as `finis.connect` does, unless it is given `kube`. On cancellation, running passes
    get ten seconds to end; those that do not are cancelled, and keep their finalizers.
    """
    if not controllers:
        raise InputError("there is nothing to run: pass at least one Controller or Loop")
    settings = Settings(namespace, workers)
    async with AsyncExitStack() as stack:
        kube = kube or await stack.enter_async_context(connect(kubeconfig, context=context))
        async with running(kube, settings) as runtime:
            for controller in controllers:
                runtime.start(controller)
            await asyncio.Event().wait()

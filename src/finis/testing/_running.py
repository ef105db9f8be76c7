"""Controllers that run beside a test, in a thread of their own."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace

from finis._base.errors import Conflict, NotServed
from finis._base.kind import Kind
from finis._client.client import Client
from finis._client.connect import connect
from finis._controller.controller import Controller
from finis._loop.context import LoopContext
from finis._loop.loop import Loop
from finis._manifests.crd import crd_for
from finis._run.serve import Runnable, loops_of, serve
from finis.testing._waiting import until


@contextlib.contextmanager
def running(
    *controllers: Runnable, kubeconfig: str | os.PathLike[str], namespace: str | None = None
) -> Iterator[None]:
    """Run controllers until the block ends, for one namespace or all.

    A controller's CRD is installed if the cluster lacks it. Whatever stops the controllers early is
    raised: by entering the block if it is a `lifespan`, and otherwise by leaving it.
    """
    with running_as(lambda loop: loop, controllers, kubeconfig, namespace):
        yield


@contextlib.contextmanager
def running_as(
    adapt: Callable[[Loop], Loop],
    controllers: Sequence[Runnable],
    kubeconfig: str | os.PathLike[str],
    namespace: str | None,
) -> Iterator[None]:
    """`running`, with each controller's main Loop changed by `adapt`."""
    names = {controller.name for controller in controllers}
    loops = [adapt(loop) if loop.name in names else loop for loop in loops_of(controllers)]
    started: Future[None] = Future()
    stopping: Future[None] = Future()

    async def main() -> None:
        async with connect(kubeconfig) as kube:
            for controller in controllers:
                if isinstance(controller, Controller):
                    await ensure_served(kube, controller.kind)
            await _serve(loops, kube, namespace, started, stopping)

    with ThreadPoolExecutor(1, "finis-controllers") as thread:
        serving = thread.submit(asyncio.run, main())
        try:
            wait([started, serving], return_when=FIRST_COMPLETED)
            if not serving.done():
                yield
        finally:
            stopping.set_result(None)
            serving.result()


async def _serve(
    loops: Sequence[Loop],
    kube: Client,
    namespace: str | None,
    started: Future[None],
    stopping: Future[None],
) -> None:
    entered: list[LoopContext] = []

    def enter(ctx: LoopContext) -> None:
        entered.append(ctx)
        if len(entered) == len(loops):
            started.set_result(None)

    serving = asyncio.current_task()
    assert serving
    event_loop = asyncio.get_running_loop()

    def stop(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # It has failed, and its loop is closed.
            event_loop.call_soon_threadsafe(serving.cancel)

    stopping.add_done_callback(stop)
    try:
        # No Lease: its renewals would be among the requests that a test counts.
        watched = (once_entered(loop, enter) for loop in loops)
        await serve(*watched, kube=kube, namespace=namespace, lease=False)
    except asyncio.CancelledError:
        if not stopping.done():
            raise


def once_entered(loop: Loop, tell: Callable[[LoopContext], None]) -> Loop:
    """The same Loop, which calls `tell` when its lifespan has been entered."""

    @contextlib.asynccontextmanager
    async def lifespan(ctx: LoopContext) -> AsyncIterator[None]:
        async with loop.lifespan(ctx) if loop.lifespan else contextlib.nullcontext():
            tell(ctx)
            yield

    return replace(loop, lifespan=lifespan)


async def ensure_served(kube: Client, kind: Kind) -> None:
    """Install a generated CRD where the kind is not served. One that exists is never changed."""

    async def served() -> bool:
        try:
            await kube.list(kind, metadata_only=True)
        except NotServed:
            kube._api.discovery.invalidate()
            return False
        return True

    if not await served():
        with contextlib.suppress(Conflict):
            await kube.create(crd_for(kind))
        _ = await until(served, f"{kind} to be served; does a CRD without that version exist?")

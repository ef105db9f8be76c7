"""One process's life: listen, fill the caches, win the Lease, work, stop, hand over."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from finis._client.client import Client
from finis._loop.election import Election
from finis._loop.lease import clock
from finis._loop.loop import Loop
from finis._loop.record.late import keep_as_orphans
from finis._loop.runtime import GRACE, Runtime, Settings
from finis._run.watchdog import Watchdog


async def operate(
    kube: Client, loops: Sequence[Loop], settings: Settings, election: Election | None
) -> None:
    """Run loops until cancelled or until the Lease is lost, and then stop them in good order."""
    try:
        async with AsyncExitStack() as stack:
            runtime = Runtime(kube, settings, election)
            stack.enter_context(Watchdog(runtime))
            if settings.listen:
                from finis._run.server import listening

                await stack.enter_async_context(listening(runtime, loops))
            # Before the caches fill: those that fill under the Lease need no second list.
            won = (
                await stack.enter_async_context(_campaign(election, runtime)) if election else None
            )
            await stack.enter_async_context(runtime.open())
            for loop in loops:
                runtime.start(loop)
            if won and not won.is_set():
                await won.wait()
                # A watch that lags would show objects that the last leader has since cleaned up,
                # and a pass would make their resources again, or clean up after a namesake.
                runtime.informers.start_over()
            runtime.active.set()
            await asyncio.Event().wait()
    except BaseExceptionGroup as group:
        # One cause, such as a failed lifespan, is raised as itself so that callers can catch it.
        cause: BaseException = group
        while isinstance(cause, BaseExceptionGroup) and len(cause.exceptions) == 1:
            cause = cause.exceptions[0]
        raise cause from cause.__cause__


@asynccontextmanager
async def _campaign(election: Election, runtime: Runtime) -> AsyncIterator[asyncio.Event]:
    """Gives an event that is set on winning. The Lease is renewed until the block has ended."""
    won = asyncio.Event()
    timer: asyncio.TimerHandle | None = None

    def cancel_at_deadline() -> None:
        # A bare timer, since that runs before the passes which replies woke during a pause. An
        # orderly stop takes several turns of the loop, in which they could start a handler.
        nonlocal timer
        if election.deadline is not None and (election.leading or not election.strict):
            left = min(election.deadline - clock(), election.duration / 3)
            pause = left if election.leading else 1
            timer = asyncio.get_running_loop().call_later(pause, cancel_at_deadline)
            return
        for running in runtime.passes():
            if running.task:
                running.task.cancel()

    async def hold() -> None:
        if not won.is_set():
            await election.stand_by()
            won.set()
        cancel_at_deadline()
        await election.keep()

    try:
        if await election.attempt():
            won.set()
        async with asyncio.TaskGroup() as tasks:
            holding = tasks.create_task(hold())
            try:
                yield won
            finally:
                with suppress(TimeoutError):
                    # Nobody is kept waiting if a process that is alone lets its Lease run out.
                    async with asyncio.timeout(GRACE if election.strict else 0):
                        while runtime.threads():
                            await asyncio.sleep(0.02)
                holding.cancel()
    finally:
        if timer:
            timer.cancel()
        # With a thread still at work, the Lease has to run out: the process ends before it does.
        if not runtime.threads():
            if late := runtime.late():
                await keep_as_orphans(runtime.api, late)
            await election.release()

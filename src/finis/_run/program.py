"""Running controllers as the whole program: logging, signals and exit codes."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack
from contextvars import Context
from functools import partial
from typing import Any, Literal, TypeAlias

from finis._base.errors import Error, Refused
from finis._client.client import Client
from finis._client.connect import connect
from finis._loop import threads
from finis._run import logs
from finis._run.load import loading
from finis._run.serve import Runnable, loops_of, serve

_log = logging.getLogger("finis")

# Passes get 10 s, and a Pod's default grace period is 30 s.
_STOP_SECONDS = 20
_THREAD_SECONDS = 2

# Controllers, or a function that makes them once there is a connection.
Source: TypeAlias = Sequence[Runnable] | Callable[[Client], Awaitable[Sequence[Runnable]]]


def run(
    *controllers: Runnable,
    kubeconfig: str | os.PathLike[str] | None = None,
    context: str | None = None,
    namespace: str | Sequence[str] | None = None,
    workers: int = 16,
    lease: str | Literal[False] | None = None,
    lease_duration: float = 15,
    shard: str | None = None,
    listen: str | Sequence[str] | None = None,
    log_format: Literal["text", "json"] | None = None,
    log_level: Literal["debug", "info", "warning", "error"] | None = None,
) -> None:
    """Run controllers and loops as the whole program. The options are those of `finis run`.

    It returns after SIGTERM. Ctrl-C exits with code 130, and a failure is logged and exits with 1.
    It logs to standard error, unless the program has set logging up and gives no `log_format`.

    Raises `Error` if `finis run` is importing the file, so call it like this:

        if __name__ == "__main__":
            finis.run(disks, namespace="shop", listen=":8080")
    """
    if loading.get():
        raise Error('it calls finis.run on import; put that under `if __name__ == "__main__":`')
    logs.set_up(log_format, log_level)
    code = main(
        controllers,
        partial(connect, kubeconfig, context=context),
        namespace=namespace,
        workers=workers,
        lease=lease,
        lease_duration=lease_duration,
        shard=shard,
        listen=listen,
    )
    if code:
        raise SystemExit(code)


def main(
    source: Source, opened: Callable[[], AbstractAsyncContextManager[Client]], **options: Any
) -> int:
    """Serve until a signal or a failure, and return the exit code."""

    async def program() -> None:
        if not callable(source):
            loops_of(source)
        async with opened() as kube:
            # Outages are waited out later. At the start, a wrong address is the likelier cause.
            await kube.resources()
            controllers = await source(kube) if callable(source) else source
            await serve(*controllers, kube=kube, **options)

    if _in_event_loop():
        raise Error("finis.run starts an event loop; inside one, use `await finis.serve(...)`")
    # By default a collection starts every 700 objects, and each hundredth walks all the caches.
    # The setting is the whole process's, so `serve` leaves it alone.
    gc.set_threshold(10_000)
    with _Ending() as ending, asyncio.Runner(loop_factory=_new_event_loop) as runner:
        runner.get_loop().set_default_executor(threads.Executor())
        task = runner.get_loop().create_task(program())
        ending.cancel_on_signals(task)
        try:
            runner.get_loop().run_until_complete(task)
        except asyncio.CancelledError:
            _log.info("stopped")
        except Exception as error:
            ours = isinstance(error, Error)
            said = str(error) if ours else f"{type(error).__name__}: {error}"
            _log.error("%s", said, exc_info=None if ours else error)
            ending.code = 2 if isinstance(error, Refused) else 1
        # Closing the event loop waits for `asyncio.to_thread` calls, even cancelled ones.
        ending.exit_after(_THREAD_SECONDS)
    return ending.code


def _new_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    loop = uvloop.new_event_loop()
    loop.set_exception_handler(_unless_hung_up)
    return loop


def _unless_hung_up(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """uvloop takes it for a bug if a socket closes as its TLS handshake ends. Callers are told."""
    closed = str(context.get("exception")).endswith("the handler is closed")
    if not (closed and context["message"] == "Fatal error on SSL protocol"):
        loop.default_exception_handler(context)


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class _Ending(ExitStack):
    """Sees to it that the process ends, whatever its handlers are doing."""

    code = 0

    def cancel_on_signals(self, task: asyncio.Task[None]) -> None:
        signalled = False

        def stop(name: str) -> None:
            _log.info("stopping on %s", name)
            task.cancel()

        # Not the event loop's own handlers: those never run while a handler blocks the loop.
        def on_signal(number: int, frame: object) -> None:
            nonlocal signalled
            if number == signal.SIGINT:
                self.code = 130
                if signalled:
                    os._exit(self.code)
            if not (signalled or task.done()):
                self.exit_after(_STOP_SECONDS)
                # A fresh context: the signal may have interrupted a pass, which logs would name.
                name = signal.Signals(number).name
                task.get_loop().call_soon_threadsafe(stop, name, context=Context())
            signalled = True

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                self.callback(signal.signal, number, signal.signal(number, on_signal))

    def exit_after(self, seconds: float) -> None:
        timer = threading.Timer(seconds, self._exit)
        timer.daemon = True
        timer.start()
        self.callback(timer.cancel)

    def _exit(self) -> None:
        _log.warning("exiting while a handler still runs; its object keeps its finalizers")
        os._exit(self.code)

"""The blocking twin of the client: each call runs on an event loop in another thread."""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    contextmanager,
    suppress,
)
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, overload

from finis._base.errors import Error
from finis._base.kind import Kind, Spec
from finis._base.objects import Object
from finis._client.client import Client
from finis._client.connect import connect as connect_async
from finis._kube.api import Patch

P = ParamSpec("P")
T = TypeVar("T")


class _Closed(Error):
    def __init__(self) -> None:
        super().__init__("the client is closed; use it inside its `with` block")


def _is_running_here(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


def _run(loop: asyncio.AbstractEventLoop, start: Callable[[], Awaitable[T]]) -> T:
    """Wait for a call on `loop`. If the wait is interrupted, so is the call."""
    if _is_running_here(loop):
        raise Error("the blocking client would block its own event loop; await `ctx.kube` here")
    tasks: list[asyncio.Future[T]] = []
    done = threading.Event()

    async def call() -> T:
        return await start()

    def begin() -> None:
        tasks.append(loop.create_task(call()))
        tasks[0].add_done_callback(lambda _: done.set())

    try:
        # This carries the caller's context variables to the task.
        loop.call_soon_threadsafe(begin)
    except RuntimeError:
        raise _Closed from None
    try:
        # In slices: a loop that is closed meanwhile never answers.
        while not done.wait(0.5):
            if loop.is_closed():
                raise _Closed
    except BaseException:
        # Nothing may be sent after the caller has moved on, so wait until the call has unwound.
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            done.wait(5)
        raise
    if tasks[0].cancelled():
        raise _Closed
    return tasks[0].result()


def _blocking(
    method: Callable[Concatenate[Client, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[SyncClient, P], T]:
    @functools.wraps(method)
    def call(self: SyncClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _run(self._loop, lambda: method(self._client, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[Client, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[SyncClient, P], Generator[T, None, None]]:
    @functools.wraps(method)
    def iterate(self: SyncClient, /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        stream = method(self._client, *args, **kwargs)
        try:
            while True:
                yield _run(self._loop, stream.__anext__)
        except StopAsyncIteration:
            return
        finally:
            # A forgotten iterator may be collected after its loop has ended, or on that loop.
            with suppress(Error):
                _run(self._loop, stream.aclose)

    return iterate


class SyncClient:
    """`finis.Client` without `await`. Any number of threads may share one.

        with finis.sync.connect(namespace="shop") as blocking:
            blocking.delete_and_wait(finis.kinds.ConfigMap, "settings")

    Each method takes, returns and raises what its namesake there does.
    """

    def __init__(self, client: Client, event_loop: asyncio.AbstractEventLoop) -> None:
        self._client = client
        self._loop = event_loop
        #: The API server's address.
        self.server = client.server

    @property
    def namespace(self) -> str:
        """The namespace of calls that name none."""
        return self._client.namespace

    @namespace.setter
    def namespace(self, namespace: str) -> None:
        self._client.namespace = namespace

    resource = _blocking(Client.resource)
    resources = _blocking(Client.resources)
    get = _blocking(Client.get)
    refresh = _blocking(Client.refresh)
    list = _blocking(Client.list)
    watch = _iterating(Client.watch)
    create = _blocking(Client.create)
    apply = _blocking(Client.apply)
    replace = _blocking(Client.replace)
    delete = _blocking(Client.delete)
    delete_and_wait = _blocking(Client.delete_and_wait)
    plan_delete = _blocking(Client.plan_delete)
    why = _blocking(Client.why)
    finalizer_owners = _blocking(Client.finalizer_owners)
    stuck = _blocking(Client.stuck)
    audit = _blocking(Client.audit)
    protect = _blocking(Client.protect)
    unprotect = _blocking(Client.unprotect)
    protections = _blocking(Client.protections)
    dependents = _blocking(Client.dependents)
    scan = _blocking(Client.scan)
    add_finalizer = _blocking(Client.add_finalizer)
    remove_finalizer = _blocking(Client.remove_finalizer)
    event = _blocking(Client.event)
    logs = _blocking(Client.logs)
    exec = _blocking(Client.exec)
    evict = _blocking(Client.evict)
    scale = _blocking(Client.scale)

    if TYPE_CHECKING:  # A ParamSpec would keep only the first overload.

        @overload
        def patch(
            self,
            target: Object[Spec],
            patch: Patch,
            /,
            *,
            subresource: str | None = None,
            dry_run: bool = False,
        ) -> Object[Spec]: ...

        @overload
        def patch(
            self,
            target: Kind[Spec],
            name: str,
            patch: Patch,
            /,
            *,
            namespace: str | None = None,
            subresource: str | None = None,
            dry_run: bool = False,
        ) -> Object[Spec]: ...

        def patch(self, *args: Any, **kwargs: Any) -> Any: ...

    else:
        patch = _blocking(Client.patch)


def _connecting(
    opener: Callable[P, AbstractAsyncContextManager[Client]],
) -> Callable[P, AbstractContextManager[SyncClient]]:
    @contextmanager
    @functools.wraps(opener)
    def connect(*args: P.args, **kwargs: P.kwargs) -> Iterator[SyncClient]:
        loop = asyncio.new_event_loop()
        stop = asyncio.Event()
        stack = AsyncExitStack()

        def serve() -> None:
            # On its way out the runner cancels other threads' calls and closes forgotten watches.
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(stop.wait())

        thread = threading.Thread(target=serve, name="finis", daemon=True)
        thread.start()
        try:
            client = _run(loop, lambda: stack.enter_async_context(opener(*args, **kwargs)))
            yield SyncClient(client, loop)
        finally:
            try:
                _run(loop, stack.aclose)
            finally:
                loop.call_soon_threadsafe(stop.set)
                thread.join()

    return connect


connect = _connecting(connect_async)

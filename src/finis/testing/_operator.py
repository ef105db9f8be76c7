"""One operator process, as the crash explorer runs it: each step can meet a fault."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from finis._base.errors import Error, Unreachable
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._client.client import Client
from finis._controller.controller import DONE, Controller
from finis._controller.errors import Failed, Interrupt, Pause
from finis._controller.reasons import is_fault, reason_for
from finis._controller.rules.conditions import reason_of
from finis._kube.transport import Transport
from finis._loop.context import LoopContext
from finis._loop.key import Key
from finis._loop.loop import Loop
from finis._run.serve import Runnable, loops_of, serve
from finis.names import RECORD_LABEL
from finis.testing._requests import Request
from finis.testing._running import once_entered
from finis.testing._script import Mishap, Script

_actor = contextvars.ContextVar("actor", default="")
_in_handler = contextvars.ContextVar("in_handler", default=False)


class _Crashed(BaseException):
    """Unwinds a pass of a process that is dead. No `Exception`, so that nothing retries."""


class Passed(NamedTuple):
    """What one pass of each Loop came to."""

    writes: list[str]
    # Why one did not get to its end.
    trouble: str | None


@dataclass
class _Driven:
    """A Loop over the sample's kind."""

    name: str
    ctx: LoopContext | None = None
    started: int = 0
    ended: int = 0
    trouble: str | None = None


class Operator:
    """Of the key's kind it handles that key alone, and retries only when it is told to."""

    def __init__(
        self,
        controllers: Sequence[Runnable],
        key: Key,
        script: Script,
        delete: Callable[[], Awaitable[None]],
    ) -> None:
        self.crashed = asyncio.Event()
        # The kinds that may hold the sample's children.
        self.watched: set[Kind] = set()
        self._changed = asyncio.Event()
        self._writes: list[str] = []
        self._key = key
        self._script = script
        self._delete = delete
        self._named = len(controllers) > 1
        self._driven: list[_Driven] = []
        self._loops = [loop for controller in controllers for loop in self._loops_of(controller)]

    async def serve(self, kube: Client, namespace: str | None) -> None:
        transport = cast("Transport", _Tap(kube._api.transport, self._write))
        client = Client(replace(kube._api, transport=transport), kube.namespace)
        await serve(*self._loops, kube=client, namespace=namespace, workers=1, lease=False)

    async def force_pass(self) -> Passed | None:
        """Run a pass now, as a resync would. Returns None if the process crashes first."""
        if not await self._lives_until(
            lambda: bool(self._driven) and all(d.ctx for d in self._driven)
        ):
            return None
        earlier, written = [(driven, driven.started) for driven in self._driven], len(self._writes)
        for driven in self._driven:
            assert driven.ctx
            driven.ctx.enqueue(self._key)
        if not await self._lives_until(lambda: all(d.ended > started for d, started in earlier)):
            return None
        troubles = (driven.trouble for driven in self._driven if driven.trouble)
        return Passed(self._writes[written:], next(troubles, None))

    def has_seen(self, written: Object) -> bool:
        def by(ctx: LoopContext | None) -> bool:
            if ctx is None or not ctx.cache(written.kind).ready:
                return False
            cached = self._cached(ctx)
            return cached is None or int(cached.resource_version) >= int(written.resource_version)

        return not self.crashed.is_set() and all(by(driven.ctx) for driven in self._driven)

    async def _lives_until(self, condition: Callable[[], bool]) -> bool:
        while not (self.crashed.is_set() or condition()):
            self._changed.clear()
            await self._changed.wait()
        return not self.crashed.is_set()

    def _cached(self, ctx: LoopContext) -> Object | None:
        return ctx.cache(self._key.kind).get(self._key.name, namespace=self._key.namespace)

    def _loops_of(self, controller: Runnable) -> list[Loop]:
        if isinstance(controller, Loop) and self._key.kind in controller.kinds:
            controller = replace(controller, handle=self._tapped(controller.handle, "handle"))
        elif isinstance(controller, Controller):
            controller = replace(
                controller,
                reconcile=controller.reconcile and self._tapped(controller.reconcile, "reconcile"),
                finalizers=[
                    replace(entry, cleanup=self._tapped(entry.cleanup, f"cleanup of {entry.name}"))
                    for entry in controller.finalizers
                ],
            )
        main, *others = loops_of([controller])
        if self._key.kind in main.kinds:
            main = self._drive(main)
        return [self._mortal(loop) for loop in (main, *others)]

    def _mortal(self, loop: Loop) -> Loop:
        async def handle(key: Key, ctx: LoopContext) -> float | None:
            _actor.set(f"[{loop.name}] " if self._named else "")
            try:
                if not self.crashed.is_set():
                    return await loop.handle(key, ctx)
            except* _Crashed:
                pass
            return None

        def lifespan(ctx: LoopContext) -> AbstractAsyncContextManager[object]:
            self._adopt_later_loops(ctx)
            return loop.lifespan(ctx) if loop.lifespan else nullcontext()

        return replace(loop, handle=handle, lifespan=lifespan)

    def _adopt_later_loops(self, ctx: LoopContext) -> None:
        """A Loop may start others at run time, as the Metacontroller does for each of its own."""
        start, stop = ctx.start, ctx.stop
        adopted: dict[Loop, Loop] = {}

        def start_adopted(loop: Loop) -> None:
            self._named = True
            [adopted[loop]] = self._loops_of(loop)
            start(adopted[loop])

        async def stop_adopted(loop: Loop) -> None:
            await stop(adopted.pop(loop, loop))
            self._driven[:] = [driven for driven in self._driven if driven.name != loop.name]

        vars(ctx).update(start=start_adopted, stop=stop_adopted)

    def _drive(self, loop: Loop) -> Loop:
        self._driven.append(driven := _Driven(loop.name))
        self.watched.update(watch.kind for watch in loop.watches)

        def entered(ctx: LoopContext) -> None:
            driven.ctx = ctx
            self._changed.set()

        async def handle(key: Key, ctx: LoopContext) -> float | None:
            if key != self._key:
                return None if key.kind == self._key.kind else await loop.handle(key, ctx)
            driven.started += 1
            try:
                await loop.handle(key, ctx)
            except Exception as error:
                driven.trouble = _words(error)
            else:
                reason = (now := self._cached(ctx)) and reason_of(now, loop.name)
                driven.trouble = f"{reason.reason}: {reason.message}" if reason else None
            driven.ended = driven.started
            self._changed.set()
            return None

        return once_entered(replace(loop, handle=handle), entered)

    def _tapped(self, handler: Callable[..., Any], role: str) -> Callable[..., Any]:
        async def call(*arguments: object) -> Any:
            name = _actor.get() + role
            await self._suffer(lambda: self._script.before(name))
            self._script.handler_runs()
            token = _in_handler.set(True)
            try:
                result = await call_either(handler, *arguments)
            except (Exception, Interrupt) as raised:
                stop = raised.cause if isinstance(raised, Failed) else raised
                how, detail = "stops", "its pass is over"
                if isinstance(stop, Exception | Pause):
                    how, detail = "fails" if is_fault(stop) else "stops", _words(stop)
                await self._ended(f"{name} {how}", detail)
                raise
            finally:
                _in_handler.reset(token)
            await self._ended(f"{name} returns{' DONE' if result is DONE else ''}", "")
            return result

        return call

    async def _ended(self, label: str, detail: str) -> None:
        text = f"{label}: {detail}" if detail else label
        await self._suffer(lambda: self._script.after_handler(label, text))

    async def _write(
        self, request: Request, what: str, repeatable: bool, send: Callable[[], Awaitable[bytes]]
    ) -> bytes:
        if _is_record(request):
            # The record is written outside passes too, and at no moment that could be found again.
            if self.crashed.is_set():
                raise Unreachable(f"cannot {what}: the process is dead")
            return await send()
        label = f"{_actor.get()}{request.verb} {request.resource}/{request.subresource}"
        await self._suffer(lambda: self._script.before(label))
        try:
            reply = await send()
            self._writes.append(what)
            mishap = await self._suffer(
                lambda: self._script.after_write(label, _actor.get() + what)
            )
        finally:
            if _in_handler.get():
                self._script.handler_runs()
        if mishap is not Mishap.LOST_REPLY:
            return reply
        # As the transport does when a connection breaks.
        if repeatable:
            return await send()
        raise Unreachable(f"cannot {what}: the connection was lost")

    async def _suffer(self, point: Callable[[], Mishap | None]) -> Mishap | None:
        if self.crashed.is_set():
            raise _Crashed
        mishap = point()
        if mishap in (Mishap.CRASH, Mishap.CRASH_AND_DELETE):
            self.crashed.set()
            self._changed.set()
            raise _Crashed
        if mishap is Mishap.DELETE:
            await self._delete()
        return mishap


class _Tap:
    """A transport whose writes go through `write`."""

    def __init__(self, transport: Transport, write: Callable[..., Awaitable[bytes]]) -> None:
        self._transport = transport
        self._write = write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    async def request(self, method: str, path: str, **options: Any) -> bytes:
        def send() -> Awaitable[bytes]:
            return self._transport.request(method, path, **options)

        if method == "GET" or "dryRun" in (options.get("params") or ()):
            return await send()
        request = Request(method, path, {}, {}, options.get("body") or b"")
        what = _describe(request, options["what"])
        return await self._write(request, what, options["repeatable"], send)


def _is_record(request: Request) -> bool:
    whole = request.resource == "secrets" and request.verb in ("create", "update")
    return whole and RECORD_LABEL in (request.json["metadata"].get("labels") or ())


def _words(stop: Exception | Pause) -> str:
    """With an exception's own text, which an object does not show."""
    if isinstance(stop, Error | Pause):
        return reason_for(stop).message
    return f"{type(stop).__name__}: {stop}".removesuffix(": ")


def _describe(request: Request, what: str) -> str:
    """Say which fields a patch is about, but never their values: they may be a Secret's."""
    if request.resource == "events":
        return "record an Event"
    if request.verb != "patch" or "kind" in (patch := request.json):
        return what
    if isinstance(patch, list):
        paths = [step["path"].split("/")[1:] for step in patch if step["op"] != "test"]
    else:
        paths = [[key] for key in patch] + [["metadata", key] for key in patch.get("metadata", ())]
    fields = {path[1 if path[0] == "metadata" and path[1:] else 0] for path in paths if path}
    return f"{what}: {', '.join(sorted(fields - {'metadata', 'uid', 'resourceVersion'}))}"


async def call_either(function: Callable[..., Any], *arguments: object) -> Any:
    """Await an `async def`, or run a plain function in a thread."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    result = await asyncio.to_thread(function, *arguments)
    return await result if inspect.isawaitable(result) else result

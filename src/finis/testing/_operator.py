"""One process of a controller, as the crash explorer runs it: each step can meet a fault."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from finis._base.errors import Unreachable
from finis._base.objects import Object
from finis._client.client import Client
from finis._controller.context import Context
from finis._controller.controller import DONE, Controller
from finis._controller.invoke import Handler
from finis._controller.needs import Need, Pause
from finis._controller.reasons import reason_for
from finis._controller.serve import serve
from finis._kube.transport import Transport
from finis._loop.context import LoopContext
from finis._loop.loop import Key, Loop
from finis._rules.conditions import reason_of
from finis.testing._requests import Request
from finis.testing._running import once_entered
from finis.testing._script import Mishap, Script

_in_handler = contextvars.ContextVar("in_handler", default=False)


class _Crashed(BaseException):
    """Unwinds a pass of a process that is dead. No `Exception`, so that nothing retries."""


@dataclass(frozen=True)
class Passed:
    """A pass that ended."""

    number: int
    seen: Object | None
    # Why it did not get to its end, if it did not.
    trouble: str | None


class Operator:
    """Runs passes for one key only, and sets no timers: whoever holds it asks for each retry."""

    def __init__(
        self,
        controller: Controller,
        key: Key,
        script: Script,
        delete: Callable[[], Awaitable[None]],
    ) -> None:
        self.crashed = asyncio.Event()
        self.changed = asyncio.Event()
        self.ctx: LoopContext | None = None
        self.started = 0
        self.last: Passed | None = None
        self.writes: list[str] = []
        self._controller = controller
        self._key = key
        self._script = script
        self._delete = delete

    async def serve(self, kube: Client, namespace: str | None) -> None:
        controller = self._controller
        tapped = replace(
            controller,
            reconcile=controller.reconcile and self._tapped(controller.reconcile, "reconcile"),
            finalizers=[
                replace(entry, cleanup=self._tapped(entry.cleanup, f"cleanup of {entry.name}"))
                for entry in controller.finalizers
            ],
        )
        main, *others = tapped.loops()
        loops = [once_entered(self._guarded(main), self._entered), *map(self._guarded, others)]
        transport = cast("Transport", _Tap(kube._api.transport, self._write))
        client = Client(replace(kube._api, transport=transport), kube.namespace)
        await serve(*loops, kube=client, namespace=namespace, workers=1)

    def _entered(self, ctx: LoopContext) -> None:
        self.ctx = ctx
        self.changed.set()

    def _guarded(self, loop: Loop) -> Loop:
        is_main = loop.name == self._controller.name

        async def handle(key: Key, ctx: LoopContext) -> float | None:
            if self.crashed.is_set() or (is_main and key != self._key):
                return None
            try:
                return await (self._pass(loop, ctx) if is_main else loop.handle(key, ctx))
            except* _Crashed:
                pass
            return None

        return replace(loop, handle=handle)

    async def _pass(self, loop: Loop, ctx: LoopContext) -> None:
        key = self._key
        self.started = number = self.started + 1
        seen = ctx.cache(key.kind).get(key.name, namespace=key.namespace)
        try:
            await loop.handle(key, ctx)
        except Exception as error:
            trouble: str | None = reason_for(error).message
        else:
            now = ctx.cache(key.kind).get(key.name, namespace=key.namespace)
            reason = reason_of(now, self._controller.name) if now else None
            trouble = f"{reason.reason}: {reason.message}" if reason else None
        self.last = Passed(number, seen, trouble)
        self.changed.set()

    def _tapped(self, handler: Handler, name: str) -> Handler:
        async def call(obj: Object, ctx: Context) -> Any:
            await self._suffer(lambda: self._script.before(name))
            self._script.handler_runs()
            token = _in_handler.set(True)
            try:
                result = await call_either(handler, obj, ctx)
            except (Exception, Need, Pause) as stop:
                if isinstance(stop, Need):
                    how, detail = "stops for the server, to run again", ""
                else:
                    reason = reason_for(stop)
                    how, detail = "fails" if reason.reason == "Error" else "stops", reason.message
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
        label = f"{request.verb} {request.resource}/{request.subresource}"
        await self._suffer(lambda: self._script.before(label))
        try:
            reply = await send()
            self.writes.append(what)
            mishap = await self._suffer(lambda: self._script.after_write(label, what))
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
            self.changed.set()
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

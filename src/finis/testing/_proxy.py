"""A proxy in front of an API server that records requests and injects faults."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import ssl
import tempfile
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from http import HTTPStatus
from pathlib import Path
from typing import Self, TypeVar, Unpack

import aiohttp
from aiohttp import web

from finis._base.errors import InputError
from finis._kube.config import load
from finis.testing._binaries import PlaneError
from finis.testing._credentials import new_authority, write_kubeconfig
from finis.testing._relay import Exchange, Relay, Rule
from finis.testing._requests import Match, Request, matcher

T = TypeVar("T")


class Fault:
    """A fault that is in force until `release`, or until its `with` block ends."""

    def __init__(self, rule: Rule, end: Callable[[], None]) -> None:
        self._rule = rule
        self._end = end

    @property
    def requests(self) -> list[Request]:
        """The requests that it has struck."""
        return list(self._rule.hit)

    @property
    def hits(self) -> int:
        """How many requests it has struck."""
        return len(self._rule.hit)

    def release(self) -> None:
        """End the fault, and let whatever it holds go on."""
        self._end()

    def drop(self) -> None:
        """End a `pause`, and close the connections of the requests that it holds."""
        self._rule.dropped = True
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class FaultProxy:
    """Stands between its own `kubeconfig` and the cluster of the one that it is given.

        with FaultProxy(plane.kubeconfig) as proxy:
            proxy.fail(429, times=2, verb="write")

    It runs in a thread of its own, so the same calls serve plain and async tests. A fault is in
    force when its call returns. `times=None` means until it is released.
    """

    kubeconfig: Path
    server: str

    def __init__(self, kubeconfig: str | os.PathLike[str], *, namespace: str | None = None) -> None:
        self._config = load(kubeconfig)
        self._namespace = namespace or self._config.namespace
        self._stack = contextlib.ExitStack()
        self._loop: asyncio.AbstractEventLoop | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="finis-proxy-")))
            ready: Future[None] = Future()
            thread = stack.enter_context(ThreadPoolExecutor(1, "finis-proxy"))
            serving = thread.submit(asyncio.run, self._serve(folder, ready))
            wait([ready, serving], return_when=FIRST_COMPLETED)
            # What went wrong in the thread, a `where` that raised for one, fails the test.
            stack.callback(serving.result)
            stack.callback(self._stop)
            if serving.done():
                serving.result()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def requests(self, **match: Unpack[Match]) -> list[Request]:
        """The matching requests since the start or the last `forget`, oldest first."""
        return list(filter(matcher(match), list(self._relay.record)))

    def count(self, **match: Unpack[Match]) -> int:
        """How many `requests` match."""
        return len(self.requests(**match))

    def forget(self) -> None:
        """Empty the list that `requests` and `count` read."""
        self._relay.record.clear()

    def fail(
        self,
        code: int,
        *,
        times: int | None = 1,
        retry_after: int | None = None,
        **match: Unpack[Match],
    ) -> Fault:
        """Answer with this HTTP status. The server never sees the request."""
        if code < 400 or code not in list(HTTPStatus):
            raise InputError(f"{code} is not the HTTP status of a failure, such as 429 or 500")
        return self._add(Rule("fail", matcher(match), times, code, retry_after))

    def drop_reply(self, *, times: int | None = 1, **match: Unpack[Match]) -> Fault:
        """Let a request succeed, by default a write, and close the connection without a reply."""
        return self._add(Rule("drop-reply", matcher({"verb": "write", **match}), times))

    def pause(self, *, after: bool = False, times: int | None = 1, **match: Unpack[Match]) -> Fault:
        """Hold a request until released: before the server sees it, or `after` it has acted."""
        return self._add(Rule("pause-reply" if after else "pause", matcher(match), times))

    def hold_watches(self, **match: Unpack[Match]) -> Fault:
        """Keep back the events of open and future watches, and deliver them when released."""
        return self._add(Rule("hold", matcher(match)))

    def cut(self, **match: Unpack[Match]) -> Fault:
        """Break requests under way and every new one, until released."""
        rule = Rule("cut", matcher(match))
        fault = self._add(rule)
        self._each(rule.matches, Exchange.cut, watches=False)
        return fault

    def cut_watches(self, **match: Unpack[Match]) -> int:
        """Break the connections of open watches. Returns how many there were."""
        return self._each(matcher(match), Exchange.cut)

    def stall_watches(self, **match: Unpack[Match]) -> int:
        """Leave open watches open and silent for good, as a dead connection is."""
        return self._each(matcher(match), lambda exchange: setattr(exchange, "stalled", True))

    def expire_watches(self, **match: Unpack[Match]) -> int:
        """End open watches with a 410 event. What `hold_watches` kept back from them is lost."""

        def expire(exchange: Exchange) -> None:
            assert exchange.stream
            exchange.stream.reschedule(0)
            exchange.stream = None

        return self._each(matcher(match), expire)

    def _add(self, rule: Rule) -> Fault:
        def end() -> None:
            if not rule.released.is_set():
                self._relay.rules.remove(rule)
                rule.released.set()

        self._call(lambda: self._relay.rules.append(rule))
        return Fault(rule, lambda: self._call(end) if self._loop else None)

    def _each(
        self,
        matches: Callable[[Request], bool],
        act: Callable[[Exchange], None],
        *,
        watches: bool = True,
    ) -> int:
        def on_loop() -> int:
            chosen = [
                exchange
                for exchange in self._relay.exchanges
                if (exchange.stream or not watches) and matches(exchange.request)
            ]
            for exchange in chosen:
                act(exchange)
            return len(chosen)

        return self._call(on_loop)

    def _call(self, function: Callable[[], T]) -> T:
        async def call() -> T:
            return function()

        if self._loop is None:
            raise PlaneError("the fault proxy is not running: use it inside its `with` block")
        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def _stop(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._stopping.set)

    async def _serve(self, folder: Path, ready: Future[None]) -> None:
        authority, token = new_authority(), secrets.token_hex()
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1", "localhost").configure_cert(tls)
        self._stopping = asyncio.Event()
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            max_field_size=1 << 18,
        )
        async with session, asyncio.TaskGroup() as tasks:
            self._relay = Relay(self._config, session, tasks, token)
            server = web.Server(self._relay.handle, handler_cancellation=True, access_log=None)
            loop = asyncio.get_running_loop()
            listener = await loop.create_server(server, "127.0.0.1", 0, ssl=tls, backlog=1024)
            try:
                self.server = f"https://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
                self.kubeconfig = write_kubeconfig(
                    folder / "kubeconfig",
                    self.server,
                    authority.cert_pem.bytes(),
                    {"token": token},
                    self._namespace,
                )
                self._loop = loop
                ready.set_result(None)
                await self._stopping.wait()
            finally:
                self._loop = None
                listener.close()
                for connection in server.connections:
                    if connection.transport:
                        connection.transport.abort()
                for rule in self._relay.rules:
                    rule.dropped = True
                    rule.released.set()
                await server.shutdown(1)
                await session.close()

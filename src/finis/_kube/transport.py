"""HTTP to one API server: credentials, queueing, time limits, retries and warnings."""

from __future__ import annotations

import asyncio
import base64
import copy
import logging
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from urllib.parse import urlencode

import msgspec

from finis._base.backoff import backoff
from finis._base.errors import ApiError, Error, InputError, Unreachable
from finis._kube import replies, startup
from finis._kube.auth import Credentials, Identity
from finis._kube.config import Config
from finis._kube.pool import Pool
from finis._kube.replies import RETRIES, refusal, retries_after, retry_after
from finis._kube.route import Route
from finis._kube.throttle import Throttle
from finis._kube.wire import Connection, NoAnswer

JSON = "application/json"

_log = logging.getLogger("finis")
_FAULTS = (NoAnswer, TimeoutError)


class _Shared(msgspec.Struct):
    """What the pools of one connection know together."""

    on_warning: Callable[[str], None]
    warned: set[str] = set()
    counters: list[Callable[[str, int], None]] = []
    # The last Date header, and the monotonic time at which it first came.
    date: bytes = b""
    dated: float = 0.0
    answered: bool = False
    # Each lost connection may be a restart. How many there were, and how many there had been when
    # the server was last found to have started.
    losses: int = 0
    recovered: int = 0


class Transport:
    """Create it, use it and close it on one event loop."""

    def __init__(
        self,
        config: Config,
        *,
        request_timeout: float | None = 30,
        watch_timeout: float = 60,
        concurrency: int = 32,
        throttle: Throttle | None = None,
        on_warning: Callable[[str], None] | None = None,
    ) -> None:
        self.config = config
        self.server = str(config.server).rstrip("/")
        self.watch_timeout = watch_timeout
        self._timeout = request_timeout or math.inf
        self._route = Route(config)
        self._clock = asyncio.get_running_loop().time
        self._credentials = Credentials(config)
        self._shared = _Shared(on_warning or _log_warning)
        self._slots = asyncio.Semaphore(concurrency)
        self._throttle = throttle
        self._pools: list[Pool] = []
        self._calls, self._watches = self._pool(), self._pool()

    def for_lease(self) -> Transport:
        """The same connection with a queue and a pool of its own. It closes with this one."""
        other = copy.copy(self)
        other._slots = asyncio.Semaphore(4)
        other._throttle = None
        other._calls = self._pool()
        return other

    async def close(self) -> None:
        for pool in self._pools:
            pool.close()
        await self._credentials.close()
        # Sockets close at the event loop's next turn, and those under a proxy's TLS a turn later.
        for _ in range(2):
            await asyncio.sleep(0)

    def count_requests(self, counter: Callable[[str, int], None]) -> None:
        """Tell `counter` each attempt's method (or WATCH) and status, which is 0 for no answer."""
        self._shared.counters.append(counter)

    def server_now(self) -> datetime:
        """The server's clock, to about a second; ours until the server has answered."""
        then = replies.moment(self._shared.date)
        since = timedelta(seconds=time.monotonic() - self._shared.dated)
        return then + since if then else datetime.now(UTC)

    async def has_started(self, what: str) -> bool:
        shared, losses = self._shared, self._shared.losses
        get = partial(self.request, "GET", what=what, accept="*/*", repeatable=True, probe=True)
        if started := await startup.has_started(get):
            shared.recovered = max(shared.recovered, losses)
        return started

    async def request(
        self,
        method: str,
        path: str,
        *,
        what: str,
        params: Mapping[str, str] | None = None,
        body: bytes | None = None,
        content_type: str = JSON,
        accept: str = JSON,
        repeatable: bool,
        sensitive: bool = False,
        quiet: bool = False,
        probe: bool = False,
        before_send: Callable[[], None] | None = None,
    ) -> bytes:
        """The body of a successful reply. `what` completes "cannot ..." in an error.

        Only a `repeatable` request is sent again once the server may have acted on it. With
        `sensitive`, errors and warnings leave out whatever could quote the body. `quiet` drops the
        server's warnings. A `probe` takes a 403 at its word, even after a lost connection.
        """
        target, pool, clock = self._target(path, params, what), self._calls, self._clock
        media_type = None if body is None else content_type
        deadline, failures, renewed = 0.0, 0, False
        error: ApiError | Unreachable
        while True:
            if self._throttle:
                await self._throttle.take()
            async with self._slots:
                identity, recovered = await self._credentials.current(), self._shared.recovered
                deadline = deadline or clock() + self._timeout
                limit = max(deadline, clock() + min(1, self._timeout))
                headers = self._route.headers + identity.headers(accept, media_type)
                try:
                    reply = await pool.take(identity.tls, limit, writing=method != "GET")
                    try:
                        # After connecting, which may have taken the rest of a Lease.
                        if before_send:
                            before_send()
                        reply.send(method, target, headers, body)
                        content = await reply.whole(limit)
                    finally:
                        pool.give_back(reply)
                except _FAULTS as fault:
                    error = self._lost(pool, method, what, fault, self._timeout)
                    # A server that has never answered is more likely misnamed than restarting.
                    retries, asked = RETRIES if self._shared.answered else 1, 0.0
                    if not _may_retry(fault, repeatable):
                        retries = 0
                else:
                    self._note(method, reply)
                    if not quiet and b"warning" in reply.headers:
                        self._warn(reply, what if sensitive else None)
                    if reply.status < 300:
                        return content
                    error = refusal(what, reply, content, sensitive)
                    retries, asked = retries_after(error, reply, repeatable), retry_after(reply)
            if isinstance(error, ApiError) and error.code == 401 and not renewed:
                renewed = True
                if await self._credentials.renew(identity) is not identity:
                    continue
            if (
                isinstance(error, ApiError)
                and not probe
                and self._may_be_starting(error, recovered)
            ):
                # Even if it has started by now, it may not have when it refused.
                if await self.has_started(what) and clock() < deadline:
                    continue
                error, retries = startup.as_outage(error, what), RETRIES
            failures += 1
            pause = max(asked, backoff(failures, first=0.1, most=2))
            if failures > retries or clock() + pause >= deadline:
                raise error
            await asyncio.sleep(pause)

    @asynccontextmanager
    async def stream(
        self, path: str, *, what: str, params: Mapping[str, str], accept: str
    ) -> AsyncIterator[Callable[[], Awaitable[bytes]]]:
        """Open a watch, in one attempt. Gives a function that reads what came, or b"" at the end.

        Silence for `watch_timeout` seconds raises `Unreachable`.
        """
        target, silence = self._target(path, params, what), self.watch_timeout
        identity, renewed = await self._credentials.current(), False
        while True:
            recovered, headers = self._shared.recovered, identity.headers(accept, None)
            async with self._opened("GET", target, identity, headers, what, silence) as reply:
                self._note("WATCH", reply)
                self._warn(reply, None)
                if reply.status == 200:
                    yield partial(self._read, reply, what, silence)
                    return
                error, refused = await self._refusal(reply, what), identity
            if error.code == 401 and not renewed:
                identity, renewed = await self._credentials.renew(refused), True
                if identity is not refused:
                    continue
            if not self._may_be_starting(error, recovered):
                raise error
            if not await self.has_started(what):
                raise startup.as_outage(error, what)

    @asynccontextmanager
    async def websocket(
        self, path: str, *, what: str, protocol: str, before_send: Callable[[], None] | None
    ) -> AsyncIterator[Connection]:
        """Opening one starts a command, so it is tried again only after a 401."""
        target = self._target(path, None, what)
        upgrade = (
            "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
            f"Sec-WebSocket-Key: {base64.b64encode(os.urandom(16)).decode()}\r\n"
            f"Sec-WebSocket-Protocol: {protocol}\r\n"
        ).encode()
        identity, renewed = await self._credentials.current(), False
        while True:
            headers = identity.headers("*/*", None) + upgrade
            async with self._opened(
                "GET", target, identity, headers, what, self._timeout, before_send=before_send
            ) as reply:
                if reply.status == 101:
                    yield reply
                    return
                error, stale = await self._refusal(reply, what), identity
            if error.code == 401 and not renewed:
                identity, renewed = await self._credentials.renew(stale), True
            if identity is stale:
                raise error

    @asynccontextmanager
    async def forward(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes
    ) -> AsyncIterator[tuple[Connection, Callable[[], Awaitable[bytes]]]]:
        """Send another program's request as our own. Its retries and time limits are its affair.

        Gives the head of the reply, and a function that reads its body as `stream`'s does.
        """
        what, identity = f"{method} {path}", await self._credentials.current()
        own = identity.headers(headers.get("Accept", "*/*"), headers.get("Content-Type"))
        target = self._target(path, None, what)
        async with self._opened(method, target, identity, own, what, self._timeout, body) as reply:
            yield reply, partial(self._read, reply, what, math.inf)

    @asynccontextmanager
    async def _opened(
        self,
        method: str,
        target: str,
        identity: Identity,
        headers: bytes,
        what: str,
        seconds: float,
        body: bytes | None = None,
        before_send: Callable[[], None] | None = None,
    ) -> AsyncIterator[Connection]:
        """A connection, outside the queue, on which the head of the reply has come."""
        pool, limit, reply = self._watches, self._clock() + seconds, None
        try:
            try:
                reply = await pool.take(identity.tls, limit, writing=True)
                if before_send:
                    before_send()
                reply.send(method, target, self._route.headers + headers, body)
                await reply.head(limit)
            except _FAULTS as fault:
                counted = "WATCH" if "watch=true" in target else method
                raise self._lost(pool, counted, what, fault, seconds) from None
            yield reply
        finally:
            if reply:
                pool.give_back(reply)

    async def _read(self, reply: Connection, what: str, silence: float) -> bytes:
        try:
            return await reply.read(self._clock() + silence)
        except _FAULTS as fault:
            raise self._lost(self._watches, None, what, fault, silence) from None

    async def _refusal(self, reply: Connection, what: str) -> ApiError:
        try:
            return refusal(what, reply, await reply.whole(self._clock() + self._timeout), False)
        except _FAULTS as fault:
            raise self._lost(self._watches, None, what, fault, self._timeout) from None

    def _may_be_starting(self, error: ApiError, recovered: int) -> bool:
        """Whether a starting server may have refused, given what was known when it was asked."""
        return error.code == 403 and recovered < self._shared.losses

    def _pool(self) -> Pool:
        self._pools.append(Pool(self._route))
        return self._pools[-1]

    def _target(self, path: str, params: Mapping[str, str] | None, what: str) -> str:
        if self._calls.closed:
            raise Error(f"cannot {what}: the client is closed; use it inside its `with` block")
        # Names are quoted by now, but a plural is as an extension server's discovery gave it.
        if " " in path or not path.isprintable():
            raise InputError(f"cannot {what}: {path!r} is no path")
        return f"{self._route.prefix}{path}{_query(*params.items()) if params else ''}"

    def _note(self, method: str, reply: Connection) -> None:
        shared = self._shared
        shared.answered = True
        if (date := reply.headers.get(b"date")) and date != shared.date:
            shared.date, shared.dated = date, time.monotonic()
        for counter in shared.counters:
            counter(method, reply.status)

    def _warn(self, reply: Connection, secret: str | None) -> None:
        shared = self._shared
        for text in replies.warnings(reply):
            if secret:
                text = f"{secret}: the server's warning is withheld, since it may quote data"
            if text not in shared.warned:
                if len(shared.warned) >= 1000:
                    shared.warned.clear()
                shared.warned.add(text)
                shared.on_warning(text)

    def _lost(
        self, pool: Pool, method: str | None, what: str, fault: Exception, waited: float
    ) -> Unreachable:
        self._shared.losses += 1
        pool.discard_open()
        if method:
            for counter in self._shared.counters:
                counter(method, 0)
        proxy = self._route.proxy
        via = f" through the proxy {proxy.with_user(None)}" if proxy else ""
        why = fault if isinstance(fault, NoAnswer) else f"no answer in {waited:g} s"
        return Unreachable(f"cannot {what}: {self.server}{via}: {why}")


def _may_retry(fault: Exception, repeatable: bool) -> bool:
    if isinstance(fault, NoAnswer):
        return (repeatable or not fault.sent) and not fault.lasting
    return repeatable


@lru_cache(maxsize=32)
def _query(*params: tuple[str, str]) -> str:
    return f"?{urlencode(params)}"


def _log_warning(text: str) -> None:
    _log.warning("the server warns: %s", text)

"""HTTP to one API server: credentials, queueing, time limits, retries and warnings."""

from __future__ import annotations

import asyncio
import copy
import logging
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import lru_cache, partial
from urllib.parse import urlencode

import aiohttp
from yarl import URL

from finis._base.backoff import backoff
from finis._base.errors import ApiError, Error, Unreachable
from finis._kube import replies, startup
from finis._kube.auth import Credentials, Identity
from finis._kube.config import Config
from finis._kube.pool import Pool, SocksPool, send_once
from finis._kube.proxy import proxy_for
from finis._kube.replies import RETRIES, refusal, retries_after, retry_after
from finis._kube.status import explain
from finis._kube.throttle import Throttle

JSON = "application/json"

_log = logging.getLogger("finis")
_FAULTS = (aiohttp.ClientError, OSError)
_NOTHING_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_LASTING = (aiohttp.ClientSSLError, aiohttp.ClientHttpProxyError)


@dataclass(slots=True)
class _Shared:
    """What the pools of one connection know together."""

    on_warning: Callable[[str], None]
    warned: set[str] = field(default_factory=set)
    counters: list[Callable[[str, int], None]] = field(default_factory=list)
    # The last Date header, and the monotonic time at which it first came.
    date: str = ""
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
        self.server = str(config.server).rstrip("/")
        self._base, self._prefix = config.server, config.server.raw_path.rstrip("/")
        self.watch_timeout = watch_timeout
        self._timeout = request_timeout or math.inf
        self._limits = aiohttp.ClientTimeout(
            total=request_timeout or None, sock_connect=min(10, self._timeout * 0.9)
        )
        self._proxy = proxy = proxy_for(config.server, config.cluster.proxy_url, os.environ)
        self._socks = proxy if proxy and proxy.scheme.startswith("socks") else None
        secure = config.server.scheme == "https"
        self._server_name = (secure and config.cluster.tls_server_name) or None
        self._credentials = Credentials(config)
        self._shared = _Shared(on_warning or _log_warning)
        self._slots = asyncio.Semaphore(concurrency)
        self._throttle = throttle
        self._sessions: list[aiohttp.ClientSession] = []
        self._calls = self._session()
        self._watches = self._session()
        self._sockets = self._session(replies.upgraded)

    def for_lease(self) -> Transport:
        """The same connection with a queue and a pool of its own. It closes with this one."""
        other = copy.copy(self)
        other._slots = asyncio.Semaphore(4)
        other._throttle = None
        other._calls = self._session()
        return other

    async def close(self) -> None:
        await asyncio.gather(
            self._credentials.close(), *(session.close() for session in self._sessions)
        )

    def count_requests(self, counter: Callable[[str, int], None]) -> None:
        """Tell `counter` each attempt's method (or WATCH) and status, which is 0 for no answer."""
        self._shared.counters.append(counter)

    def server_now(self) -> datetime:
        """The server's clock, to about a second; ours until the server has answered."""
        try:
            then = parsedate_to_datetime(self._shared.date).astimezone(UTC)
        except ValueError:
            return datetime.now(UTC)
        return then + timedelta(seconds=time.monotonic() - self._shared.dated)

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
        url = self._url(path, params)
        media_type = None if body is None else content_type
        limits, deadline, failures, renewed = self._limits, 0.0, 0, False
        error: ApiError | Unreachable
        while True:
            if self._throttle:
                await self._throttle.take()
            async with self._slots:
                identity = await self._credentials.current()
                if before_send:
                    before_send()
                if not deadline:
                    deadline = time.monotonic() + self._timeout
                elif limits.total:
                    left = max(deadline - time.monotonic(), min(1, self._timeout))
                    limits = aiohttp.ClientTimeout(total=left, sock_connect=limits.sock_connect)
                headers, recovered = identity.headers(accept, media_type), self._shared.recovered
                try:
                    async with await self._send(
                        self._calls, method, url, identity, headers, body, limits, what
                    ) as reply:
                        content = await reply.read()
                except _FAULTS as fault:
                    error = self._lost(self._calls, method, what, fault, self._timeout)
                    safe = repeatable or isinstance(fault, _NOTHING_SENT)
                    # A server that has never answered is more likely misnamed than restarting.
                    retries = RETRIES if self._shared.answered else 1
                    if not safe or isinstance(fault, _LASTING):
                        retries = 0
                    asked = 0.0
                else:
                    self._note(method, reply)
                    if not quiet:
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
                if await self.has_started(what) and time.monotonic() < deadline:
                    continue
                error, retries = startup.as_outage(error, what), RETRIES
            failures += 1
            pause = max(asked, backoff(failures, first=0.1, most=2))
            if failures > retries or time.monotonic() + pause >= deadline:
                raise error
            await asyncio.sleep(pause)

    @asynccontextmanager
    async def stream(
        self, path: str, *, what: str, params: Mapping[str, str], accept: str
    ) -> AsyncIterator[Callable[[], Awaitable[bytes]]]:
        """Open a watch, in one attempt. Gives a function that reads what came, or b"" at the end.

        Silence for `watch_timeout` seconds raises `Unreachable`.
        """
        url = self._url(path, params)
        silence = self.watch_timeout
        limits = aiohttp.ClientTimeout(sock_connect=self._limits.sock_connect, sock_read=silence)
        identity, renewed = await self._credentials.current(), False
        while True:
            headers, recovered = identity.headers(accept, None), self._shared.recovered
            try:
                # sock_read does not cover a proxy that accepts the connection and says nothing.
                async with asyncio.timeout(silence):
                    reply = await self._send(
                        self._watches, "GET", url, identity, headers, None, limits, what
                    )
                if reply.status != 200:
                    async with reply:
                        content = await reply.read()
            except _FAULTS as fault:
                raise self._lost(self._watches, "WATCH", what, fault, silence) from None
            self._note("WATCH", reply)
            self._warn(reply, None)
            if reply.status == 200:
                break
            error, refused = refusal(what, reply, content, False), identity
            if error.code == 401 and not renewed:
                identity, renewed = await self._credentials.renew(refused), True
                if identity is not refused:
                    continue
            if not self._may_be_starting(error, recovered):
                raise error
            if not await self.has_started(what):
                raise startup.as_outage(error, what)

        async def read() -> bytes:
            try:
                return await reply.content.readany()
            except _FAULTS as fault:
                raise self._lost(self._watches, None, what, fault, silence) from None

        try:
            yield read
        finally:
            # Unless the stream has ended. A polite TLS shutdown would wait on a dead peer, or
            # outlive the event loop.
            if reply.connection and reply.connection.transport:
                reply.connection.transport.abort()
            reply.release()

    async def websocket(
        self, path: str, *, what: str, protocol: str, before_send: Callable[[], None] | None
    ) -> aiohttp.ClientWebSocketResponse:
        """Opening one starts a command, so it is tried again only after a 401."""
        identity, renewed = await self._credentials.current(), False
        while True:
            if before_send:
                before_send()
            try:
                async with asyncio.timeout(self._limits.total):
                    return await self._sockets.ws_connect(
                        self._url(path, None),
                        protocols=[protocol],
                        headers=identity.common,
                        ssl=identity.tls,
                        server_hostname=self._server_name,
                        proxy=None if self._socks else self._proxy,
                    )
            except replies.NotUpgraded as refused:
                stale = identity
                if refused.reply.status == 401 and not renewed:
                    identity, renewed = await self._credentials.renew(stale), True
                if identity is stale:
                    raise refusal(what, refused.reply, refused.content, False) from None
            except _FAULTS as fault:
                raise self._lost(self._sockets, "GET", what, fault, self._timeout) from None

    async def forward(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes
    ) -> aiohttp.ClientResponse:
        """Send another program's request as our own. Its retries and time limits are its affair."""
        what, url = f"{method} {path}", self._url(path, None)
        identity = await self._credentials.current()
        own = identity.headers(headers.get("Accept", "*/*"), headers.get("Content-Type"))
        limits = aiohttp.ClientTimeout(sock_connect=self._limits.sock_connect)
        try:
            async with asyncio.timeout(self._limits.total):
                return await self._send(
                    self._watches, method, url, identity, own, body or None, limits, what
                )
        except _FAULTS as fault:
            raise self._lost(self._watches, method, what, fault, self._timeout) from None

    def _may_be_starting(self, error: ApiError, recovered: int) -> bool:
        """Whether a starting server may have refused, given what was known when it was asked."""
        return error.code == 403 and recovered < self._shared.losses

    def _session(self, *middlewares: aiohttp.ClientMiddlewareType) -> aiohttp.ClientSession:
        session = aiohttp.ClientSession(
            connector=SocksPool(self._socks) if self._socks else Pool(),
            cookie_jar=aiohttp.DummyCookieJar(),
            # The server's warnings are headers, and there can be many, and long ones.
            max_field_size=1 << 18,
            max_headers=10_000,
            middlewares=(*middlewares, send_once),
        )
        self._sessions.append(session)
        return session

    def _url(self, path: str, params: Mapping[str, str] | None) -> URL:
        # From its parts, which spares each request the parsing of a URL.
        base, (path, _, query) = self._base, path.partition("?")
        return URL.build(
            scheme=base.scheme,
            authority=base.raw_authority,
            path=self._prefix + path,
            query_string=_query(*params.items()) if params else query,
            encoded=True,
        )

    def _send(
        self,
        session: aiohttp.ClientSession,
        method: str,
        url: URL,
        identity: Identity,
        headers: Mapping[str, str],
        body: bytes | None,
        limits: aiohttp.ClientTimeout,
        what: str,
    ) -> Awaitable[aiohttp.ClientResponse]:
        if session.closed:
            raise Error(f"cannot {what}: the client is closed; use it inside its `with` block")
        return session.request(
            method,
            url,
            data=body,
            headers=headers,
            ssl=identity.tls,
            server_hostname=self._server_name,
            proxy=None if self._socks else self._proxy,
            timeout=limits,
            # A redirect would take the credentials to wherever it points.
            allow_redirects=False,
            # aiohttp never sends these again, so they are spared `send_once`.
            middlewares=() if method in ("POST", "PATCH") else None,
        )

    def _note(self, method: str, reply: aiohttp.ClientResponse) -> None:
        shared, headers = self._shared, reply.headers
        shared.answered = True
        if (date := headers.get("Date")) and date != shared.date:
            shared.date, shared.dated = date, time.monotonic()
        for counter in shared.counters:
            counter(method, reply.status)

    def _warn(self, reply: aiohttp.ClientResponse, secret: str | None) -> None:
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
        self,
        session: aiohttp.ClientSession,
        method: str | None,
        what: str,
        fault: Exception,
        waited: float,
    ) -> Unreachable:
        self._shared.losses += 1
        if isinstance(session.connector, Pool):
            session.connector.discard_open()
        if method:
            for counter in self._shared.counters:
                counter(method, 0)
        via = f" through the proxy {self._proxy.with_user(None)}" if self._proxy else ""
        return Unreachable(f"cannot {what}: {self.server}{via}: {explain(fault, waited)}")


@lru_cache(maxsize=32)
def _query(*params: tuple[str, str]) -> str:
    return urlencode(params)


def _log_warning(text: str) -> None:
    _log.warning("the server warns: %s", text)

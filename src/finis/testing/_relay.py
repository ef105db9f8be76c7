"""The fault proxy's inside: pass each request on, as the faults allow. It runs on one loop."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Literal

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from finis._kube.auth import Credentials
from finis._kube.config import Config
from finis._kube.proxy import proxy_for
from finis.testing._requests import Request

Action = Literal["cut", "fail", "pause", "pause-reply", "drop-reply", "hold"]

_NOT_PASSED_ON = ("Host", "Authorization", "Connection", "Content-Length", "Transfer-Encoding")
_REASONS = {410: "Expired", 422: "Invalid", 500: "InternalError", 504: "Timeout"}


@dataclass(eq=False)
class Rule:
    action: Action
    matches: Callable[[Request], bool]
    times: int | None = None
    code: int = 0
    retry_after: int | None = None
    hit: list[Request] = field(default_factory=list)
    released: asyncio.Event = field(default_factory=asyncio.Event)
    dropped: bool = False


@dataclass(eq=False)
class Exchange:
    request: Request
    connection: asyncio.BaseTransport | None
    # Only a watch that is streaming has one. Expiring it ends the stream with a 410.
    stream: asyncio.Timeout | None = None
    stalled: bool = False

    def cut(self) -> None:
        self.stream = None
        if isinstance(self.connection, asyncio.Transport):
            self.connection.abort()


class _Lost(Exception):
    """The client is to get no answer."""


class Relay:
    def __init__(
        self, config: Config, session: aiohttp.ClientSession, tasks: asyncio.TaskGroup, token: str
    ) -> None:
        self.record: list[Request] = []
        self.rules: list[Rule] = []
        self.exchanges: set[Exchange] = set()
        self._config = config
        self._credentials = Credentials(config)
        self._session = session
        self._tasks = tasks
        self._authorization = f"Bearer {token}"

    async def handle(self, incoming: web.BaseRequest) -> web.StreamResponse:
        # The proxy lends its credentials, and loopback is open to every user of the machine.
        if incoming.headers.get("Authorization") != self._authorization:
            return _failure(401, "use the fault proxy's own kubeconfig")
        headers = _passed_on(incoming.headers)
        body = await incoming.content.read()
        request = Request(incoming.method, incoming.path, dict(incoming.query), headers, body)
        exchange = Exchange(request, incoming.transport)
        self.record.append(request)
        self.exchanges.add(exchange)
        if request.verb == "watch":
            return await self._serve(exchange, incoming)
        # A request that has been sent goes on though its sender hangs up or is killed.
        return await asyncio.shield(self._tasks.create_task(self._serve(exchange, incoming)))

    async def _serve(self, exchange: Exchange, incoming: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._exchange(exchange, incoming)
        except (_Lost, aiohttp.ClientError, OSError):
            exchange.cut()
            return web.Response()
        finally:
            exchange.request.open = False
            self.exchanges.discard(exchange)

    async def _exchange(self, exchange: Exchange, incoming: web.BaseRequest) -> web.StreamResponse:
        request = exchange.request
        if self._strike("cut", request):
            raise _Lost
        await self._pause("pause", request)
        if rule := self._strike("fail", request):
            request.status = rule.code
            return _failure(rule.code, "injected by the fault proxy", rule.retry_after)
        async with await self._forward(request, incoming.raw_path) as reply:
            request.status = reply.status
            headers = _passed_on(reply.headers)
            streams = request.verb == "watch" and reply.status == 200
            body = b"" if streams else await reply.read()
            await self._pause("pause-reply", request)
            if reply.status < 300 and self._strike("drop-reply", request):
                raise _Lost
            if not streams:
                return web.Response(status=reply.status, headers=headers, body=body)
            response = web.StreamResponse(headers=headers)
            await response.prepare(incoming)
            try:
                async with asyncio.timeout(None) as exchange.stream:
                    await self._stream(exchange, reply, response)
            except TimeoutError:
                expired = {"type": "ERROR", "object": _status(410, "too old resource version")}
                await response.write(json.dumps(expired).encode() + b"\n")
            return response

    async def _forward(self, request: Request, raw_path: str) -> aiohttp.ClientResponse:
        config, identity = self._config, await self._credentials.current()
        headers = CIMultiDict(request.headers)
        for name, value in identity.common:
            if name == "Authorization" or name.startswith("Impersonate-"):
                headers.add(name, value)
        return await self._session.request(
            request.method,
            URL(str(config.server).rstrip("/") + raw_path, encoded=True),
            data=request.body or None,
            headers=headers,
            skip_auto_headers=["Accept", "Accept-Encoding", "Content-Type", "User-Agent"],
            ssl=identity.tls or True,
            server_hostname=config.cluster.tls_server_name or None,
            proxy=proxy_for(config.server, config.cluster.proxy_url, os.environ),
            allow_redirects=False,
        )

    async def _stream(
        self, exchange: Exchange, reply: aiohttp.ClientResponse, response: web.StreamResponse
    ) -> None:
        lines = reply.content_type == "application/json" and "Content-Encoding" not in reply.headers
        partial = b""
        while True:
            chunk = await reply.content.readany()
            while rule := self._strike("hold", exchange.request):
                await rule.released.wait()
            if exchange.stalled:
                await asyncio.Future()
            if not chunk:
                return
            if lines:
                # Whole events only, so that one can be injected between any two writes.
                whole, end, partial = (partial + chunk).rpartition(b"\n")
                chunk = whole + end
            if chunk:
                await response.write(chunk)

    async def _pause(self, action: Action, request: Request) -> None:
        if rule := self._strike(action, request):
            await rule.released.wait()
            if rule.dropped:
                raise _Lost

    def _strike(self, action: Action, request: Request) -> Rule | None:
        """The first rule for `action` that applies to the request, which counts as a hit."""
        for rule in self.rules:
            spent = rule.times is not None and len(rule.hit) >= rule.times
            if rule.action == action and not spent and rule.matches(request):
                rule.hit.append(request)
                return rule
        return None


def _passed_on(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    kept = headers.copy()
    for name in _NOT_PASSED_ON:
        kept.popall(name, None)
    return kept


def _status(code: int, message: str) -> dict[str, object]:
    reason = _REASONS.get(code, HTTPStatus(code).phrase.replace(" ", ""))
    head = {"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure"}
    return {**head, "code": code, "reason": reason, "message": message}


def _failure(code: int, message: str, retry_after: int | None = None) -> web.Response:
    headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
    return web.json_response(_status(code, message), status=code, headers=headers)

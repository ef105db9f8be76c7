"""The way by which helm reaches the cluster: a port on loopback that leads to our connection.

helm runs its hooks and deletes the release in one go, and has no way to stop between the two. Here
its first DELETE can be kept waiting. It also cannot mistake the cluster or the user, whatever flags
finis was given, and no credential is written to a file or a command line for it.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple
from urllib.parse import unquote

from aiohttp import web

from finis._base.errors import Error
from finis._kube.transport import Transport

_OBJECT = re.compile(r"/(?:api|apis/([^/]+))/[^/]+(?:/namespaces/([^/]+))?/([^/]+)/([^/]+)")


class Address(NamedTuple):
    """An object, whichever version of its kind is asked for. `type` is as in `Resource.name`."""

    type: str
    namespace: str | None
    name: str


class Relay:
    """`may_delete` is awaited before each DELETE. Where it says no, helm hears "not found".

    `refusals` has the server's reasons for the DELETEs that failed, which helm keeps to itself.
    """

    def __init__(self, transport: Transport) -> None:
        self.may_delete: Callable[[Address], Awaitable[bool]] | None = None
        self.refusals: dict[str, str] = {}
        self._transport = transport
        # Any user of this machine can connect to the port.
        self._prefix = f"/{secrets.token_hex(16)}"

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Gives the URL, which is as secret as a token while this lasts."""
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}{self._prefix}"
        finally:
            await runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        prefix, path = request.raw_path[: len(self._prefix)], request.raw_path[len(self._prefix) :]
        if not secrets.compare_digest(prefix.encode(errors="replace"), self._prefix.encode()):
            return _status(401, "Unauthorized", "this port is for the helm that finis has started")
        body = await request.content.read()
        named = _OBJECT.fullmatch(path.partition("?")[0])
        address = None
        if request.method == "DELETE" and named and self.may_delete:
            group, namespace, plural, name = named.groups()
            address = Address(f"{plural}.{group}" if group else plural, namespace, unquote(name))
            if not await self.may_delete(address):
                return _status(404, "NotFound", "finis leaves this object alone")
        response = web.StreamResponse()
        forwarded = self._transport.forward(request.method, path, request.headers, body)
        try:
            async with forwarded as (reply, read):
                response.set_status(reply.status)
                for name in filter(reply.header, ("Content-Type", "Retry-After")):
                    response.headers[name] = reply.header(name)
                await response.prepare(request)
                while piece := await read():
                    if address and reply.status >= 400 and reply.status != 404:
                        self._note_refusal(address, piece)
                    await response.write(piece)
        except (Error, OSError) as error:
            if not response.prepared:
                return _status(502, "BadGateway", str(error))
            # Ended properly, half a reply would pass for all of it.
            if request.transport:
                request.transport.abort()
        return response

    def _note_refusal(self, address: Address, status: bytes) -> None:
        with suppress(ValueError, KeyError, TypeError):
            self.refusals[f"{address.type}/{address.name}"] = json.loads(status)["message"]


def _status(code: int, reason: str, message: str) -> web.Response:
    status = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code}
    return web.json_response({**status, "reason": reason, "message": message}, status=code)

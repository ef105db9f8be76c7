"""A pool of connections that does not hand out those it has reason to think dead."""

from __future__ import annotations

import asyncio
import select
import socket
import ssl
from typing import Any
from weakref import WeakSet

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from yarl import URL

# Probes keep NAT entries alive, and find a vanished peer within about half a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class Pool(aiohttp.TCPConnector):
    def __init__(self) -> None:
        # No limit here: the transport queues, so that it knows when a request is really sent.
        super().__init__(
            limit=0, socket_factory=lambda address: _probed(socket.socket(*address[:3]))
        )
        self._trusted: WeakSet[ResponseHandler] = WeakSet()
        self._stale: WeakSet[ResponseHandler] = WeakSet()

    def discard_open(self) -> None:
        """One connection was lost. Those that are open now have probably shared its fate."""
        self._stale |= self._trusted
        self._trusted.clear()

    async def connect(self, req: aiohttp.ClientRequest, *args: Any, **kwargs: Any) -> Connection:
        while True:
            connection = await super().connect(req, *args, **kwargs)
            protocol = connection.protocol
            assert protocol is not None
            if protocol in self._trusted:
                # A read can simply be sent again, so it is spared the system call.
                if req.method == "GET" or not _was_closed(connection):
                    return connection
            elif protocol not in self._stale:
                self._trusted.add(protocol)
                return connection
            if connection.transport:
                connection.transport.abort()
            connection.close()


class SocksPool(Pool):
    """Through a SOCKS5 proxy. Not aiohttp-socks, which drops the TLS server name."""

    def __init__(self, proxy: URL) -> None:
        super().__init__()
        self._socks = proxy

    # aiohttp has no public way to take a socket that is already connected. If it stopped calling
    # this, requests would go around the proxy, and `test_a_socks_proxy` would fail.
    async def _create_connection(
        self, req: aiohttp.ClientRequest, traces: Any, timeout: aiohttp.ClientTimeout
    ) -> ResponseHandler:
        from python_socks import ProxyError, ProxyType
        from python_socks.async_.asyncio import Proxy

        loop, url, host = asyncio.get_running_loop(), self._socks, req.url.raw_host or ""
        tls = req.ssl if isinstance(req.ssl, ssl.SSLContext) else None
        # The proxy resolves names: behind a bastion, only it can.
        proxy = Proxy(
            ProxyType.SOCKS5, url.raw_host or "", url.port or 1080, url.user, url.password, True
        )
        try:
            async with asyncio.timeout(timeout.sock_connect):
                _, protocol = await loop.create_connection(
                    lambda: ResponseHandler(loop),
                    sock=_probed(await proxy.connect(host, req.url.port or 443)),
                    ssl=tls,
                    server_hostname=(req.server_hostname or host) if tls else None,
                )
                return protocol
        except ssl.SSLCertVerificationError as error:
            raise aiohttp.ClientConnectorCertificateError(req.connection_key, error) from None
        except TimeoutError:
            raise
        except OSError as error:
            raise aiohttp.ClientConnectorError(req.connection_key, error) from None
        except (ProxyError, ValueError) as error:
            refusal = OSError(f"the proxy refuses: {error}")
            raise aiohttp.ClientConnectorError(req.connection_key, refusal) from None


async def send_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """A middleware. On these errors aiohttp would send a PUT or a DELETE again by itself, though
    the Lease may have been lost since the first copy."""
    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError from error


def _was_closed(idle: Connection) -> bool:
    """Whether the peer has hung up, though a busy event loop has not noticed yet."""
    sock = idle.transport.get_extra_info("socket") if idle.transport else None
    if sock is None or sock.fileno() < 0:
        return True
    if not hasattr(select, "poll"):
        return bool(select.select([sock], [], [], 0)[0])
    poll = select.poll()
    poll.register(sock.fileno(), select.POLLIN)
    return bool(poll.poll(0))


def _probed(sock: socket.socket) -> socket.socket:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return sock

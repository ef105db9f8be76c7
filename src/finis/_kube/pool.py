"""A pool of connections that does not hand out those it has reason to think dead."""

from __future__ import annotations

import select
import socket
from typing import Any
from weakref import WeakSet

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection

# Probes keep NAT entries alive, and find a vanished peer within about half a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class Pool(aiohttp.TCPConnector):
    def __init__(self) -> None:
        # No limit here: the transport queues, so that it knows when a request is really sent.
        super().__init__(limit=0, socket_factory=keepalive_socket)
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


def keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return sock

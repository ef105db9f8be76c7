"""Connections through a SOCKS5 proxy, such as `ssh -D` gives (RFC 1928 and 1929).

Written here because aiohttp-socks drops the TLS server name, which a tunnel often needs.
"""

from __future__ import annotations

import asyncio
import ipaddress
import socket
import ssl
from typing import Any

import aiohttp
from aiohappyeyeballs import start_connection
from aiohttp.client_proto import ResponseHandler
from yarl import URL

from finis._kube.pool import Pool, keepalive_socket


class SocksPool(Pool):
    def __init__(self, proxy: URL) -> None:
        super().__init__()
        self._socks = proxy

    async def _create_connection(
        self, req: aiohttp.ClientRequest, traces: Any, timeout: aiohttp.ClientTimeout
    ) -> ResponseHandler:
        loop, proxy, host = asyncio.get_running_loop(), self._socks, req.url.raw_host or ""
        tls = req.ssl if isinstance(req.ssl, ssl.SSLContext) else None
        try:
            async with asyncio.timeout(timeout.sock_connect):
                addresses = await loop.getaddrinfo(
                    proxy.raw_host, proxy.port or 1080, type=socket.SOCK_STREAM
                )
                sock = await start_connection(addresses, socket_factory=keepalive_socket)
                try:
                    await _tunnel(sock, proxy, host, req.url.port or 443)
                except BaseException:
                    sock.close()
                    raise
                _, protocol = await loop.create_connection(
                    lambda: ResponseHandler(loop),
                    sock=sock,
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


async def _tunnel(sock: socket.socket, proxy: URL, host: str, port: int) -> None:
    loop = asyncio.get_running_loop()

    async def receive(size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await loop.sock_recv(sock, size - len(data))):
                raise OSError("the proxy hung up")
            data += more
        return data

    await loop.sock_sendall(sock, b"\x05\x02\x00\x02" if proxy.user else b"\x05\x01\x00")
    method = await receive(2)
    if method == b"\x05\x02" and proxy.user:
        await loop.sock_sendall(sock, b"\x01" + _sized(proxy.user) + _sized(proxy.password or ""))
        if (await receive(2))[1]:
            raise OSError("the proxy refuses the user name and password")
    elif method != b"\x05\x00":
        raise OSError("the proxy wants a password, or does not speak SOCKS5")
    try:
        address = ipaddress.ip_address(host)
        target = (b"\x01" if address.version == 4 else b"\x04") + address.packed
    except ValueError:
        # The proxy resolves names: behind a bastion, only it can.
        target = b"\x03" + _sized(host)
    await loop.sock_sendall(sock, b"\x05\x01\x00" + target + port.to_bytes(2))
    _, refusal, _, family = await receive(4)
    if refusal:
        raise OSError(f"the proxy cannot reach the server (reply {refusal})")
    await receive(({1: 4, 4: 16}.get(family) or (await receive(1))[0]) + 2)


def _sized(text: str) -> bytes:
    data = text.encode()
    if len(data) > 255:
        raise OSError("a name or password is too long for the proxy")
    return bytes([len(data)]) + data

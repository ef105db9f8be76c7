"""Opening a connection to the API server: directly, or through an HTTP or a SOCKS proxy."""

from __future__ import annotations

import asyncio
import base64
import math
import os
import socket
import ssl
from functools import partial

import aiohappyeyeballs
from yarl import URL

from finis._kube.config import Config
from finis._kube.proxy import proxy_for
from finis._kube.wire import Connection, NoAnswer

_CONNECT_SECONDS = 10
# Probes keep NAT entries alive, and find a vanished peer within about half a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class Route:
    """`prefix` goes before each request's path, and `headers` among its own."""

    def __init__(self, config: Config) -> None:
        self._server = server = config.server
        self.proxy = proxy = proxy_for(server, config.cluster.proxy_url, os.environ)
        self.prefix = server.raw_path.rstrip("/")
        self.headers = f"Host: {server.host_port_subcomponent}\r\n".encode()
        self._name = config.cluster.tls_server_name or _host(server)
        self._protocol = partial(Connection, memoryview(bytearray(1 << 16)))
        if proxy and proxy.scheme.startswith("http") and server.scheme == "http":
            self.prefix = f"{server.origin()}{self.prefix}"
            self.headers += _login(proxy)

    async def connect(self, tls: ssl.SSLContext | None, deadline: float) -> Connection:
        """`tls` is None for a server that speaks plain HTTP. Raises `NoAnswer`."""
        left = deadline - asyncio.get_running_loop().time()
        try:
            async with asyncio.timeout(min(left, _CONNECT_SECONDS)):
                return await self._connect(tls)
        except TimeoutError:
            why, lasting = "connecting timed out; check the network, and any VPN or proxy", False
        except OSError as error:
            why, lasting = self._explain(error), isinstance(error, ssl.SSLError)
        except NoAnswer as error:
            why, lasting = str(error), error.lasting
        raise NoAnswer(why, sent=False, lasting=lasting)

    async def _connect(self, tls: ssl.SSLContext | None) -> Connection:
        loop, server, proxy = asyncio.get_running_loop(), self._server, self.proxy
        if not (proxy and proxy.scheme.startswith("http")):
            sock = await (_through_socks(proxy, server) if proxy else _dial(server))
            return await self._over(sock, tls, self._name)
        to_proxy = (tls or ssl.create_default_context()) if proxy.scheme == "https" else None
        tunnel = await self._over(await _dial(proxy), to_proxy, _host(proxy))
        if not tls:
            return tunnel
        try:
            target = f"{server.host_subcomponent}:{server.port}"
            tunnel.send("CONNECT", target, f"Host: {target}\r\n".encode() + _login(proxy))
            await tunnel.head(math.inf)
            if tunnel.status != 200:
                raise NoAnswer(
                    f"the proxy answered HTTP {tunnel.status}; "
                    "check proxy-url, HTTPS_PROXY and NO_PROXY",
                    lasting=True,
                )
            inner = self._protocol()
            secured = await loop.start_tls(tunnel.transport, inner, tls, server_hostname=self._name)
            if secured is None:
                raise ConnectionError
        except BaseException:
            tunnel.close()
            raise
        inner.connection_made(secured)
        return inner

    async def _over(self, sock: socket.socket, tls: ssl.SSLContext | None, name: str) -> Connection:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            if hasattr(socket, option):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        _, connection = await asyncio.get_running_loop().create_connection(
            self._protocol, sock=sock, ssl=tls, server_hostname=name if tls else None
        )
        return connection

    def _explain(self, error: OSError) -> str:
        if isinstance(error, ssl.SSLCertVerificationError):
            why = getattr(error, "verify_message", "").rstrip(".")
            fix = "tls-server-name" if "mismatch" in why else "certificate-authority"
            return f"its certificate is not trusted ({why}); check the kubeconfig's {fix}"
        if isinstance(error, ssl.SSLError):
            return f"the TLS handshake failed ({error.reason})"
        if isinstance(error, socket.gaierror):
            return f"the name {(self.proxy or self._server).host} does not resolve"
        if (error.errno or 0) <= 0:
            return str(error) or "the connection was closed at once"
        why = os.strerror(error.errno or 0).lower()
        return f"{why}; is the cluster running, and is this the right context?"


async def _dial(url: URL) -> socket.socket:
    addresses = await asyncio.get_running_loop().getaddrinfo(
        _host(url), url.port, type=socket.SOCK_STREAM
    )
    return await aiohappyeyeballs.start_connection(addresses, happy_eyeballs_delay=0.25)


async def _through_socks(url: URL, server: URL) -> socket.socket:
    from python_socks import ProxyError, ProxyType
    from python_socks.async_.asyncio import Proxy

    # The proxy resolves names: behind a bastion, only it can.
    proxy = Proxy(ProxyType.SOCKS5, _host(url), url.port or 1080, url.user, url.password, True)
    try:
        return await proxy.connect(_host(server), server.port or 443)
    except (ProxyError, ValueError) as error:
        raise NoAnswer(f"the proxy refuses: {error}") from None


def _host(url: URL) -> str:
    return url.raw_host or ""


def _login(proxy: URL) -> bytes:
    if proxy.user is None:
        return b""
    secret = base64.b64encode(f"{proxy.user}:{proxy.password or ''}".encode())
    return b"Proxy-Authorization: Basic " + secret + b"\r\n"

"""What may stand between a client and the API server. Each listens on loopback and leads only
to the plane that it is given, whatever host the client asks for."""

import asyncio
import contextlib
import ssl
from dataclasses import dataclass, field

import aiohttp
import trustme
from aiohttp import web
from yarl import URL


@dataclass
class Tunnel:
    port: int = 0
    asked: list = field(default_factory=list)
    writers: list = field(default_factory=list)

    def hang_up(self):
        for writer in self.writers:
            writer.transport.abort()


@contextlib.asynccontextmanager
async def tunnel(plane, handshake=None, *, host="127.0.0.1", tls=None):
    """Pass bytes on, once `handshake(reader, writer)` has returned what was asked of it."""
    seen, tasks = Tunnel(), set()

    async def pipe(reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()
        writer.close()

    async def serve(reader, writer):
        tasks.add(asyncio.current_task())
        seen.writers.append(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            asked = await handshake(reader, writer) if handshake else "direct"
            if asked:
                seen.asked.append(asked)
                up_reader, up_writer = await asyncio.open_connection(
                    "127.0.0.1", URL(plane.server).port
                )
                await asyncio.gather(pipe(reader, up_writer), pipe(up_reader, writer))

    server = await asyncio.start_server(serve, host, 0, ssl=tls)
    seen.port = server.sockets[0].getsockname()[1]
    try:
        yield seen
    finally:
        server.close()
        seen.hang_up()
        await asyncio.gather(*tasks)


def http_connect(authorization=None):
    async def handshake(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        assert "Bearer" not in head
        if authorization and authorization not in head:
            writer.write(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
            return None
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        return head.split()[1]

    return handshake


def socks5(login=None):
    async def handshake(reader, writer):
        async def sized():
            return await reader.readexactly((await reader.readexactly(1))[0])

        await reader.readexactly(1)
        await sized()
        writer.write(b"\x05\x02" if login else b"\x05\x00")
        if login:
            await reader.readexactly(1)
            accepted = (await sized(), await sized()) == login
            writer.write(b"\x01\x00" if accepted else b"\x01\x01")
            if not accepted:
                return None
        family = (await reader.readexactly(4))[3]
        host = await (sized() if family == 3 else reader.readexactly({1: 4, 4: 16}[family]))
        await reader.readexactly(2)
        writer.write(b"\x05\x00\x00\x01" + bytes(6))
        return host

    return handshake


def serving(certificate):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate.configure_cert(tls)
    return tls


@dataclass
class Gateway:
    plane: object
    url: str = ""
    ca: bytes = b""
    # Given each request, it may return a reply to send instead of the API server's.
    intercept: object = None
    paths: list = field(default_factory=list)


@contextlib.asynccontextmanager
async def gateway(plane, *, prefix="", tls=None, accept=None):
    """A reverse proxy with a certificate of its own, as Rancher's and Teleport's are."""
    authority = trustme.CA()
    front = Gateway(plane, ca=authority.cert_pem.bytes())

    async def handle(request):
        front.paths.append(request.raw_path)
        if front.intercept and (instead := front.intercept(request)) is not None:
            return await instead if asyncio.iscoroutine(instead) else instead
        if not request.raw_path.startswith(f"{prefix}/"):
            return web.Response(status=404, text="404 page not found")
        headers = {
            "Authorization": f"Bearer {front.plane.token}",
            "Accept": accept or request.headers["Accept"],
            "Content-Type": request.headers.get("Content-Type", "application/json"),
        }
        async with session.request(
            request.method,
            URL(front.plane.server + request.raw_path.removeprefix(prefix), encoded=True),
            data=await request.read() or None,
            headers=headers,
            ssl=ssl.create_default_context(cafile=front.plane.ca_file),
        ) as reply:
            response = web.StreamResponse(
                status=reply.status, headers={"Content-Type": reply.headers["Content-Type"]}
            )
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
            return response

    async with aiohttp.ClientSession() as session:
        runner = web.ServerRunner(web.Server(handle, handler_cancellation=True), shutdown_timeout=1)
        await runner.setup()
        tls = tls or serving(authority.issue_cert("127.0.0.1"))
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        front.url = f"https://127.0.0.1:{runner.addresses[0][1]}{prefix}"
        try:
            yield front
        finally:
            await runner.cleanup()

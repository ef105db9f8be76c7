"""A kubelet's endpoint for logs and exec, on loopback, for the real API server to call.

It runs nothing: `program` plays the commands. The API server hands it a WebSocket as it came, but
turns one of version 5 into SPDY.
"""

import asyncio
import contextlib
import json
import struct
import zlib

import trustme
from aiohttp import web

from tests.kube.forwarders import serving
from tests.support import create, unique

STDIN, STDOUT, STDERR, OUTCOME = range(4)


async def program(request, read, write):
    """Play the command, and write its outcome unless it is to have none."""
    name, *args = request.query.getall("command")
    outcome = {"status": "Success"}
    if name == "cat":
        while data := await read():
            await write(STDOUT, data)
    elif name == "echo":
        await write(STDOUT, json.dumps([request.match_info["container"], *args]).encode())
    elif name == "pg_dump":
        await write(STDOUT, f"-- {args[0]}".encode())
    elif name == "fail":
        await write(STDERR, b"hunter2 is wrong")
        causes = [{"reason": "ExitCode", "message": "7"}]
        outcome = {"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": causes}}
    elif name == "sleep":
        await read()
        return
    elif name == "vanish":
        await write(STDOUT, b"half a backup")
        return
    else:
        outcome = {"status": "Failure", "message": "executable file not found in $PATH"}
    await write(OUTCOME, json.dumps(outcome).encode())


async def _websocket(request):
    socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io", "v5.channel.k8s.io"])
    await socket.prepare(request)

    async def read():
        message = await socket.receive()
        data = message.data if message.type is web.WSMsgType.BINARY else b""
        return data[1:] if data[:1] == bytes([STDIN]) else b""

    await program(request, read, lambda stream, data: socket.send_bytes(bytes([stream]) + data))
    await socket.close()
    return socket


class _Spdy(asyncio.Protocol):
    """Takes a connection over. Streams are opened in a fixed order, so no header is read."""

    def __init__(self, transport):
        self.transport, self.reader = transport, asyncio.StreamReader(limit=1 << 30)
        self.data_received = self.reader.feed_data
        self.streams = {}

    def connection_lost(self, error):
        self.reader.feed_eof()

    async def frame(self):
        head, rest = struct.unpack("!II", await self.reader.readexactly(8))
        return head, rest >> 24, await self.reader.readexactly(rest & 0xFFFFFF)

    def send(self, head, data, flags=0):
        self.transport.write(struct.pack("!II", head, flags << 24 | len(data)) + data)

    async def accept(self):
        deflate = zlib.compressobj()
        for stream in (OUTCOME, STDIN, STDOUT, STDERR):
            _, _, data = await self.frame()
            self.streams[stream] = int.from_bytes(data[:4])
            no_headers = deflate.compress(bytes(4)) + deflate.flush(zlib.Z_SYNC_FLUSH)
            self.send(0x80030002, data[:4] + no_headers)

    async def read(self):
        while True:
            head, ended, data = await self.frame()
            if head == self.streams[STDIN] and (data or ended):
                return data

    async def write(self, stream, data):
        self.send(self.streams[stream], data)


async def _exec(request):
    if request.headers["Upgrade"].lower() == "websocket":
        return await _websocket(request)
    transport, http = request.transport, request.transport.get_protocol()
    transport.set_protocol(spdy := _Spdy(transport))
    transport.write(
        b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n"
        b"X-Stream-Protocol-Version: v4.channel.k8s.io\r\n\r\n"
    )
    with contextlib.suppress(EOFError):
        await spdy.accept()
        await program(request, spdy.read, spdy.write)
        for stream in spdy.streams.values():
            spdy.send(stream, b"", flags=1)
        await spdy.reader.read()
    transport.abort()
    http.connection_lost(None)
    return web.Response()


async def _logs(request):
    asked = {"container": request.match_info["container"], **request.query}
    return web.Response(body=json.dumps(asked).encode() + b"\n\xff")


@contextlib.asynccontextmanager
async def node(plane):
    """The name of a Node whose kubelet this is."""
    app = web.Application()
    app.router.add_get("/containerLogs/{namespace}/{pod}/{container}", _logs)
    app.router.add_route("*", "/exec/{namespace}/{pod}/{container}", _exec)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    tls = serving(trustme.CA().issue_cert("127.0.0.1"))
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    name = unique("node")
    status = {
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": runner.addresses[0][1]}},
    }
    create(
        plane, {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status}
    )
    try:
        yield name
    finally:
        plane.request("DELETE", f"/api/v1/nodes/{name}")
        await runner.cleanup()

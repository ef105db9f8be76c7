"""One HTTP/1.1 connection, parsed by llhttp. It sends what it is given once, and never again.

A general client would resend a DELETE whose connection broke, though the Lease may have been lost
since the first copy. It also took a third of a command's start, and of an operator's CPU.
"""

from __future__ import annotations

import asyncio
import math
import select
import zlib
from typing import cast

import httptools

# A reader that falls this far behind holds the server up, and not our memory.
_MOST_UNREAD = 1 << 18
_GZIP = 31


class NoAnswer(Exception):
    """Why not, in words that quote no header and no proxy's URL.

    Without `sent` the server has seen nothing. With `lasting`, another attempt would fare alike.
    """

    def __init__(self, why: str, *, sent: bool = True, lasting: bool = False) -> None:
        super().__init__(why)
        self.sent, self.lasting = sent, lasting


class Connection(asyncio.BufferedProtocol):
    """`send`, and then `whole`, or `head` and `read`. Those raise `NoAnswer` or `TimeoutError`.

    Deadlines are on the event loop's clock. `status` and `headers` are those of the last reply.
    """

    transport: asyncio.Transport

    def __init__(self, buffer: memoryview) -> None:
        """Connections on one event loop can share a `buffer`: each read is parsed at once."""
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.closed = False
        self._buffer = buffer
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[bool] | None = None
        self._pieces: list[bytes] = []
        self._unread = 0
        self._unzip: zlib._Decompress | None = None
        self._fault = ""
        self._ended = self._keeps_alive = True
        self._streaming = self._bodiless = self._paused = False

    @property
    def is_idle(self) -> bool:
        """Whether it can take another request."""
        return self._ended and self._keeps_alive and not self.closed

    def was_hung_up(self) -> bool:
        """Whether the peer has left an idle one, though a busy event loop has not noticed yet."""
        sock = self.transport.get_extra_info("socket")
        if sock is None or (number := sock.fileno()) < 0:
            return True
        if not hasattr(select, "poll"):
            return bool(select.select([number], [], [], 0)[0])
        poll = select.poll()
        poll.register(number, select.POLLIN)
        return bool(poll.poll(0))

    def send(self, method: str, target: str, headers: bytes, body: bytes | None = None) -> None:
        self.status, self.headers, self._pieces, self._unread = 0, {}, [], 0
        self._ended = self._streaming = False
        self._bodiless = method in ("HEAD", "CONNECT")
        length = "" if body is None else f"Content-Length: {len(body)}\r\n"
        start = f"{method} {target} HTTP/1.1\r\n{length}".encode()
        self.write(b"".join((start, headers, b"\r\n", body or b"")))

    def write(self, data: bytes) -> None:
        if not self.closed:
            self.transport.write(data)

    def header(self, name: str) -> str:
        return self.headers.get(name.lower().encode(), b"").decode(errors="replace")

    async def head(self, deadline: float) -> None:
        self._streaming = True
        while not self.status:
            await self._news(deadline)

    async def whole(self, deadline: float) -> bytes:
        self._streaming = False
        while not self._ended:
            await self._news(deadline)
        return self._take()

    async def read(self, deadline: float) -> bytes:
        """What has come of the body, or after a 101 of the new protocol; b"" at its end."""
        while not (self._pieces or self._ended):
            await self._news(deadline)
        return self._take()

    def close(self) -> None:
        # A polite TLS shutdown would wait on a dead peer, or outlive the event loop.
        if not self.closed:
            self._lose("the connection was lost")
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)

    def connection_lost(self, exc: Exception | None) -> None:
        sized = b"content-length" in self.headers or b"transfer-encoding" in self.headers
        self._ended |= bool(self.status and not (sized or exc or self.closed))
        self._lose("the connection was lost")

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = self._buffer[:nbytes]
        try:
            if self.status == 101:
                self.on_body(bytes(data))
            else:
                self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self.on_body(bytes(data[upgrade.args[0] :]))
        except httptools.HttpParserError:
            self._lose("the answer is not HTTP")
            self.transport.abort()
        if self._ended or (self._streaming and self.status):
            _settle(self._waiter, True)
        if self._streaming and self._unread > _MOST_UNREAD and not (self._paused or self.closed):
            self._paused = True
            self.transport.pause_reading()

    def on_message_begin(self) -> None:
        if self._ended:
            # As a proxy's 408 on an idle connection. The next request would take it for its own.
            raise httptools.HttpParserError

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        earlier = self.headers.get(name)
        self.headers[name] = earlier + b", " + value if earlier else value

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200 and status != 101:
            self.headers = {}
            return
        self.status, self._ended = status, self._bodiless
        self._keeps_alive = not self._bodiless and self._parser.should_keep_alive()
        zipped = self.headers.get(b"content-encoding") == b"gzip"
        self._unzip = zlib.decompressobj(_GZIP) if zipped else None

    def on_body(self, piece: bytes) -> None:
        if piece := self._unzip.decompress(piece) if self._unzip else piece:
            self._pieces.append(piece)
            self._unread += len(piece)

    def on_message_complete(self) -> None:
        self._ended = self.status >= 200

    async def _news(self, deadline: float) -> None:
        if self.closed:
            raise NoAnswer(self._fault)
        self._resume()
        self._waiter = waiter = self._loop.create_future()
        # Not `asyncio.timeout`: after a pause of the process, what has come meanwhile counts.
        limit = deadline < math.inf and self._loop.call_at(deadline, _settle, waiter, False)
        try:
            if not await waiter:
                raise TimeoutError
        finally:
            if limit:
                limit.cancel()

    def _take(self) -> bytes:
        pieces, self._pieces, self._unread = self._pieces, [], 0
        self._resume()
        return b"".join(pieces)

    def _resume(self) -> None:
        if self._paused and not self.closed:
            self._paused = False
            self.transport.resume_reading()

    def _lose(self, why: str) -> None:
        self.closed, self._fault = True, self._fault or why
        _settle(self._waiter, True)


def _settle(waiter: asyncio.Future[bool] | None, in_time: bool) -> None:
    if waiter and not waiter.done():
        waiter.set_result(in_time)

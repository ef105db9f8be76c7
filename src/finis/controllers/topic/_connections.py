"""Time limits on a publisher's connections. aiohttp has none while it reads a request."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from aiohttp import web

_SILENCE_SECONDS = 30.0
# For a whole request, so that a byte now and then does not keep it open either.
_REQUEST_SECONDS = 300.0
# Longer than Go's clients keep an idle connection: one that we closed might lose them a POST.
_IDLE_SECONDS = 120.0


class Connection(asyncio.Protocol):
    """Stands before aiohttp's protocol, and drops a sender that has stalled."""

    _transport: asyncio.Transport

    def __init__(self, inner: asyncio.Protocol) -> None:
        self._inner = inner
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._request_began: float | None = None
        self._answering = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._drop_after(_SILENCE_SECONDS)
        self._inner.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if not self._answering:
            now = self._loop.time()
            self._request_began = self._request_began or now
            self._drop_after(min(_SILENCE_SECONDS, self._request_began + _REQUEST_SECONDS - now))
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._drop_after(None)
        self._inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def set_answering(self, answering: bool) -> None:
        self._answering, self._request_began = answering, None
        self._drop_after(None if answering or self._transport.is_closing() else _IDLE_SECONDS)

    def _drop_after(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        # Not `close`, which would wait for a peer that does not read either.
        abort = self._transport.abort
        self._timer = None if seconds is None else self._loop.call_later(seconds, abort)


@contextmanager
def answering(request: web.Request) -> Iterator[None]:
    """The request has been read, so it is not the sender's time that passes."""
    connection = request.transport and request.transport.get_protocol()
    if not isinstance(connection, Connection):
        yield
        return
    connection.set_answering(True)
    try:
        yield
    finally:
        connection.set_answering(False)

"""The binary messages of a WebSocket, on a connection that the server has upgraded."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress

from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side, State

from finis._kube.wire import Connection, NoAnswer

# Balancers drop a silent connection. No pong is awaited: it may queue behind input that the
# command is slow to read.
_PING_SECONDS = 20
# At the level DEBUG the library would log each message.
_SILENT = logging.Logger("finis.websocket", logging.CRITICAL)


async def converse(
    connection: Connection, outgoing: Iterable[bytes], take: Callable[[bytes], None]
) -> None:
    """Send these messages and `take` the server's, until it closes or the connection is lost."""
    protocol = Protocol(Side.CLIENT, state=State.OPEN, max_size=None, logger=_SILENT)
    clock, message = asyncio.get_running_loop().time, bytearray()

    def flush() -> None:
        for data in filter(None, protocol.data_to_send()):
            connection.write(data)

    for data in outgoing:
        protocol.send_binary(data)
        flush()
    with suppress(NoAnswer):
        while protocol.state is State.OPEN:
            try:
                if not (data := await connection.read(clock() + _PING_SECONDS)):
                    return
                protocol.receive_data(data)
            except TimeoutError:
                protocol.send_ping(b"")
            flush()
            for frame in protocol.events_received():
                if isinstance(frame, Frame) and frame.opcode in (Opcode.BINARY, Opcode.CONT):
                    message += frame.data
                    if frame.fin:
                        take(bytes(message))
                        message.clear()

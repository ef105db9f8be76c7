"""A pool of connections that does not hand out those it has reason to think dead."""

from __future__ import annotations

import ssl
import time
from collections import deque

from finis._kube.route import Route
from finis._kube.wire import Connection, NoAnswer

# Less than load balancers allow, which may drop an idle connection without a word.
_IDLE_SECONDS = 15


class Pool:
    """It has no limit: the transport queues, so that it knows when a request is really sent."""

    def __init__(self, route: Route) -> None:
        self.closed = False
        self._route = route
        self._tls: ssl.SSLContext | None = None
        # With the time at which each came back, the latest last.
        self._idle: deque[tuple[float, Connection]] = deque()
        # Those in use, each with whether it may be used again.
        self._busy: dict[Connection, bool] = {}

    async def take(
        self, tls: ssl.SSLContext | None, deadline: float, *, writing: bool
    ) -> Connection:
        """A connection, to be handed to `give_back` however its request ends."""
        if tls is not self._tls:
            self._tls = tls
            self.discard_open()
        idle, long_ago = self._idle, time.monotonic() - _IDLE_SECONDS
        while idle and idle[0][0] < long_ago:
            idle.popleft()[1].close()
        while idle:
            _, connection = idle.pop()
            # A read can simply be sent again, so it is spared the system call.
            if connection.is_idle and not (writing and connection.was_hung_up()):
                break
            connection.close()
        else:
            if self.closed:
                raise NoAnswer("the client is closed", lasting=True)
            connection = await self._route.connect(tls, deadline)
            if self.closed:
                connection.close()
        self._busy[connection] = tls is self._tls
        return connection

    def give_back(self, connection: Connection) -> None:
        if self._busy.pop(connection) and connection.is_idle:
            self._idle.append((time.monotonic(), connection))
        else:
            connection.close()

    def discard_open(self) -> None:
        """One connection was lost. Those that are open now have probably shared its fate."""
        self._busy = dict.fromkeys(self._busy, False)
        while self._idle:
            self._idle.pop()[1].close()

    def close(self) -> None:
        self.closed = True
        self.discard_open()
        for connection in self._busy:
            connection.close()

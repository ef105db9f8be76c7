"""Noticing that the API server has gone away, which silent watches do not show."""

from __future__ import annotations

import asyncio
import math

from finis._base.errors import ApiError, Unreachable
from finis._kube.api import Api

_EVERY_SECONDS = 3


class Pulse:
    """`lost` says why the server does not answer, and is None while it does."""

    def __init__(self, api: Api) -> None:
        self._transport = api.transport
        self.lost: str | None = None

    def error(self) -> Unreachable:
        return Unreachable(
            f"lost the API server at {self._transport.server}: {self.lost}\n"
            "What is reported is the last state that finis saw. Deletes that were sent go on."
        )

    async def check(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(None if math.isinf(seconds) else seconds):
                await self._transport.request(
                    "GET", "/version", what="reach it", repeatable=True, quiet=True
                )
            self.lost = None
        except TimeoutError:
            self.lost = self.lost or "it does not answer"
        except Unreachable as error:
            self.lost = str(error)
        except ApiError as error:
            self.lost = str(error) if error.code >= 500 else None

    async def until_lost(self) -> None:
        """Return once the server has not answered for as long as one request may take."""
        clock = asyncio.get_running_loop().time
        answered = clock()
        while True:
            limit = self._transport._timeout
            pause = min(_EVERY_SECONDS, limit / 4)
            await asyncio.sleep(pause)
            # A busy process may wake late, and must still give the server time to answer.
            await self.check(max(answered + limit - clock(), pause if self.lost else limit - pause))
            if not self.lost:
                answered = clock()
            elif clock() + pause >= answered + limit:
                return

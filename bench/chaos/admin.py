"""The workload's client. It shares no code with finis's, and goes round the fault proxies."""

import asyncio
import json
import ssl
import time
from contextlib import suppress
from typing import Any, Self

import aiohttp

from finis.testing import ControlPlane

_OUTAGE_SECONDS = 300


class Admin:
    def __init__(self, plane: ControlPlane) -> None:
        tls = ssl.create_default_context(cafile=plane.ca_file)
        self._session = aiohttp.ClientSession(
            plane.server,
            connector=aiohttp.TCPConnector(ssl=tls),
            headers={"Authorization": f"Bearer {plane.token}"},
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def send(
        self,
        method: str,
        path: str,
        body: Any,
        *,
        expect: tuple[int, ...] = (),
        strategic: bool = False,
    ) -> int:
        """Send it until it is answered, and return a status of success or one in `expect`."""
        style = "strategic-merge-patch+json" if strategic else "merge-patch+json"
        headers = {"Content-Type": f"application/{style if method == 'PATCH' else 'json'}"}
        deadline, said = time.monotonic() + _OUTAGE_SECONDS, "no answer"
        while time.monotonic() < deadline:
            with suppress(aiohttp.ClientError, TimeoutError):
                request = self._session.request(
                    method, path, data=json.dumps(body), headers=headers
                )
                async with request as reply:
                    said = await reply.text()
                # A server that is starting answers a plain 404 for kinds that it has yet to load.
                passing = reply.status in (429, 500, 503, 504) or not said.startswith("{")
                if reply.status < 300 or (reply.status in expect and not passing):
                    return reply.status
                if not passing:
                    break
            await asyncio.sleep(0.5)
        raise RuntimeError(f"{method} {path}: {said}")

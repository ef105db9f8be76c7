"""/healthz, /readyz and /metrics. Imported only by a process that listens."""

from __future__ import annotations

import logging
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest
from yarl import URL

from finis._base import metrics
from finis._base.errors import Error
from finis._base.text import printable
from finis._loop.loop import Loop
from finis._loop.runtime import Runtime
from finis._run.exposition import Exposition

_log = logging.getLogger("finis")


@asynccontextmanager
async def listening(runtime: Runtime, loops: Sequence[Loop]) -> AsyncIterator[None]:
    """Serve on each address. Only `loops` count for readiness, not those that they start."""
    ours = CollectorRegistry()
    ours.register(Exposition(runtime))
    transport = runtime.api.transport
    host = URL(transport.server).raw_authority
    transport.count_requests(
        lambda method, code: metrics.REQUESTS.add(
            str(code or "<error>"), host, "GET" if method == "WATCH" else method
        )
    )

    def unready() -> list[str]:
        return [reason for loop in loops for reason in runtime.unready(loop)]

    async with serving(runtime.settings.listen, ours, unready):
        yield


@asynccontextmanager
async def serving(
    addresses: Sequence[tuple[str | None, int]],
    ours: CollectorRegistry,
    unready: Callable[[], Sequence[str]],
) -> AsyncIterator[None]:
    """Serve `ours` and the default registry. `unready` gives the reasons for not being ready."""

    async def healthz(request: web.Request) -> web.Response:
        # To answer at all proves the event loop alive. A restart would not cure an outage.
        return web.Response(text="ok\n")

    async def readyz(request: web.Request) -> web.Response:
        reasons = [printable(reason) for reason in unready()]
        return web.Response(
            text="\n".join(reasons or ["ok"]) + "\n", status=503 if reasons else 200
        )

    async def scrape(request: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(ours) + generate_latest(REGISTRY),
            headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"},
        )

    app = web.Application()
    app.add_routes(
        [web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", scrape)]
    )
    server = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await server.setup()
    try:
        for interface, port in addresses:
            try:
                await web.TCPSite(server, interface, port).start()
            except OSError as error:
                why = (
                    os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
                )
                raise Error(f"cannot listen on {interface or ''}:{port}: {why}") from None
        for interface, port, *_ in server.addresses:
            url = URL.build(scheme="http", host=interface, port=port)
            _log.info("serving /healthz, /readyz and /metrics on %s", url)
        yield
    finally:
        await server.cleanup()

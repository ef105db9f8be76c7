"""What runs in a tenant's Pods: one operation for a Job, and the publisher's server."""

from __future__ import annotations

import asyncio
import logging
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError

import finis
from finis.controllers.topic._cloudevents import MAX_MESSAGE_BYTES, BadEvent, to_message
from finis.controllers.topic._connections import Connection, answering
from finis.controllers.topic._google import Endpoints, Google
from finis.controllers.topic._pubsub import Action, PubSub, PubSubError, TopicName, new_session

_log = logging.getLogger("finis.topic")

# Room for the largest message as data_base64, and for its attributes.
_MAX_BODY_BYTES = MAX_MESSAGE_BYTES * 4 // 3 + 200_000
# Under the 30 s that a Pod gets between SIGTERM and SIGKILL.
_DRAIN_SECONDS = 25


@dataclass(frozen=True, slots=True)
class Target:
    """The topic that a Pod works on, and how it gets there."""

    topic: TopicName
    endpoints: Endpoints
    key_file: Path | None
    own_identity: bool

    def pubsub(self, google: Google) -> PubSub:
        if self.endpoints.emulator_host:
            return google.without_key().pubsub
        if self.key_file:
            # Read each time: the kubelet replaces the file when the key is rotated.
            try:
                content = self.key_file.read_bytes()
            except OSError as error:
                raise finis.ConfigError(f"cannot read {self.key_file}: {error.strerror}") from None
            return google.with_key(content, str(self.key_file)).pubsub
        if self.own_identity:
            return google.without_key().pubsub
        raise finis.ConfigError(
            "there are no credentials: set GOOGLE_APPLICATION_CREDENTIALS to a service-account "
            "key, or PUBSUB_EMULATOR_HOST, or pass --own-identity"
        )


async def operate(action: Action, target: Target) -> None:
    async with new_session() as session:
        await target.pubsub(Google(session, target.endpoints)).perform(action, target.topic)


async def publish(target: Target, host: str, port: int, listening: Callable[[int], None]) -> None:
    """Serve until SIGTERM, then answer the requests that are under way."""
    async with new_session() as session:
        google = Google(session, target.endpoints)
        target.pubsub(google)  # With a key that cannot work, never become ready.
        app = publisher(target.topic, lambda: target.pubsub(google))
        _log.addFilter(_without_request)
        runner = web.AppRunner(app, access_log=None, logger=_log, shutdown_timeout=_DRAIN_SECONDS)
        await runner.setup()
        try:
            stop = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
            server = await listen(runner, host, port)
            listening(server.sockets[0].getsockname()[1])
            await stop.wait()
            server.close()
        finally:
            await runner.cleanup()


def _without_request(record: logging.LogRecord) -> bool:
    """aiohttp logs a sender's mistake with a traceback that quotes its headers, tokens and all."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, HttpProcessingError | web.RequestPayloadError):
        _log.warning("a request cannot be read: %s", type(error).__name__)
        return False
    return True


async def listen(runner: web.AppRunner, host: str, port: int) -> asyncio.Server:
    handlers = runner.server
    assert handlers
    loop = asyncio.get_running_loop()
    return await loop.create_server(lambda: Connection(handlers()), host or None, port, backlog=128)


def publisher(topic: TopicName, pubsub: Callable[[], PubSub]) -> web.Application:
    async def receive(request: web.Request) -> web.Response:
        try:
            message = to_message(request.headers.items(), await _body(request))
            with answering(request):
                message_id = await pubsub().publish(topic, *message)
        except BadEvent as bad:
            return web.Response(status=bad.status, text=f"{bad}\n")
        except (PubSubError, finis.ConfigError) as error:
            _log.warning("%s", error)
            status = _status(error)
            headers = {"Retry-After": "5"} if status in (429, 503) else {}
            return web.Response(status=status, text=f"{error}\n", headers=headers)
        if _expects_an_event(request):
            # Knative takes any other body for a failure, and an event for a new one to deliver.
            return web.Response(status=202)
        answer = {"id": message.attributes["ce-id"], "messageId": message_id}
        return web.json_response(answer, status=202)

    async def health(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    app = web.Application(client_max_size=_MAX_BODY_BYTES)
    app.add_routes([web.get("/healthz", health), web.post("/{path:.*}", receive)])
    return app


def _expects_an_event(request: web.Request) -> bool:
    preferences = ",".join(request.headers.getall("Prefer", ())).lower().split(",")
    return any(preference.partition(";")[0].strip() == "reply" for preference in preferences)


async def _body(request: web.Request) -> bytes:
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        limit = f"Pub/Sub takes {MAX_MESSAGE_BYTES} bytes"
        raise BadEvent(f"the event is too large; {limit}", 413) from None
    except (web.RequestPayloadError, ConnectionError):
        raise BadEvent("the body is cut short, or not in its Content-Encoding") from None


def _status(error: finis.Error) -> int:
    """A sender gives up on a 4xx, so it gets one only where the fault is the event's."""
    match error:
        case PubSubError(code=429):
            return 429
        case PubSubError(code=413):
            return 413
        case PubSubError(status="INVALID_ARGUMENT"):
            too_large = "too large" in str(error) or "exceeds the limit" in str(error)
            return 413 if too_large else 400
    return 503

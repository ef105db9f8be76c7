"""The four calls of Pub/Sub's REST API that a Topic needs."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol
from urllib.parse import quote

import aiohttp
from yarl import URL

import finis

# The CRD's validation takes these as they are, so they keep to what Go's regexp has too.
TOPIC_PATTERN = r"^[A-Za-z][A-Za-z0-9._~+%-]{2,254}$"
PROJECT_PATTERN = r"^[a-z0-9]([a-z0-9.:-]{0,126}[a-z0-9])?$"

Action = Literal["create", "exists", "delete"]

TIMED_OUT = "DEADLINE_EXCEEDED"

_TIMEOUT_SECONDS = 30


class PubSubError(finis.Error):
    """A call to Google failed. `code` is the HTTP status, or 0 where no answer came."""

    def __init__(self, message: str, code: int = 0, status: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.status = status

    @property
    def passing(self) -> bool:
        """Whether the same call may succeed later, with nobody acting."""
        return self.code in (0, 408, 429, 499) or self.code >= 500 or self.status == "ABORTED"


@dataclass(frozen=True, slots=True)
class TopicName:
    project: str
    id: str

    def __post_init__(self) -> None:
        if not re.fullmatch(PROJECT_PATTERN, self.project):
            raise finis.InputError(f"{self.project!r} is no Google Cloud project id")
        if not re.fullmatch(TOPIC_PATTERN, self.id) or self.id.startswith("goog"):
            raise finis.InputError(
                f"{self.id!r} is no topic id: use 3 to 255 letters, digits and -_.~+%, "
                "beginning with a letter and not with 'goog'"
            )

    def __str__(self) -> str:
        return f"projects/{self.project}/topics/{self.id}"


class Identity(Protocol):
    async def token(self, *, rejected: str | None = None) -> str:
        """An access token, other than the one that Pub/Sub has just `rejected`."""


def new_session() -> aiohttp.ClientSession:
    # Tenants share the session, so it must not carry cookies from one to the next.
    return aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=True,
    )


async def exchange(
    session: aiohttp.ClientSession, method: str, url: URL, what: str, **options: Any
) -> tuple[int, dict[str, Any]]:
    """One request: the HTTP status, and the body if that is a JSON object."""
    try:
        async with session.request(method, url, allow_redirects=False, **options) as response:
            body = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = str(error) or f"no answer in {_TIMEOUT_SECONDS} s"
        status = TIMED_OUT if isinstance(error, TimeoutError) else ""
        raise PubSubError(f"cannot {what}: {cause}", status=status) from None
    try:
        reply = json.loads(body)
    except ValueError:
        reply = None
    return response.status, reply if isinstance(reply, dict) else {}


@dataclass(frozen=True, slots=True)
class PubSub:
    """Pub/Sub as one identity sees it. An emulator needs none."""

    session: aiohttp.ClientSession
    endpoint: str
    identity: Identity | None

    async def perform(self, action: Action, topic: TopicName) -> None:
        """Return once the topic is as `action` wants it. Each may be repeated."""
        if action == "delete":
            await self._call("DELETE", topic, f"delete {topic}", tolerate="NOT_FOUND")
        elif await self._call("GET", topic, f"look up {topic}", tolerate="NOT_FOUND") is None:
            # Looking first lets a key that may not create topics adopt one that exists.
            if action == "exists":
                raise PubSubError(f"{topic} does not exist", 404, "NOT_FOUND")
            await self._call("PUT", topic, f"create {topic}", body={}, tolerate="ALREADY_EXISTS")

    async def publish(self, topic: TopicName, data: bytes, attributes: Mapping[str, str]) -> str:
        """Return the message's id, which shows that Pub/Sub has it."""
        message = {"data": base64.b64encode(data).decode(), "attributes": attributes}
        what = f"publish to {topic}"
        match await self._call("POST", topic, what, verb=":publish", body={"messages": [message]}):
            case {"messageIds": [str(message_id)]}:
                return message_id
        raise PubSubError(f"cannot {what}: the answer has no message id")

    async def _call(
        self,
        method: str,
        topic: TopicName,
        what: str,
        *,
        verb: str = "",
        body: object = None,
        tolerate: str | None = None,
    ) -> dict[str, Any] | None:
        path = f"/v1/projects/{topic.project}/topics/{quote(topic.id, safe='')}{verb}"
        url = URL(self.endpoint.rstrip("/") + path, encoded=True)
        token = None
        for _ in range(2):
            token = await self.identity.token(rejected=token) if self.identity else None
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            code, reply = await exchange(
                self.session, method, url, what, json=body, headers=headers
            )
            if code != 401:
                break
        if code == 200:
            return reply
        # Only Google's own status counts: a bare 404 may be a proxy's, and proves no absence.
        match reply:
            case {"error": {"status": str(status)} as error}:
                if status == tolerate:
                    return None
                message = f"cannot {what}: {code} {status}: {error.get('message', '')}"
                raise PubSubError(message, code, status)
        raise PubSubError(f"cannot {what}: HTTP {code} from {url.origin()}", code)

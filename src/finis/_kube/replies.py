"""What the head of a reply says: a refusal, whether to try again, and the server's warnings."""

from __future__ import annotations

import re
from collections.abc import Iterator

import aiohttp

from finis._base.errors import ApiError
from finis._base.text import printable
from finis._kube.status import failure, is_budget_refusal

RETRIES = 4
_RETRIES_WHEN_THROTTLED = 10
_WARNING = re.compile(r'299 \S+ "((?:[^"\\]|\\.)*)"')


def refusal(what: str, reply: aiohttp.ClientResponse, content: bytes, sensitive: bool) -> ApiError:
    if 300 <= reply.status < 400:
        message = "the server redirects elsewhere; put the API server's own URL in the kubeconfig"
        return ApiError(what, code=reply.status, message=message)
    error = failure(what, reply.status, content, sensitive=sensitive)
    if seconds := retry_after(reply):
        error.details = {**error.details, "retryAfterSeconds": seconds}
    return error


def retries_after(error: ApiError, reply: aiohttp.ClientResponse, repeatable: bool) -> int:
    if is_budget_refusal(error):
        return 0
    # Turned away unread, as by a server that is shutting down. A 500 or a 504 may also carry
    # Retry-After, but comes of a time-out, after which a write may still land.
    if error.code == 429 or (error.code == 503 and "Retry-After" in reply.headers):
        return _RETRIES_WHEN_THROTTLED
    # A webhook that is down stays down, and each attempt may wait out its whole time limit.
    passing = error.code in (500, 502, 503, 504) and "webhook" not in error.message
    return RETRIES if repeatable and passing else 0


def retry_after(reply: aiohttp.ClientResponse) -> float:
    seconds = reply.headers.get("Retry-After", "")
    return float(seconds) if seconds.isdecimal() else 0.0


def warnings(reply: aiohttp.ClientResponse) -> Iterator[str]:
    for header in reply.headers.getall("Warning", ()):
        for quoted in _WARNING.findall(header):
            yield printable(re.sub(r"\\(.)", r"\1", quoted))


class NotUpgraded(Exception):
    def __init__(self, reply: aiohttp.ClientResponse, content: bytes) -> None:
        self.reply, self.content = reply, content


async def upgraded(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """A middleware for WebSockets: aiohttp would follow a redirect, and drop a refusal's body."""
    reply = await send(request)
    if reply.status != 101:
        async with reply:
            raise NotUpgraded(reply, await reply.read())
    return reply

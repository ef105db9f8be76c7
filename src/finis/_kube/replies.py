"""What the head of a reply says: a refusal, whether to try again, and the server's warnings."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache

from finis._base.errors import ApiError
from finis._base.text import printable
from finis._kube.status import failure, is_budget_refusal, is_refusal
from finis._kube.wire import Connection

RETRIES = 4
_RETRIES_WHEN_THROTTLED = 10
_WARNING = re.compile(r'299 \S+ "((?:[^"\\]|\\.)*)"')


def refusal(what: str, reply: Connection, content: bytes, sensitive: bool) -> ApiError:
    if 300 <= reply.status < 400:
        message = "the server redirects elsewhere; put the API server's own URL in the kubeconfig"
        return ApiError(what, code=reply.status, message=message)
    error = failure(what, reply.status, content, sensitive=sensitive)
    if seconds := retry_after(reply):
        error.details = {**error.details, "retryAfterSeconds": seconds}
    return error


def retries_after(error: ApiError, reply: Connection, repeatable: bool) -> int:
    if is_budget_refusal(error) or is_refusal(error):
        return 0
    # Turned away unread, as by a server that is shutting down. A 500 or a 504 may also carry
    # Retry-After, but comes of a time-out, after which a write may still land.
    if error.code == 429 or (error.code == 503 and b"retry-after" in reply.headers):
        return _RETRIES_WHEN_THROTTLED
    # A webhook that is down stays down, and each attempt may wait out its whole time limit.
    passing = error.code in (500, 502, 503, 504) and "webhook" not in error.message
    return RETRIES if repeatable and passing else 0


def retry_after(reply: Connection) -> float:
    seconds = reply.header("Retry-After")
    return float(seconds) if seconds.isdecimal() else 0.0


def warnings(reply: Connection) -> Iterator[str]:
    for quoted in _WARNING.findall(reply.header("Warning")):
        yield printable(re.sub(r"\\(.)", r"\1", quoted))


@lru_cache(maxsize=1)
def moment(date: bytes) -> datetime | None:
    """The time in a Date header."""
    from email.utils import parsedate_to_datetime  # Slow to import, and a delete never asks.

    try:
        return parsedate_to_datetime(date.decode()).astimezone(UTC)
    except ValueError:
        return None

"""The one error tree. A message names the object, the cause and, where there is one, the fix."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

SHORTEST_WAIT = 0.05


class Error(Exception):
    """Base of every error that finis raises."""


class ConfigError(Error):
    """The kubeconfig, or the credentials that it names, cannot be used."""


class InputError(Error, ValueError):
    """A file, name, selector or argument is malformed."""


class InvalidSpec(InputError):
    """An object's spec does not fit the type of its `Kind`."""


class Refused(Error):
    """finis declined to act, and changed nothing: consent is missing or the request is unsafe."""


class Unreachable(Error):
    """No answer came from the API server. A write that ends this way may still have landed."""


class NotServed(Error):
    """The cluster does not serve the kind, or not in that version."""


class ApiError(Error):
    """The API server answered with a failure.

    `code` is the HTTP status; `reason`, `message` and `details` come from the server's Status.
    `redacted` is the error's text without the values that the server quotes from the request, for
    a place that others read, such as an Event.
    """

    def __init__(
        self,
        what: str,
        *,
        code: int,
        reason: str = "",
        message: str = "",
        details: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(f"cannot {what}: {message or reason or f'HTTP {code}'}")
        self.code = code
        self.reason = reason
        self.message = message
        self.details: Mapping[str, Any] = details or {}
        self.redacted = str(self)


class Unauthorized(ApiError):
    """401: the server did not accept the credentials."""


class Forbidden(ApiError):
    """403: RBAC or admission refused the request."""


class NamespaceTerminating(Forbidden):
    """403: the namespace is being deleted and accepts no new objects."""


class NotFound(ApiError):
    """404: the object does not exist."""


class Conflict(ApiError):
    """409: the name is taken, or the object changed since it was read."""


class Invalid(ApiError):
    """422: the object is invalid, or a test in a JSON patch failed."""


class Expired(ApiError):
    """410: the resourceVersion or continue token is too old."""


class Wait(Error):
    """Raise from a handler to say "not yet": it runs again after `seconds`, or on a change."""

    def __init__(self, reason: str, seconds: float = 10) -> None:
        super().__init__(reason)
        self.reason = reason
        # A deadline that has passed gives zero or less, which would spin.
        self.seconds = max(SHORTEST_WAIT, seconds)


class Blocked(Error):
    """Raise from a handler to say that a person has to act, and what they must do."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

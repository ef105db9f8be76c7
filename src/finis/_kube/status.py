"""A failure that the server reports, as an error of ours."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any

import msgspec

from finis._base import errors
from finis._base.errors import ApiError
from finis._base.text import printable

_CLASSES: dict[int, type[ApiError]] = {
    401: errors.Unauthorized,
    403: errors.Forbidden,
    404: errors.NotFound,
    409: errors.Conflict,
    410: errors.Expired,
    422: errors.Invalid,
}


class _Status(msgspec.Struct):
    kind: str
    code: int = 0
    reason: str = ""
    message: str = ""
    details: dict[str, Any] | None = None


def failure(what: str, code: int, body: bytes, *, sensitive: bool = False) -> ApiError:
    """The error for a reply, or with code 0 for the Status in a watch's ERROR event."""
    try:
        status = msgspec.json.decode(body, type=_Status)
    except ValueError:
        # From a proxy or a load balancer, or from the server's outermost handler.
        text = "" if sensitive or b"<" in body else " ".join(body.decode(errors="replace").split())
        phrase = next((known.phrase for known in HTTPStatus if known == code), "")
        status = _Status("", message=f"HTTP {code} {phrase}" + (f": {text[:200]}" if text else ""))
    code = code or status.code or 500
    error = _CLASSES.get(code, ApiError)
    if code == 403 and "NamespaceTerminating" in _causes(status.details):
        error = errors.NamespaceTerminating
    elif code == 401:
        status.message = "the server does not accept the credentials; log in again or renew them"
    elif sensitive and status.kind:
        _withhold(status, code)
    return error(
        what,
        code=code,
        reason=status.reason,
        message=printable(status.message),
        details=status.details,
    )


def is_too_new(error: ApiError) -> bool:
    """Whether the server has not reached the resourceVersion asked for, as after a restore."""
    return "ResourceVersionTooLarge" in _causes(dict(error.details))


def _causes(details: dict[str, Any] | None) -> list[str]:
    return [cause.get("reason") for cause in (details or {}).get("causes") or ()]


def _withhold(status: _Status, code: int) -> None:
    """Keep only what cannot hold a value: decoders, validators and webhooks all quote them."""
    details = status.details or {}
    causes = [
        # A patch that does not decode is quoted whole, but under the field "patch".
        {key: cause[key] for key in ("reason", "field") if key in cause}
        for cause in details.get("causes") or ()
    ]
    status.details = {key: details[key] for key in ("name", "group", "kind") if key in details}
    if causes:
        status.details["causes"] = causes
    by_rbac = code == 403 and status.message.partition(" is forbidden: ")[2].startswith('User "')
    if by_rbac or (code in (404, 409) and details.get("name") and not causes):
        return
    fields = ", ".join(" ".join(cause.values()) for cause in causes)
    status.message = (
        f"{status.reason or f'HTTP {code}'}{f' ({fields})' if fields else ''}; "
        "the server's message is withheld, since it may quote the Secret"
    )

"""What went wrong with a request, as an error of ours and in words that are safe to show."""

from __future__ import annotations

import json
import re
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

# How server-side apply answers a field of the wrong type, with a 500.
_MISTYPED = "failed to create typed patch object"
_TOO_LARGE = re.compile(
    "etcdserver: request is too large|rpc error: .* trying to send message larger than max"
)
_QUOTING = ("Invalid value", "Unsupported value", "Duplicate value", "Not found")
_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")

# The beginnings of messages that name a Secret, a user or a webhook, and quote no value.
_HARMLESS = re.compile(
    r"""
    \w+\ "[^"]*"\ (not\ found|already\ exists)$
    | secrets(\ "[^"]*")?\ is\ forbidden:\ (User\ "|exceeded\ quota|unable\ to\ create\ new).*
    | Operation\ cannot\ be\ fulfilled\ on\ \w+\ "[^"]*":\ .*
    | failed\ to\ create\ typed\ patch\ object
    | etcdserver:\ request\ is\ too\ large
    | Apply\ failed\ with\ \d+\ conflicts?:\ conflicts?\ with\ "[^"]*"
    | admission\ webhook\ "[^"]*"\ denied\ the\ request
    | Internal\ error\ occurred:\ failed\ calling\ webhook\ "[^"]*"
    | secrets\ "[^"]*"\ is\ forbidden:\ (ValidatingAdmissionPolicy|policy)\ '[^']*'
      (\ with\ binding\ '[^']*')?\ denied\ request
    """,
    re.VERBOSE,
)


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
    found = error(
        what,
        code=code,
        reason=status.reason,
        message=printable(status.message),
        details=status.details,
    )
    if not sensitive and (said := _without_values(status)) != status.message:
        found.redacted = f"cannot {what}: {printable(said)}"
    return found


def is_refusal(error: BaseException) -> bool:
    """Whether it is the server's answer about this very body, as opposed to an outage."""
    return isinstance(error, ApiError) and (
        error.code in (400, 403, 404, 422)
        or is_too_large(error)
        or error.message.startswith(_MISTYPED)
    )


def is_too_large(error: ApiError) -> bool:
    """Above 3 MiB the API server says so with a 413. Below that it passes on etcd's 500."""
    return error.code == 413 or (error.code == 500 and bool(_TOO_LARGE.match(error.message)))


def is_budget_refusal(error: ApiError) -> bool:
    """Whether a PodDisruptionBudget refused an eviction. Not every such 429 gives a cause."""
    return error.code == 429 and "disruption budget" in error.message


def is_too_new(error: ApiError) -> bool:
    """Whether the server has not reached the resourceVersion asked for, as after a restore."""
    return "ResourceVersionTooLarge" in _causes(dict(error.details))


def _causes(details: dict[str, Any] | None) -> list[str]:
    return [cause.get("reason") for cause in (details or {}).get("causes") or ()]


def _without_values(status: _Status) -> str:
    """A refused change to a Job or a Pod quotes its whole spec, with the passwords in its `env`."""
    if status.message.startswith(_MISTYPED):
        return status.message.partition(", got ")[0]
    said = status.message
    for cause in (status.details or {}).get("causes") or ():
        if status.reason == "Invalid" and (message := cause.get("message")):
            said = said.replace(message, _without_value(message))
    return said


def _without_value(cause: str) -> str:
    """A cause reads `TYPE: VALUE: DETAIL`, and any further lines are a diff."""
    line = cause.partition("\n")[0]
    type_, _, rest = line.partition(": ")
    if type_ not in _QUOTING:
        return line
    try:
        end = json.JSONDecoder().raw_decode(rest)[1]
    except ValueError:
        # Before 1.34 a structure is in Go's syntax.
        end = rest.rfind("}: ") + 1 or len(rest)
    value, detail = rest[:end], rest[end:]
    # For a field of the wrong type, it gives the name of that type in place of the value.
    private = value.startswith('"') and value[1:-1] not in _TYPES
    return type_ + (detail.replace(value, "the value") if private else detail)


def _withhold(status: _Status, code: int) -> None:
    """Keep only what cannot hold a value: decoders, validators and webhooks all quote them."""
    details = status.details or {}
    causes = [
        # Without the key of `data[key]`: the invalid one may be a value typed in the wrong place.
        {"reason": cause.get("reason", ""), "field": cause.get("field", "").partition("[")[0]}
        for cause in details.get("causes") or ()
    ]
    status.details = {key: details[key] for key in ("name", "group", "kind") if key in details}
    if causes:
        status.details["causes"] = causes
    if not status.reason.isalpha():  # A webhook can put any text there.
        status.reason = ""
    harmless = _HARMLESS.match(status.message)
    kept = harmless[0] if harmless else status.reason or f"HTTP {code}"
    if kept != status.message:
        if fields := ", ".join(cause["field"] for cause in causes if cause["field"]):
            kept += f" ({fields})"
        status.message = f"{kept}; the rest is withheld, since it may quote the Secret"

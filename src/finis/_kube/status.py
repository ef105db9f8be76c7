"""What went wrong with a request, as an error of ours and in words that are safe to show."""

from __future__ import annotations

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

# The beginnings of messages that name a Secret, a user or a webhook, and quote no value.
_HARMLESS = re.compile(
    r"""
    \w+\ "[^"]*"\ (not\ found|already\ exists)$
    | secrets(\ "[^"]*")?\ is\ forbidden:\ (User\ "|exceeded\ quota|unable\ to\ create\ new).*
    | Operation\ cannot\ be\ fulfilled\ on\ \w+\ "[^"]*":\ .*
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
    return error(
        what,
        code=code,
        reason=status.reason,
        message=printable(status.message),
        details=status.details,
    )


def is_budget_refusal(error: ApiError) -> bool:
    """Whether a PodDisruptionBudget refused an eviction. Not every such 429 gives a cause."""
    return error.code == 429 and "disruption budget" in error.message


def is_too_new(error: ApiError) -> bool:
    """Whether the server has not reached the resourceVersion asked for, as after a restore."""
    return "ResourceVersionTooLarge" in _causes(dict(error.details))


def _causes(details: dict[str, Any] | None) -> list[str]:
    return [cause.get("reason") for cause in (details or {}).get("causes") or ()]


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

"""A CloudEvent in an HTTP request becomes one Pub/Sub message, in binary mode."""

from __future__ import annotations

import base64
import re
import uuid
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import unquote

import msgspec

import finis

MAX_MESSAGE_BYTES = 10_000_000
_MAX_ATTRIBUTES = 100
_MAX_KEY_BYTES = 256
_MAX_VALUE_BYTES = 1024

_STRUCTURED = "application/cloudevents+json"
_VERSIONS = ("1.0", "0.3")
_CORE = frozenset(
    {"specversion", "id", "source", "type", "time", "subject"}
    | {"datacontenttype", "dataschema", "schemaurl", "datacontentencoding"}
)
_NULL = msgspec.Raw(b"null")


class BadEvent(finis.InputError):
    """Sending the event again will not help. `status` is the HTTP answer."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class Message(NamedTuple):
    data: bytes
    attributes: dict[str, str]


def to_message(headers: Iterable[tuple[str, str]], body: bytes) -> Message:
    fields: dict[str, str] = {}
    for name, value in headers:
        name = name.lower()
        wanted = name == "content-type" or name.startswith("ce-")
        if wanted and fields.setdefault(name, value) != value:
            raise BadEvent(f"the header {name!r} is given twice, with different values")
    content_type = fields.pop("content-type", "")
    media_type = _media_type(content_type)
    if media_type == _STRUCTURED:
        context, data = _structured(body)
    elif media_type.startswith("application/cloudevents"):
        raise BadEvent(f"{media_type!r} is not supported: send one event as {_STRUCTURED}", 415)
    elif not fields:
        raise BadEvent(f"this is no CloudEvent: send ce-* headers, or Content-Type: {_STRUCTURED}")
    else:
        context = {name[3:]: _header_value(name, value) for name, value in fields.items()}
        data = body
        if content_type:
            context["datacontenttype"] = content_type
    message = Message(data, {f"ce-{name}": value for name, value in _completed(context).items()})
    _check_limits(message)
    return message


def _media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def _header_value(name: str, value: str) -> str:
    if quoted := re.fullmatch(r'"((?:[^"\\]|\\.)*)"', value):
        value = re.sub(r"\\(.)", r"\1", quoted[1])
    try:
        return unquote(value, errors="strict")
    except UnicodeError:
        raise BadEvent(f"the header {name!r} is not percent-encoded UTF-8") from None


def _structured(body: bytes) -> tuple[dict[str, str], bytes]:
    try:
        # Values stay raw, so that the payload's numbers arrive digit for digit.
        event = msgspec.json.decode(body.decode("utf-8-sig"), type=dict[str, msgspec.Raw])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise BadEvent(f"the body is no JSON object in UTF-8: {error}") from None
    # A null attribute is an absent one, but null is a payload like any other.
    data = event.pop("data", None)
    event = {name: value for name, value in event.items() if value != _NULL}
    encoded = event.pop("data_base64", None)
    for name, value in event.items():
        if name in _CORE and not _is_string(value):
            raise BadEvent(f"the attribute {name!r} must be a string")
    context = {name: _text(value) for name, value in event.items()}
    if encoded is not None:
        if data is not None and data != _NULL:
            raise BadEvent("the event has both data and data_base64: give one")
        try:
            return context, base64.b64decode(msgspec.json.decode(encoded, type=str), validate=True)
        except (ValueError, msgspec.DecodeError):
            raise BadEvent("data_base64 is not base64") from None
    if data is None:
        return context, b""
    # In 0.3, encoded data is a string whatever its type, and goes on beside that attribute.
    is_encoded = context.get("specversion") == "0.3" and "datacontentencoding" in context
    if not (is_encoded or context.get("datacontenttype")):
        # The one type that an event format implies: the message has left that format.
        context["datacontenttype"] = "application/json"
    if (
        _media_type(context.get("datacontenttype", "")).endswith(("/json", "+json"))
        and not is_encoded
    ):
        return context, bytes(data)
    return context, b"" if data == _NULL else _text(data).encode()


def _is_string(value: msgspec.Raw) -> bool:
    return memoryview(value)[0] == ord('"')


def _text(value: msgspec.Raw) -> str:
    """A JSON string's content, and any other value as JSON."""
    return msgspec.json.decode(value, type=str) if _is_string(value) else bytes(value).decode()


def _completed(context: dict[str, str]) -> dict[str, str]:
    for name in context:
        if not re.fullmatch(r"[a-z0-9]+", name):
            raise BadEvent(f"{name[:64]!r} is no attribute name: use a-z and 0-9")
    context = {name: value for name, value in context.items() if value or name not in _CORE}
    for required in ("specversion", "source", "type"):
        if required not in context:
            raise BadEvent(f"the event has no {required}")
    if context["specversion"] not in _VERSIONS:
        raise BadEvent(f"specversion is {context['specversion'][:64]!r}; use 1.0 or 0.3")
    if "time" in context and not _is_timestamp(context["time"]):
        raise BadEvent(f"time is {context['time'][:64]!r}; use RFC 3339: 2030-01-31T12:00:00Z")
    return {
        "id": str(uuid.uuid4()),
        "time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        **context,
    }


def _is_timestamp(text: str) -> bool:
    shape = r"(\d{4}-\d\d-\d\dT\d\d:\d\d):([0-5]\d|60)(\.\d+)?(Z|[+-]\d\d:\d\d)"
    found = re.fullmatch(shape, text.upper(), re.ASCII)
    try:
        # Without its seconds, since datetime knows no leap second.
        return bool(found and datetime.fromisoformat(found[1] + found[4]))
    except ValueError:
        return False


def _check_limits(message: Message) -> None:
    if (count := len(message.attributes)) > _MAX_ATTRIBUTES:
        raise BadEvent(f"the event has {count} attributes; Pub/Sub takes {_MAX_ATTRIBUTES}", 413)
    total = len(message.data)
    for key, value in message.attributes.items():
        try:
            size = len(value.encode())
        except UnicodeError:
            raise BadEvent(f"{key[:64]} is not UTF-8") from None
        if len(key) > _MAX_KEY_BYTES:
            raise BadEvent(f"the name {key[:64]}... is over Pub/Sub's {_MAX_KEY_BYTES} bytes", 413)
        if size > _MAX_VALUE_BYTES:
            raise BadEvent(f"{key} has {size} bytes; Pub/Sub takes {_MAX_VALUE_BYTES}", 413)
        total += len(key) + size
    if total > MAX_MESSAGE_BYTES:
        raise BadEvent(f"the event has {total} bytes; Pub/Sub takes {MAX_MESSAGE_BYTES}", 413)

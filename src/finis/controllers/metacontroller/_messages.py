"""What hooks are sent, and what they may answer."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec

import finis
from finis.controllers.metacontroller._gojson import Json, number
from finis.controllers.metacontroller._spec import Version

Objects = Mapping[finis.Kind, Iterable[finis.Object]]
R = TypeVar("R", bound="Message")

_decode = msgspec.json.Decoder(float_hook=number).decode


class BadReply(finis.Error):
    """A hook's reply is not what its protocol allows."""


class Message(msgspec.Struct, rename="camel"):
    pass


class Reply(Message):
    status: Json | None = None
    resync_after_seconds: float | None = None
    finalized: bool | None = None


class CompositeReply(Reply):
    children: list[Json] | None = None

    def __post_init__(self) -> None:
        _check_children(self.children, "children")


class DecoratorReply(Reply):
    children: list[Json] | None = msgspec.field(default=None, name="attachments")
    labels: dict[str, str | None] | None = None
    annotations: dict[str, str | None] | None = None

    def __post_init__(self) -> None:
        _check_children(self.children, "attachments")


class _Expression(Message):
    key: str
    operator: str
    values: list[str] | None = None


class RelatedSelector(Message):
    match_labels: dict[str, str] | None = None
    match_expressions: list[_Expression] | None = None


class RelatedRule(Message):
    api_version: str
    resource: str
    label_selector: RelatedSelector | None = None
    namespace_selector: RelatedSelector | None = None
    namespace: str | None = None
    names: list[str] | None = None


class CustomizeReply(Message):
    related_resources: list[RelatedRule] | None = None


class _Metadata(Message):
    name: str | None = None
    generate_name: str | None = None
    namespace: str | None = None
    labels: dict[str, str | None] | None = None
    annotations: dict[str, str | None] | None = None
    owner_references: list[Json] | None = None


class _Child(Message):
    """The part of a child that we read. The API server judges the rest."""

    api_version: str
    kind: str
    metadata: _Metadata

    def __post_init__(self) -> None:
        finis.Kind(self.api_version, self.kind)
        if not (self.metadata.name or self.metadata.generate_name):
            raise ValueError("its metadata needs a `name` or a `generateName`")


def object_map(objects: Objects, parent: finis.Object, version: Version) -> dict[str, Json]:
    """The two-level map in which a request carries children and related objects."""
    relative = version == "v1" and parent.namespace is not None

    def key(obj: finis.Object) -> str:
        return obj.name if relative or not obj.namespace else f"{obj.namespace}/{obj.name}"

    return {
        f"{kind.kind}.{kind.api_version}": {
            key(obj): obj.to_dict()
            for obj in members
            if not relative or obj.namespace == parent.namespace
        }
        for kind, members in objects.items()
    }


def parse(body: bytes, shape: type[R], *, strict: bool) -> R:
    """Raises `BadReply`, which never quotes the body: it may hold a Secret's data."""
    try:
        reply = msgspec.convert(_decode(body), shape)
        if strict:
            _check_fields(json.loads(body, object_pairs_hook=tuple), reply, "$")
    except (msgspec.DecodeError, ValueError) as error:
        raise BadReply(str(error) if body.strip() else "it is empty") from None
    except RecursionError:
        raise BadReply("it is nested too deeply") from None
    return reply


def _check_children(children: list[Json] | None, field: str) -> None:
    for index, child in enumerate(children or ()):
        try:
            msgspec.convert(child, _Child)
        except msgspec.ValidationError as error:
            raise ValueError(f"{field}[{index}]: {error}") from None


def _check_fields(pairs: Any, parsed: Any, path: str) -> None:
    """Refuse unknown and repeated fields, wherever the protocol rather than the hook names them."""
    if isinstance(parsed, list):
        for index, item in enumerate(parsed):
            _check_fields(pairs[index], item, f"{path}[{index}]")
    elif isinstance(parsed, Message):
        known = dict(zip(parsed.__struct_encode_fields__, parsed.__struct_fields__, strict=True))
        counts = Counter(name for name, _ in pairs)
        for name, value in pairs:
            if name not in known or counts[name] > 1:
                problem = "repeated" if name in known else "unknown"
                raise ValueError(
                    f"{problem} field {name[:80]!r} at `{path}`, which "
                    "responseUnMarshallMode strict refuses"
                )
            _check_fields(value, getattr(parsed, known[name]), f"{path}.{name}")

"""A write's content as it is sent, and what it and the outcome tell a cache."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol

import msgspec

from finis._base.builtin import FOREGROUND, ORPHAN
from finis._base.errors import ApiError, Conflict, InputError, NotFound
from finis._base.objects import Object, is_removed
from finis._base.resource import Resource
from finis._kube.status import failure

Patch = Mapping[str, Any] | Sequence[Mapping[str, Any]]

# What JSON may hold unescaped, and YAML refuses or folds as a line break.
_NOT_YAML = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8\xa9]|\xef\xbf[\xbe\xbf]")


class Observer(Protocol):
    """Hears of every write, so that a cache can show it before the watch does."""

    def before_write(self) -> None:
        """Called before each attempt is sent. Raises where writing is no longer allowed."""

    async def before_release(self, obj: Object, names: Collection[str] | None) -> None:
        """These finalizers are about to come off. None: any that `obj`, an update, lacks."""

    def wrote(self, obj: Object, *, alone: bool) -> None:
        """`obj` is stored. With `alone`, this write is all that its resourceVersion stands for."""

    def removed(self, obj: Object) -> None:
        """`obj` is gone from the server."""

    def unsure(self, resource: Resource, namespace: str | None, name: str) -> None:
        """A write conflicted or its reply was lost, so what is cached of this may be stale."""


def encode(content: Patch, what: str, *, as_yaml: bool) -> bytes:
    """The JSON to send. The server reads that of an apply `as_yaml`."""
    try:
        body = msgspec.json.encode(content, enc_hook=_plain)
    except TypeError as error:
        raise InputError(f"cannot {what}: it is not JSON: {error}") from None
    except UnicodeEncodeError:  # It carries the text, which may be a Secret's.
        raise InputError(f"cannot {what}: it is not JSON: some text is not Unicode") from None
    return _NOT_YAML.sub(lambda odd: b"\\u%04x" % ord(odd[0].decode()), body) if as_yaml else body


def _plain(value: object) -> object:
    if isinstance(value, MappingProxyType):  # An object's labels or annotations.
        return dict(value)
    raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")


def expected_version(content: Patch) -> str | None:
    """The resourceVersion that a write is conditional on, if any."""
    if isinstance(content, Mapping):
        return (content.get("metadata") or {}).get("resourceVersion") or None
    path = "/metadata/resourceVersion"
    return next((step.get("value") for step in content if step.get("path") == path), None)


class _Uid(msgspec.Struct):
    uid: str = ""


class _DeleteReply(msgspec.Struct):
    kind: str = ""
    status: msgspec.Raw = msgspec.Raw()
    metadata: _Uid | None = None
    details: _Uid | None = None


def deleted_as(obj: Object, body: bytes) -> Object | None:
    """What the reply to a DELETE shows: the object as it lingers, or None if it has gone.

    A reply that proves neither gives `obj` itself.
    """
    try:
        reply = msgspec.json.decode(body, type=_DeleteReply)
    except ValueError:
        return obj
    if reply.kind == "Status" and bytes(reply.status) == b'"Failure"':
        raise failure(f"delete {obj}", 0, body)
    if reply.metadata and reply.metadata.uid == obj.uid:
        state = Object(obj.kind, body)
        return state if state.deleting and not is_removed(state) else None
    # The API server's own storage names the UID that it removed.
    return None if reply.details and reply.details.uid == obj.uid else obj


def preconditions(obj: Object, propagation: str) -> dict[str, str]:
    """What makes a DELETE apply to this state of the object alone.

    With only the UID, it can overtake a finalizer that was just confirmed
    (kubernetes/kubernetes#77988).
    """
    # Where the DELETE itself takes off the last finalizer, the server refuses any resourceVersion.
    if propagation == "Background" and obj.finalizers and {*obj.finalizers} <= {FOREGROUND, ORPHAN}:
        return {"uid": obj.uid}
    return {"uid": obj.uid, "resourceVersion": obj.resource_version}


def may_have_landed(error: BaseException) -> bool:
    """A write that was cancelled on its way may land, like one whose reply was lost."""
    if not isinstance(error, ApiError):
        return True
    return isinstance(error, Conflict | NotFound) or error.code >= 500

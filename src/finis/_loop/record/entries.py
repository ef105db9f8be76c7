"""What is stored about one object, and how the Secrets that store it are named and encoded."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple

import msgspec

from finis._base.errors import InputError
from finis._base.kind import Kind
from finis._base.objects import Object, Ref, raw_json
from finis.kinds import Secret
from finis.names import PREFIX, RECORD_KEY, RECORD_LABEL

# RBAC names each of them, so their number is fixed. Each write sends a whole Secret, so that
# several small ones cost less than one large one.
_YOUNG_SECRETS = 4
_ORPHAN_SECRETS = 2
# A Secret holds 1 MiB.
_MOST_STORED = 1_000_000
_MOST_UNPACKED = 64 * 1024 * 1024
_GZIP = 31
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_COPY_OF_DATA = re.compile(r'"(data|stringData)"\s*:')

State = Literal["young", "overtaken", "orphan"]


class Id(NamedTuple):
    """An object can be both: one finalizer was forced off, and another still holds it."""

    loop: str
    uid: str
    orphan: bool = False


class Entry(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True, gc=False):
    """Stored data: a later release keeps reading it."""

    loop: str
    state: State
    api_version: str
    kind: str
    namespace: str | None
    name: str
    uid: str
    resource_version: str
    # Those of the Loop whose cleanups have yet to run.
    finalizers: tuple[str, ...]
    # The object, less the fields above that change or that lists leave out.
    body: msgspec.Raw
    since: datetime | None = None
    reason: str = ""
    # While `finis orphans` cleans it up, a namesake waits.
    claimed_until: datetime | None = None

    @property
    def id(self) -> Id:
        return Id(self.loop, self.uid, self.state == "orphan")

    @property
    def ref(self) -> Ref:
        return Ref(self.api_version, self.kind, self.namespace, self.name, self.uid)

    def is_of(self, kind: Kind) -> bool:
        """In any version."""
        return (self.api_version.rpartition("/")[0], self.kind) == (kind.group, kind.kind)

    def object(self, kind: Kind) -> Object:
        body = msgspec.json.decode(self.body)
        # So that a cleanup is for the very object that was listed, and looked for.
        body["metadata"] = body.get("metadata", {}) | {
            "namespace": self.namespace,
            "name": self.name,
            "uid": self.uid,
            "resourceVersion": self.resource_version,
        }
        if self.namespace is None:
            del body["metadata"]["namespace"]
        return Object.from_dict(body, kind)


class Making(NamedTuple):
    """An object that a pass is making things for, and the record in which it belongs."""

    entry: Entry
    home: str
    record: str


_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_entries = msgspec.json.Decoder(list[Entry]).decode


def entry_for(loop: str, state: State, obj: Object, finalizers: Sequence[str]) -> Entry:
    body: dict[str, Any] = _fields(raw_json(obj))
    metadata: dict[str, Any] = _fields(body["metadata"])
    body["metadata"] = metadata
    for field in ("managedFields", "resourceVersion", "namespace", "name", "uid"):
        metadata.pop(field, None)
    for field in ("apiVersion", "kind"):
        body.pop(field, None)
    if obj.kind == Secret:
        body.pop("data", None)
        # kubectl, kopf and the Metacontroller each keep a copy of the data in an annotation.
        metadata["annotations"] = {
            key: text
            for key, text in obj.annotations.items()
            if _is_note(key) or not (key == _LAST_APPLIED or _COPY_OF_DATA.search(text))
        }
    api_version, kind, namespace, name, _ = obj.ref
    stored = msgspec.Raw(msgspec.json.encode(body))
    version, names = obj.resource_version, tuple(finalizers)
    return Entry(loop, state, api_version, kind, namespace, name, obj.uid, version, names, stored)


def as_deleted(obj: Object, now: datetime, without: Iterable[str] = ()) -> Object:
    """The state that a cleanup expects: with a deletionTimestamp, and less finished finalizers."""
    body, done = obj.to_dict(), set(without)
    body["metadata"].setdefault("deletionTimestamp", now.strftime("%Y-%m-%dT%H:%M:%SZ"))
    body["metadata"]["finalizers"] = [name for name in obj.finalizers if name not in done]
    return Object.from_dict(body, obj.kind)


def with_notes_of(recorded: Object, state: Object, *, overrule: bool) -> Object:
    """A later state, with the annotations in which the controller had kept pins and the like.

    With `overrule` it loses any that it had itself. Its users' annotations always stay: one may
    say that the resource is to be kept.
    """
    notes = {key: text for key, text in recorded.annotations.items() if _is_note(key)}
    kept = {
        key: text for key, text in state.annotations.items() if not (overrule and _is_note(key))
    }
    body = state.to_dict()
    body["metadata"]["annotations"] = notes | kept
    return Object.from_dict(body, state.kind)


def _is_note(annotation: str) -> bool:
    return annotation.partition("/")[0].endswith(f".{PREFIX}")


def pack(entries: Iterable[Entry]) -> bytes | None:
    """None where they do not fit into a Secret."""
    text = msgspec.json.encode(list(entries))
    if len(text) > _MOST_UNPACKED:
        return None
    packed = zlib.compress(text, 3, _GZIP)
    return packed if len(packed) <= _MOST_STORED else None


def unpack(packed: bytes, where: str) -> list[Entry]:
    try:
        entries = _entries(zlib.decompressobj(_GZIP).decompress(packed, _MOST_UNPACKED))
        for entry in entries:
            entry.object(Kind(entry.api_version, entry.kind))
    except (zlib.error, msgspec.DecodeError, InputError, TypeError, AttributeError):
        # Not the library's words, which may quote the content.
        raise InputError(
            f"{where} is damaged: restore it, or remove its key {RECORD_KEY} to start afresh"
        ) from None
    # Copied, since each is a view that would keep the whole text alive.
    return [msgspec.structs.replace(entry, body=entry.body.copy()) for entry in entries]


def record_name(loop: str) -> str:
    """Loops whose names give the same one share a record, and each entry says whose it is."""
    return re.sub("[^a-z0-9]+", "-", loop.lower())[:63].strip("-") or "loop"


def secret_names(record: str) -> tuple[list[str], list[str]]:
    """Those for young objects, and those for orphans."""
    return (
        [f"finis-{record}-young-{number}" for number in range(_YOUNG_SECRETS)],
        [f"finis-{record}-orphans-{number}" for number in range(_ORPHAN_SECRETS)],
    )


def empty_secret(record: str, namespace: str, name: str) -> dict[str, Any]:
    metadata = {"name": name, "namespace": namespace, "labels": {RECORD_LABEL: record}}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata}


def is_record(obj: Object) -> bool:
    record = obj.labels.get(RECORD_LABEL)
    if record is None or obj.kind != Secret:
        return False
    return any(obj.name in names for names in secret_names(record))


def number(resource_version: str) -> int:
    """Those of etcd are ordered integers. An aggregated API's may not be, and have no order."""
    return int(resource_version) if resource_version.isdecimal() else 0

"""An object as the server sent it: metadata decoded, the rest kept as bytes until asked for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import datetime
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, cast

import msgspec

from finis._base.errors import InvalidSpec
from finis._base.kind import Kind, Spec, kind_of

_EMPTY: Mapping[str, str] = MappingProxyType({})


class Ref(NamedTuple):
    """Which object: `namespace` is None in cluster scope, and `uid` is None for an absent one."""

    api_version: str
    kind: str
    namespace: str | None
    name: str
    uid: str | None = None

    def to_json(self) -> dict[str, str | None]:
        """The REF of the commands' JSON."""
        return dict(zip(("apiVersion", "kind", "namespace", "name", "uid"), self, strict=True))

    def __str__(self) -> str:
        return describe(self.kind, self.namespace, self.name)


def describe(kind: str, namespace: str | None, name: str) -> str:
    """How messages name an object: `Bucket shop/logs`."""
    return f"{kind} {namespace}/{name}" if namespace else f"{kind} {name}"


class OwnerReference(msgspec.Struct, frozen=True, gc=False, rename="camel"):
    """An entry of metadata.ownerReferences."""

    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool | None = False
    block_owner_deletion: bool | None = False


class Meta(msgspec.Struct, frozen=True, gc=False, rename="camel"):
    name: str = ""
    namespace: str | None = None
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    finalizers: tuple[str, ...] | None = None
    owner_references: tuple[OwnerReference, ...] | None = None


class _Envelope(msgspec.Struct, gc=False):
    metadata: Meta = Meta()


_decode_envelope = msgspec.json.Decoder(_Envelope).decode
_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Object(Generic[Spec]):
    """One state of one object. Read-only: changing what it returns changes nothing elsewhere."""

    __slots__ = ("_body", "_kind", "_meta", "_raw")

    def __init__(self, kind: Kind[Spec], raw: bytes, meta: Meta | None = None) -> None:
        self._kind = kind
        self._raw = raw
        self._meta = meta or _decode_envelope(raw).metadata
        self._body: dict[str, Any] | None = None

    @classmethod
    def from_dict(cls, manifest: Mapping[str, Any], kind: Kind[Spec] | None = None) -> Object[Spec]:
        """An object with these fields. Raises `InputError` if no kind is given or named."""
        return cls(kind or kind_of(manifest), msgspec.json.encode(manifest))

    def to_dict(self) -> dict[str, Any]:
        """The whole object, as a copy that the caller may change."""
        return {**msgspec.json.decode(self._raw), **self._head()}

    @property
    def kind(self) -> Kind[Spec]:
        """Its API version and kind."""
        return self._kind

    @property
    def name(self) -> str:
        """`metadata.name`."""
        return self._meta.name

    @property
    def namespace(self) -> str | None:
        """None for a cluster-scoped object."""
        return self._meta.namespace or None

    @property
    def uid(self) -> str:
        """`metadata.uid`, which tells it from another object of the same name."""
        return self._meta.uid

    @property
    def resource_version(self) -> str:
        """`metadata.resourceVersion`, which every write changes."""
        return self._meta.resource_version

    @property
    def generation(self) -> int:
        """`metadata.generation`, or 0 for a kind that has none."""
        return self._meta.generation

    @property
    def created(self) -> datetime | None:
        """The creationTimestamp, or None if it was never stored."""
        return self._meta.creation_timestamp

    @property
    def deleting(self) -> datetime | None:
        """The deletionTimestamp, or None. For a Pod that is the end of its grace period."""
        return self._meta.deletion_timestamp

    @property
    def labels(self) -> Mapping[str, str]:
        """Its labels; empty if it has none."""
        labels = self._meta.labels
        return MappingProxyType(labels) if labels else _EMPTY

    @property
    def annotations(self) -> Mapping[str, str]:
        """Its annotations; empty if it has none."""
        annotations = self._meta.annotations
        return MappingProxyType(annotations) if annotations else _EMPTY

    @property
    def finalizers(self) -> tuple[str, ...]:
        """The names in `metadata.finalizers`, in order."""
        return self._meta.finalizers or ()

    @property
    def owners(self) -> tuple[OwnerReference, ...]:
        """Its owner references."""
        return self._meta.owner_references or ()

    @property
    def controller(self) -> OwnerReference | None:
        """The owner reference marked `controller`, if there is one."""
        for owner in self._meta.owner_references or ():
            if owner.controller:
                return owner
        return None

    @property
    def ref(self) -> Ref:
        """Which object it is, without its state."""
        kind = self._kind
        return Ref(kind.api_version, kind.kind, self.namespace, self.name, self.uid or None)

    @property
    def spec(self) -> Spec:
        """The spec: a dict, or the type that the `Kind` names. Raises `InvalidSpec` on a misfit."""
        spec = self.get("spec") or {}
        if self._kind.spec is None:
            return cast("Spec", spec)
        try:
            typed: Spec = msgspec.convert(spec, self._kind.spec)
        except msgspec.ValidationError as misfit:
            problem, _, path = str(misfit).partition(" - at `$")
            raise InvalidSpec(f"spec{path.removesuffix('`')}: {problem}") from None
        return typed

    @property
    def status(self) -> dict[str, Any]:
        """The status; empty if it has none."""
        return self.get("status") or {}

    def get(self, field: str, default: Any = None) -> Any:
        """A top-level field such as "data", or `default`. `obj[field]` raises `KeyError`."""
        return self[field] if field in self._fields() else default

    def __getitem__(self, field: str) -> Any:
        fields = self._fields()
        if isinstance(value := fields[field], msgspec.Raw):
            value = fields[field] = msgspec.json.decode(value)
        return value

    def __contains__(self, field: str) -> bool:
        return field in self._fields()

    def __str__(self) -> str:
        return describe(self._kind.kind, self.namespace, self.name)

    def __repr__(self) -> str:
        # Never the body: it may be a Secret's.
        return f"<{self} uid={self.uid} resourceVersion={self.resource_version}>"

    def _fields(self) -> dict[str, Any]:
        """The top-level fields. Each is decoded when it is first read: most never are."""
        if self._body is None:
            self._body = {**_split(self._raw), **self._head()}
        return self._body

    def _head(self) -> dict[str, str]:
        # List items of built-in kinds lack these, and metadata-only replies name another kind.
        return {"apiVersion": self._kind.api_version, "kind": self._kind.kind}


def view(obj: Object, kind: Kind[Spec] | None = None) -> Object[Spec]:
    """The same state for another reader, so that a cache never keeps or shares a decoded body."""
    return Object(kind or obj._kind, obj._raw, obj._meta)


def raw_json(obj: Object) -> bytes:
    """What the server sent, from which `Object(obj.kind, ...)` makes the same state again."""
    return obj._raw


def is_removed(reply: Object) -> bool:
    """Whether a write's reply shows an object that the server removed in that same request."""
    return (
        reply.deleting is not None
        and not reply.finalizers
        and not reply._meta.deletion_grace_period_seconds
        # A namespace is also held by finalizers in its spec.
        and not (reply.kind.kind == "Namespace" and (reply.get("spec") or {}).get("finalizers"))
    )


class Change(NamedTuple):
    """What a watch saw happen to one object.

    `type` is "ADDED", "MODIFIED" or "DELETED", and `old` the state before, if one was seen.
    `listed` is true where a list revealed the change: states in between were not seen, and for
    a deletion `object` is the last state known rather than the final one.
    """

    type: str
    object: Object
    old: Object | None = None
    listed: bool = False


class _RawEnvelope(msgspec.Struct):
    metadata: msgspec.Raw


_decode_raw_envelope = msgspec.json.Decoder(_RawEnvelope).decode


def metadata_fields(obj: Object, names: Iterable[str]) -> dict[str, Any]:
    """Those of its metadata, and not the managedFields, which can outweigh all the rest."""
    fields = _split(_decode_raw_envelope(obj._raw).metadata)
    return {name: msgspec.json.decode(fields[name]) for name in names if name in fields}


def is_partial(reply: Object) -> bool:
    """Whether the server sent metadata alone."""
    return reply._raw.startswith(b'{"kind":"PartialObjectMetadata"')


def without_body(obj: Object) -> Object:
    """The same state with its metadata alone, as a metadata-only watch would give it."""
    raw = msgspec.json.encode(_decode_raw_envelope(obj._raw))
    return Object(obj._kind, raw, obj._meta)

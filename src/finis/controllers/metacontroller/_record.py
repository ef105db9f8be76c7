"""The last-applied record of a child, and the manifests that create and update one."""

from __future__ import annotations

import hashlib
from base64 import b64encode
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

import finis
from finis.controllers.metacontroller._gojson import Json, encode, same
from finis.controllers.metacontroller._managed_fields import applied_by
from finis.controllers.metacontroller._merge import MERGE_KEYS, merge

RECORD = "metacontroller.k8s.io/last-applied-configuration"

# With `status`, these are the server's: a hook can neither set nor drop them.
_SERVERS = (
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "managedFields",
    "selfLink",
)
_NAMES = ("name", "generateName", "namespace")
_ANNOTATIONS_LIMIT = 256 * 1024
# A digest takes 71 characters.
_LONG_STRING = 80


class Update(NamedTuple):
    manifest: Json
    # False where the hook wants what it wanted before, and only the live object seems to differ.
    record_changed: bool


def creation(desired: Json, owner: Json | None) -> Json:
    """The manifest that creates a child."""
    record = _record_of(desired)
    return with_owner(_with_record(record, _fitted(record, record)), owner)


def update(live: Json, desired: Json, owner: Json | None, apply_manager: str) -> Update | None:
    """The manifest that brings a child to `desired`, or None if it is there.

    Of a child without a record, what `apply_manager` has applied counts as the hook's.
    """
    if is_echo(live, desired):
        return None
    record, last = _record_of(desired), _last_record(live)
    before, now = _wish(last or applied_by(live, apply_manager)), _wish(record)
    # As text: Go rounds a number that does not fit 64 bits.
    changed = not last or (
        encode(before) != encode(now) and encode(before) != encode(_wish(_digested(record)))
    )
    # The Go program appended new items. To sort them unasked would restart Pods at a switch-over.
    merged = with_owner(_restore(merge(live, before, now, reorder=changed), live), owner)
    text = _fitted(record, merged) if changed else live["metadata"]["annotations"][RECORD]
    merged = _with_record(merged, text)
    return None if same(merged, live) else Update(merged, changed)


def as_stored(manifest: Json) -> Json:
    """Its `content`, spelled as the server stores it, so that a field can be found again."""
    stored = content(manifest)
    metadata = {field: value for field, value in stored["metadata"].items() if value}
    for field in ("labels", "annotations"):
        if isinstance(metadata.get(field), dict):
            metadata[field] = {key: value or "" for key, value in metadata[field].items()}
    stored["metadata"] = metadata
    if (stored.get("apiVersion"), stored.get("kind")) == ("v1", "Secret"):
        with suppress(msgspec.ValidationError):  # The server says what is wrong with it.
            texts = msgspec.convert(stored.get("stringData") or {}, dict[str, str | None])
            data = msgspec.convert(stored.get("data") or {}, Json)
            data = data | {k: b64encode((v or "").encode()).decode() for k, v in texts.items()}
            stored.pop("stringData", None)
            stored |= {"data": data} if data else {}
    return stored


def with_tolerations(manifest: Json, live: Json) -> Json:
    """A Pod's manifest with the tolerations that admission added, since no update may drop one."""
    spec = manifest.get("spec")
    wanted = spec.get("tolerations") if is_pod(live) and isinstance(spec, dict) else None
    if not (spec and isinstance(wanted, list) and all(isinstance(t, dict) for t in wanted)):
        return manifest

    def identity(toleration: Json) -> list[str]:
        return [toleration.get(field) or "" for field in ("key", "operator", "value", "effect")]

    own = list(map(identity, wanted))
    added = [t for t in live["spec"].get("tolerations") or () if identity(t) not in own]
    return {**manifest, "spec": {**spec, "tolerations": [*wanted, *added]}}


def is_pod(manifest: Json) -> bool:
    return (manifest["apiVersion"], manifest["kind"]) == ("v1", "Pod")


def is_echo(live: Json, desired: Json) -> bool:
    """Whether the hook sent the child back as it was shown, which means "keep it"."""
    return same(content(live), content(desired))


def content(manifest: Json) -> Json:
    """What a hook can have a say in: no record, and none of the server's fields."""
    stripped = without_server_fields(_without_record(manifest))
    if not stripped["metadata"].get("annotations"):
        stripped["metadata"].pop("annotations", None)
    return stripped


def without_server_fields(manifest: Json) -> Json:
    metadata = {k: v for k, v in (manifest.get("metadata") or {}).items() if k not in _SERVERS}
    return {**{k: v for k, v in manifest.items() if k != "status"}, "metadata": metadata}


def with_metadata(manifest: Json, **fields: Any) -> Json:
    return {**manifest, "metadata": {**manifest["metadata"], **fields}}


def with_owner(manifest: Json, owner: Json | None) -> Json:
    """Also after a merge: a hook that stops sending ownerReferences must not orphan its child."""
    owners = manifest["metadata"].get("ownerReferences") or []
    if owner is None or any(entry.get("uid") == owner["uid"] for entry in owners):
        return manifest
    return with_metadata(manifest, ownerReferences=[*owners, owner])


def _wish(record: Json) -> Json:
    """What a record asks for. Versions of the Go program differ in how they record the name."""
    wish = as_stored({**record, "metadata": record.get("metadata") or {}})
    return {**wish, "metadata": {k: v for k, v in wish["metadata"].items() if k not in _NAMES}}


def _record_of(desired: Json) -> Json:
    metadata = desired["metadata"]
    copied = metadata.get("uid") or metadata.get("resourceVersion")
    return _without_record(without_server_fields(desired) if copied else desired)


def _last_record(live: Json) -> Json:
    text = (live["metadata"].get("annotations") or {}).get(RECORD) or "{}"
    try:
        last = msgspec.json.decode(text, type=Json)
        metadata = msgspec.convert(last.get("metadata"), Json | None) or {}
        msgspec.convert(metadata.get("annotations"), Json | None)
    except msgspec.DecodeError as error:
        raise finis.InputError(
            f"the annotation {RECORD} of {live['kind']} {live['metadata']['name']} is no JSON "
            f"object ({error}); remove it"
        ) from None
    return last


def _restore(merged: Json, live: Json) -> Json:
    kept = {field: live["metadata"][field] for field in _SERVERS if field in live["metadata"]}
    # In metadata the server drops whatever is empty, so `labels: {}` is no reason for a write.
    stripped = without_server_fields(merged)
    metadata = {field: value for field, value in stripped["metadata"].items() if value}
    restored = {**stripped, "metadata": {**metadata, **kept}}
    return {**restored, "status": live["status"]} if "status" in live else restored


def _without_record(manifest: Json) -> Json:
    annotations = manifest["metadata"].get("annotations") or {}
    if RECORD not in annotations:
        return manifest
    others = {key: value for key, value in annotations.items() if key != RECORD}
    return with_metadata(manifest, annotations=others)


def _with_record(manifest: Json, text: str) -> Json:
    annotations = manifest["metadata"].get("annotations") or {}
    return with_metadata(manifest, annotations={**annotations, RECORD: text})


def _fitted(record: Json, beside: Json) -> str:
    """The record as text, shortened if the annotations of `beside` leave no room for it."""
    text = encode(record)
    annotations = _with_record(beside, text)["metadata"]["annotations"]
    size = sum(len(f"{key}{value or ''}".encode()) for key, value in annotations.items())
    return text if size <= _ANNOTATIONS_LIMIT else encode(_digested(record))


def _digested(value: Any, *, in_list: bool = False) -> Any:
    """Long strings as digests. Of values, a merge needs only those that key a list's items."""
    if isinstance(value, dict):
        return {k: v if in_list and k in MERGE_KEYS else _digested(v) for k, v in value.items()}
    if isinstance(value, list):
        return [_digested(item, in_list=True) for item in value]
    if isinstance(value, str) and len(value) > _LONG_STRING:
        return f"sha256:{hashlib.sha256(value.encode()).hexdigest()}"
    return value

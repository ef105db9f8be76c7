"""Whose a child is, what it should look like, and whether it does."""

from __future__ import annotations

import copy
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import msgspec

from finis._base.errors import InputError
from finis._base.kind import Kind
from finis._base.objects import Object
from finis.names import CONTROLLER_LABEL, DIGEST_ANNOTATION, OWNER_ANNOTATION, OWNER_LABEL

# What a label's value and the last part of an annotation's key may both be.
NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?")

Manifest = dict[str, Any]
FieldPath = tuple[str | int, ...]

_encode = msgspec.json.Encoder(order="sorted").encode


class Standing(Enum):
    OURS = auto()
    # Made for this UID, then cut loose on purpose: never changed, deleted or claimed again.
    ORPHANED = auto()
    # Nobody's, so a handler may adopt it.
    UNOWNED = auto()
    FOREIGN = auto()


@dataclass(frozen=True, slots=True)
class Child:
    """A child as a handler declared it."""

    kind: Kind
    namespace: str | None
    name: str
    manifest: Manifest
    # Whether an owner reference ties it to its parent; if not, an annotation does.
    referenced: bool
    once: bool | tuple[FieldPath, ...] = False
    # The UID of the namesake without an owner that the handler's `adopt` accepted.
    claims: str | None = None
    # Whether it is deleted and made again if the server refuses to change it.
    recreate: bool = False
    # The finalizer that keeps it until its parent's cleanup is done.
    finalizer: str | None = None


def standing(child: Object, parent_uid: str) -> Standing:
    labelled = child.labels.get(OWNER_LABEL) == parent_uid
    owner = child.controller
    if owner and owner.uid == parent_uid:
        return Standing.OURS
    if labelled:
        # A label alone proves little: Kubernetes copies a Service's onto its EndpointSlices.
        annotated = OWNER_ANNOTATION in child.annotations
        if owner:
            return Standing.FOREIGN
        return Standing.OURS if annotated else Standing.ORPHANED
    owned = child.owners or OWNER_ANNOTATION in child.annotations
    return Standing.FOREIGN if owned else Standing.UNOWNED


def made_by(child: Object, controller: str, parent_uid: str) -> bool:
    """Whether this controller made it for this UID and still owns it: only then may it delete."""
    return (
        child.labels.get(CONTROLLER_LABEL) == controller
        and child.labels.get(OWNER_LABEL) == parent_uid
        and standing(child, parent_uid) is Standing.OURS
    )


def parent_of(child: Object) -> tuple[str | None, str] | None:
    """The namespace and name of a child's parent. A cluster-scoped parent ignores the namespace."""
    if owner := child.controller:
        return child.namespace, owner.name
    if text := child.annotations.get(OWNER_ANNOTATION):
        namespace, _, name = text.rpartition("/")
        return namespace or None, name
    return None


def may_reference(parent: Object, namespace: str | None) -> bool:
    """The garbage collector honours no reference across namespaces, or up into cluster scope."""
    return parent.namespace is None or parent.namespace == namespace


def ownership(child: Child, parent: Object, controller: str) -> Manifest:
    """The metadata that marks a child as this parent's."""
    marks: Manifest = {"labels": {CONTROLLER_LABEL: controller, OWNER_LABEL: parent.uid}}
    if child.finalizer:
        marks["finalizers"] = [child.finalizer]
    if not child.referenced:
        name = f"{parent.namespace}/{parent.name}" if parent.namespace else parent.name
        return {**marks, "annotations": {OWNER_ANNOTATION: name}}
    reference = {
        "apiVersion": parent.kind.api_version,
        "kind": parent.kind.kind,
        "name": parent.name,
        "uid": parent.uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }
    return {**marks, "ownerReferences": [reference]}


def desired(child: Child, parent: Object, controller: str, existing: Object | None) -> Manifest:
    """The manifest to apply: marked as ours, with the once-only fields as they are stored."""
    manifest = child.manifest
    if existing and not isinstance(child.once, bool):
        manifest, live = copy.deepcopy(manifest), existing.to_dict()
        for path in child.once:
            _copy_field(live, manifest, path)
    marks, metadata = ownership(child, parent, controller), manifest["metadata"]
    others = [o for o in metadata.get("ownerReferences") or () if o.get("uid") != parent.uid]
    metadata = {
        **metadata,
        "labels": {**(metadata.get("labels") or {}), **marks["labels"]},
        "annotations": {
            **(metadata.get("annotations") or {}),
            **marks.get("annotations", {}),
            # Comparing values alone would miss a field that the handler no longer declares.
            DIGEST_ANNOTATION: digest(parent.uid, manifest),
        },
    }
    if child.referenced:
        metadata["ownerReferences"] = [*others, *marks["ownerReferences"]]
    if child.finalizer:
        declared = metadata.get("finalizers") or ()
        metadata["finalizers"] = list(dict.fromkeys([*declared, child.finalizer]))
    return {**manifest, "metadata": metadata}


def same_intent(one: Object, other: Object) -> bool:
    """Whether two states of an object ask for the same. A ConfigMap's spec is its data."""
    if one.generation and one.generation == other.generation:
        return True
    # A generation also moves with a Deployment's annotations, and with a status that has no
    # subresource.
    first, second = (obj.to_dict() | {"metadata": None, "status": None} for obj in (one, other))
    return first == second


def digest(*parts: object) -> str:
    return hashlib.sha256(_encode(parts)).hexdigest()[:20]


def covers_metadata(live: Manifest, wanted: Manifest) -> bool:
    """`covers` for metadata, whose lists are sets that others may add to."""
    for key, value in wanted.items():
        have = live.get(key)
        # Equality first, since that is the usual case and needs no walk through the values.
        if have == value:
            continue
        if isinstance(value, list):
            if not all(any(covers(entry, item) for entry in have or ()) for item in value):
                return False
        elif not covers(have, value):
            return False
    return True


def covers(live: Any, wanted: Any, *, omits_empty: bool = False) -> bool:
    """Whether `live` has all that `wanted` says. Defaults and other writers' fields don't count."""
    if isinstance(wanted, str) and live is not None:
        return bool(live == wanted)
    if wanted is None:
        return True
    if live is None and not isinstance(wanted, dict):
        return wanted == [] or (omits_empty and not wanted)
    # Equal parts need no walk. To Python, though not to JSON, true is also equal to 1.
    if live == wanted and _encode(live) == _encode(wanted):
        return True
    if isinstance(wanted, dict):
        return isinstance(live, dict | None) and all(
            covers((live or {}).get(key), value, omits_empty=omits_empty)
            for key, value in wanted.items()
        )
    if isinstance(wanted, list):
        return (
            isinstance(live, list)
            and len(live) == len(wanted)
            and all(
                covers(a, b, omits_empty=omits_empty) for a, b in zip(live, wanted, strict=True)
            )
        )
    return bool(live == wanted) and isinstance(live, bool) == isinstance(wanted, bool)


def field_path(manifest: Manifest, path: str | Sequence[str | int]) -> FieldPath:
    """Resolve `spec.ports.0.port`. A key that itself holds dots, like `tls.key`, is found too."""
    parts = path.split(".") if isinstance(path, str) else [str(part) for part in path]
    if manifest["kind"] == "Secret" and parts[:1] == ["stringData"]:
        parts[0] = "data"
    resolved: list[str | int] = []
    node: Any = manifest
    while parts:
        keys = {str(i): i for i in range(len(node))} if isinstance(node, list) else node
        spans = range(1, len(parts) + 1) if isinstance(keys, dict) else ()
        span = next((n for n in reversed(spans) if ".".join(parts[:n]) in keys), None)
        if span is None:
            # Passing over a mistyped path would rewrite a generated password on every pass.
            raise InputError(f"once= names {path!r}, which is not in the {manifest['kind']}")
        key = ".".join(parts[:span])
        resolved.append(int(key) if isinstance(node, list) else key)
        node, parts = node[resolved[-1]], parts[span:]
    return tuple(resolved)


def _copy_field(source: Any, target: Any, path: FieldPath) -> None:
    for key in path[:-1]:
        source, target = _item(source, key), target[key]
    value = _item(source, path[-1])
    if value is not None:
        target[path[-1]] = value
    elif isinstance(target, dict):
        target.pop(path[-1], None)


def _item(node: Any, key: str | int) -> Any:
    try:
        return node[key]
    except (LookupError, TypeError):
        return None

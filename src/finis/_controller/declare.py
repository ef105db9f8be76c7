"""From the manifest that a handler gives to the child that it means."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

import msgspec

from finis._base.errors import InputError
from finis._controller.rules.children import Manifest
from finis.names import DIGEST_ANNOTATION, OWNER_ANNOTATION

# A handler may start from an object that it read; these are the server's to set.
_SERVER_FIELDS = (
    "uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp",
    "deletionGracePeriodSeconds", "managedFields", "generateName",
)  # fmt: skip


def as_json(value: object, what: str) -> Any:
    """A copy of `value` as it would read back from the server."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value))
    except (TypeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{what} is not JSON: {error}") from None


def plain_manifest(given: Mapping[str, Any]) -> Manifest:
    """A copy in the form that the server stores, so that the two compare."""
    manifest: Manifest = as_json(dict(given), "a child's manifest")
    manifest.pop("status", None)
    metadata = manifest.get("metadata") or {}
    manifest["metadata"] = {k: v for k, v in metadata.items() if k not in _SERVER_FIELDS}
    if "uid" in metadata:
        # These are the original's. A copy elsewhere would be collected for want of its owners, and
        # its end would hang, or run the original's cleanup.
        for field in ("ownerReferences", "finalizers"):
            manifest["metadata"].pop(field, None)
        (metadata.get("annotations") or {}).pop(OWNER_ANNOTATION, None)
    if annotations := metadata.get("annotations"):
        # A digest of a manifest that holds the last digest would differ on every pass.
        annotations.pop(DIGEST_ANNOTATION, None)
    if (manifest.get("apiVersion"), manifest.get("kind")) == ("v1", "Secret"):
        fold_string_data(manifest)
    return manifest


def fold_string_data(secret: Manifest) -> None:
    for key, text in (secret.pop("stringData", None) or {}).items():
        if not isinstance(text, str):
            raise InputError(f"stringData.{key} of a Secret must be text")
        encoded = base64.b64encode(text.encode()).decode()
        secret["data"] = {**(secret.get("data") or {}), key: encoded}

"""From the manifest that a handler gives to the child that it means."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

import msgspec

from finis._base.errors import InputError
from finis._controller.rules.children import Manifest
from finis.names import DIGEST_ANNOTATION, HOLD_FINALIZER, ONCE_FINALIZER, OWNER_ANNOTATION

# A handler may start from an object that it read; these are the server's to set.
_SERVER_FIELDS = (
    "uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp",
    "deletionGracePeriodSeconds", "managedFields", "generateName",
)  # fmt: skip
_ORIGINALS_FINALIZERS = (ONCE_FINALIZER, HOLD_FINALIZER)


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
        # A copy in another namespace would be collected for want of the original's owners.
        manifest["metadata"].pop("ownerReferences", None)
        (metadata.get("annotations") or {}).pop(OWNER_ANNOTATION, None)
        if finalizers := metadata.get("finalizers"):
            # Nobody would take these off the copy.
            finalizers[:] = [f for f in finalizers if not f.startswith(_ORIGINALS_FINALIZERS)]
    if annotations := metadata.get("annotations"):
        # A digest of a manifest that holds the last digest would differ on every pass.
        annotations.pop(DIGEST_ANNOTATION, None)
    if (manifest.get("apiVersion"), manifest.get("kind")) == ("v1", "Secret"):
        for key, text in (manifest.pop("stringData", None) or {}).items():
            if not isinstance(text, str):
                raise InputError(f"stringData.{key} of a child Secret must be text")
            encoded = base64.b64encode(text.encode()).decode()
            manifest["data"] = {**(manifest.get("data") or {}), key: encoded}
    return manifest

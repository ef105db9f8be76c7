"""Small maps in an annotation, bound to the UID, so that a copied manifest inherits none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from finis._base.errors import Blocked
from finis._base.objects import Object


class _Record(msgspec.Struct):
    uid: str
    values: dict[str, Any]


def read_record(obj: Object, annotation: str) -> dict[str, Any]:
    text = obj.annotations.get(annotation)
    if text is None:
        return {}
    try:
        record = msgspec.json.decode(text, type=_Record)
    except msgspec.DecodeError as error:
        # Reading it as empty would tell a cleanup that nothing was ever made.
        raise Blocked(f"the annotation {annotation} is damaged ({error}): repair it") from None
    return record.values if record.uid == obj.uid else {}


def record_text(obj: Object, values: Mapping[str, Any]) -> str | None:
    """The annotation's value; None, which removes it, for no values."""
    return msgspec.json.encode(_Record(obj.uid, dict(values))).decode() if values else None

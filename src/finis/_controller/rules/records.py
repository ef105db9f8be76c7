"""What a controller remembers of an object, as annotations show it, and when they are believed.

The annotations are a mirror, for backups and for people: anyone who may edit the object may edit
them. Each is bound to the UID, and names its object, so that a restore can be told from a copy.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import msgspec

from finis._base.errors import Blocked
from finis._base.objects import Object
from finis.names import HOLDS_ANNOTATION, JOBS_ANNOTATION, PINS_ANNOTATION, SPEC_ANNOTATION

# Each section of a record is known by the prefix of its annotation.
SECTIONS = (PINS_ANNOTATION, HOLDS_ANNOTATION, JOBS_ANNOTATION, SPEC_ANNOTATION)
Sections = Mapping[str, Mapping[str, Any]]
# An object's annotations have 256 KiB in all, and `kubectl apply` keeps a copy of the spec there.
_LARGEST_SPEC = 64 * 1024


class Mirror(msgspec.Struct, omit_defaults=True):
    uid: str
    values: dict[str, Any]
    # `namespace/name`. The first release did not write it.
    object: str = ""
    # For pins: the namespace with the record that it shows.
    home: str = ""


class Doubt(Enum):
    """Why a person has to decide about an object's pins."""

    RESTORED = auto()
    UNPROVEN = auto()
    DAMAGED = auto()


def path_of(obj: Object) -> str:
    return f"{obj.namespace}/{obj.name}" if obj.namespace else obj.name


def split_path(path: str) -> tuple[str | None, str]:
    namespace, _, name = path.rpartition("/")
    return namespace or None, name


def mirror_of(obj: Object, annotation: str) -> Mirror | None:
    """None if it is absent or damaged."""
    try:
        text = obj.annotations.get(annotation)
        return None if text is None else msgspec.json.decode(text, type=Mirror)
    except msgspec.DecodeError:
        return None


def read_record(obj: Object, annotation: str) -> dict[str, Any]:
    """What an annotation says of this UID, whoever wrote it. Raises `Blocked` if it is damaged."""
    if (mirror := mirror_of(obj, annotation)) is None and annotation in obj.annotations:
        raise Blocked(f"the annotation {annotation} is damaged")
    return mirror.values if mirror and mirror.uid == obj.uid else {}


def mirror_texts(
    obj: Object, controller: str, sections: Sections, home: str
) -> dict[str, str | None]:
    """The annotations that show a record; None for each that should not be there."""

    def text(prefix: str) -> str | None:
        if not (values := sections.get(prefix)):
            return None
        kept_in = home if prefix == PINS_ANNOTATION else ""
        return msgspec.json.encode(Mirror(obj.uid, dict(values), path_of(obj), kept_in)).decode()

    return {prefix + controller: text(prefix) for prefix in SECTIONS}


def stale_mirrors(
    obj: Object, controller: str, sections: Sections, home: str, *, gone: bool
) -> dict[str, str | None]:
    """Those of `mirror_texts` that it does not show. The state of a `gone` one has room for all."""
    texts = mirror_texts(obj, controller, sections, home)
    if not gone and len((texts[SPEC_ANNOTATION + controller] or "").encode()) > _LARGEST_SPEC:
        texts[SPEC_ANNOTATION + controller] = None
    return {key: text for key, text in texts.items() if obj.annotations.get(key) != text}


def mirrored(obj: Object, controller: str, *, by_anyone: bool = False) -> Sections:
    """The sections that this UID's annotations show, if the controller was the last to write."""
    return {
        prefix: mirror.values
        for prefix in SECTIONS
        if (mirror := mirror_of(obj, prefix + controller))
        and mirror.uid == obj.uid
        and (by_anyone or _manages(obj, controller, prefix + controller))
    }


def doubt_about(
    obj: Object, controller: str, record: Sections | None, paths: Mapping[str, str], home: str
) -> Doubt | None:
    """None if the record, or its absence, may simply overrule the annotation of pins.

    `paths` names the objects that other records are about, by UID.
    """
    key = PINS_ANNOTATION + controller
    if key not in obj.annotations:
        return None
    mirror, pinned = mirror_of(obj, key), (record or {}).get(PINS_ANNOTATION) or {}
    if mirror is None:
        return None if pinned else Doubt.DAMAGED
    if mirror.uid != obj.uid:
        was = mirror.object or paths.get(mirror.uid) or path_of(obj)
        return Doubt.RESTORED if not pinned and was == path_of(obj) else None
    if mirror.values.keys() <= pinned.keys():
        # The operator may have moved, replaced a pin, and come back to a record that is behind.
        replaced = any(pinned[name] != value for name, value in mirror.values.items())
        moved = mirror.home not in ("", home) and _manages(obj, controller, key)
        return Doubt.UNPROVEN if replaced and moved else None
    # The extra pins may be a forger's, or those of a process that kept its records elsewhere.
    return Doubt.UNPROVEN if not pinned or _manages(obj, controller, key) else None


def _manages(obj: Object, manager: str, annotation: str) -> bool:
    return any(
        entry.get("manager") == manager
        and f"f:{annotation}"
        in (entry.get("fieldsV1") or {}).get("f:metadata", {}).get("f:annotations", ())
        for entry in obj["metadata"].get("managedFields") or ()
    )

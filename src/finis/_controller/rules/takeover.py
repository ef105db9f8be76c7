"""Taking a child's fields over from the program that made it.

Under server-side apply a field goes only when its last manager drops it, so without this a child
that another program created would keep every field that it ever had.
"""

from __future__ import annotations

import copy
from typing import Any

from finis._base.objects import Object

Entry = dict[str, Any]


def take_over_fields(child: Object, parent_uid: str, manager: str) -> list[Entry] | None:
    """The child's managedFields with its maker's fields made ours; None if there are none."""
    entries: list[Entry] = copy.deepcopy(child["metadata"].get("managedFields") or [])
    main = [entry for entry in entries if not entry.get("subresource") and entry.get("fieldsV1")]
    if not main or any((e["manager"], e["operation"]) == (manager, "Apply") for e in main):
        return None
    reference = f'k:{{"uid":"{parent_uid}"}}'

    def rank(entry: Entry) -> tuple[bool, int, str]:
        references = entry["fieldsV1"].get("f:metadata", {}).get("f:ownerReferences", {})
        return reference not in references, -_size(entry["fieldsV1"]), entry.get("time", "")

    # Whoever tied it to this parent made it; failing that, whoever set most of it.
    maker = min(main, key=rank)
    fields, metadata = maker["fieldsV1"], maker["fieldsV1"].get("f:metadata", {})
    # Finalizers and other owners are promises to someone else, and stay with the maker.
    promises = {k: metadata.pop(k) for k in ("f:finalizers", "f:ownerReferences") if k in metadata}
    ours = {**maker, "manager": manager, "operation": "Apply", "fieldsV1": fields}
    maker["fieldsV1"] = {"f:metadata": promises}
    return [*(entry for entry in entries if entry is not maker or promises), ours]


def _size(fields: dict[str, Any]) -> int:
    return sum(1 + _size(inner) for inner in fields.values())

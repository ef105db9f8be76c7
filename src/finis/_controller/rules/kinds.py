"""The kinds of those children that the garbage collector alone would not remove.

They are noted on the parent, since a later release of the operator may no longer name them.
"""

from __future__ import annotations

import msgspec

from finis._base.errors import InputError
from finis._base.kind import Kind
from finis._base.objects import Object
from finis.names import KINDS_ANNOTATION

# For each kind, whether a process that runs for all namespaces made one in another namespace.
Kinds = dict[Kind, bool]


def kinds_of(parent: Object, controller: str) -> Kinds:
    if (text := parent.annotations.get(KINDS_ANNOTATION + controller)) is None:
        return {}
    try:
        noted = msgspec.json.decode(text, type=dict[str, bool])
        return {Kind(*name.rpartition("/")[::2]): anywhere for name, anywhere in noted.items()}
    except (msgspec.DecodeError, InputError):
        # The next reconcile writes it anew.
        return {}


def kinds_note(kinds: Kinds, controller: str) -> dict[str, str | None]:
    noted = {f"{kind.api_version}/{kind.kind}": anywhere for kind, anywhere in kinds.items()}
    text = msgspec.json.encode(noted, order="sorted").decode() if noted else None
    return {KINDS_ANNOTATION + controller: text}

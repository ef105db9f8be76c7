"""Who holds an object.

The finalizer has only the controller's name, which unrelated operators may share. So an annotation
beside it lists the *parties*: each kind of holder, and whether it holds or is about to let go.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Protocol

import msgspec

from finis._base.kind import Kind
from finis._base.objects import Object
from finis.names import HELD_ANNOTATION, HOLD_FINALIZER

HOLDING = "holding"
RELEASING = "releasing"


class Controller(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> Kind: ...


def party(kind: Kind, namespace: str | None = None) -> str:
    """`Database.example.com`; with `/shop` for a process that sees only that namespace's."""
    name = f"{kind.kind}.{kind.group}".removesuffix(".")
    return f"{name}/{namespace}" if namespace else name


def parties_of(target: Object, controller: str) -> dict[str, str]:
    """Empty where the first release took the hold, and where there is none."""
    if HOLD_FINALIZER + controller not in target.finalizers:
        return {}
    try:
        text = target.annotations.get(HELD_ANNOTATION + controller, "{}")
        return msgspec.json.decode(text, type=dict[str, str])
    except msgspec.DecodeError:
        return {}


def parties_text(parties: Mapping[str, str]) -> str | None:
    return msgspec.json.encode(parties, order="sorted").decode() if parties else None


def held_by_others(target: Object, controller: Controller) -> bool:
    """Whether an unrelated controller of the same name holds it."""
    kinds = {name.partition("/")[0] for name in parties_of(target, controller.name)}
    return bool(kinds - {party(controller.kind)})


def is_deadlocked(uid: str, holders: Mapping[str, Collection[Object]]) -> bool:
    """Whether all that hold it, directly or not, are being deleted and wait for it in turn."""

    def above(start: str) -> dict[str, Object]:
        found: dict[str, Object] = {}
        pending = [start]
        while pending:
            for holder in holders.get(pending.pop(), ()):
                if holder.uid not in found:
                    found[holder.uid] = holder
                    pending.append(holder.uid)
        return found

    return all(holder.deleting and uid in above(holder.uid) for holder in above(uid).values())

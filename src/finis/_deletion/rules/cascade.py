"""How to delete an object so that its cleanup finds its children, and they go afterwards."""

from __future__ import annotations

from typing import Literal, TypeAlias

from finis._base.builtin import FOREGROUND, ORPHAN, foreign_finalizers
from finis._base.groups import is_custom
from finis._base.objects import Object

Cascade: TypeAlias = Literal["auto", "foreground", "background", "orphan"]


def propagation(obj: Object, cascade: Cascade) -> str:
    """The propagation policy of the DELETE, or for one already sent, what it appears to be."""
    if not obj.deleting and cascade != "auto":
        return cascade.capitalize()
    # Any other policy would strip this finalizer, and take the dependents that it protects.
    if ORPHAN in obj.finalizers:
        return "Orphan"
    if obj.deleting:
        return "Foreground" if FOREGROUND in obj.finalizers else "Background"
    # In the foreground, children go at once, whatever cleanup their owner still has to run.
    return "Background" if is_custom(obj.kind) or foreign_finalizers(obj) else "Foreground"

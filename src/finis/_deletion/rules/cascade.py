"""How an object is deleted, so that its cleanup finds its children and they go afterwards."""

from __future__ import annotations

from typing import Literal, TypeAlias

from finis._base.builtin import FOREGROUND, LOAD_BALANCER, ORPHAN, foreign_finalizers
from finis._base.objects import Object

Cascade: TypeAlias = Literal["auto", "foreground", "background", "orphan"]


def is_due(obj: Object, cascade: Cascade) -> bool:
    """Whether it needs a DELETE. A second overrides the first one's choice about dependents.

    So one is sent only on request, and only where it takes no more of them, and none sooner.
    """
    if not obj.deleting:
        return True
    lighter = cascade == "orphan" or (cascade == "background" and FOREGROUND in obj.finalizers)
    return lighter and ORPHAN not in obj.finalizers


def propagation(obj: Object, cascade: Cascade) -> str:
    """The propagation policy of the DELETE, or for one already sent, what it appears to be."""
    if cascade != "auto" and is_due(obj, cascade):
        return cascade.capitalize()
    # Any other policy would strip this finalizer, and take the dependents that it protects.
    if ORPHAN in obj.finalizers:
        return "Orphan"
    # In the foreground, children go at once, whatever cleanup their owner still has to run, and
    # one stuck child keeps the owner's name taken.
    return "Foreground" if obj.deleting and FOREGROUND in obj.finalizers else "Background"


def cleanups(obj: Object) -> list[str]:
    """The finalizers whose controller can be a workload, and so can be deleted too soon."""
    return foreign_finalizers(obj) + [LOAD_BALANCER] * (LOAD_BALANCER in obj.finalizers)

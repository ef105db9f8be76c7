"""The volumes whose data is destroyed once a deletion goes on."""

from __future__ import annotations

from finis import kinds
from finis._base.objects import Object
from finis._diagnosis.rules.step import Step
from finis._graph.fields import dig, is_a
from finis._graph.inquiry import Get, Inquiry


def at_stake(inquiry: Inquiry, obj: Object) -> Step:
    """Of a claim, its volume; of a volume that is still bound, itself."""
    name = obj.name if is_a(obj, kinds.PersistentVolume) else None
    if is_a(obj, kinds.PersistentVolumeClaim):
        name = dig(inquiry.peek(Get(obj.kind, obj.namespace, obj.name)).one, "spec", "volumeName")
    volume = inquiry.peek(Get(kinds.PersistentVolume, None, name)).one if name else None
    if not volume or dig(volume, "status", "phase") != "Bound":
        return Step()
    kept = dig(volume, "spec", "persistentVolumeReclaimPolicy") == "Retain"
    return Step() if kept else Step(volumes=(volume,))

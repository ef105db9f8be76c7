"""Claims and their volumes, and snapshots and their contents, which are bound in the same way."""

from __future__ import annotations

from finis import kinds
from finis._base.builtin import VOLUME_PROTECTION
from finis._base.objects import Object, Ref
from finis._graph.fields import dig

_SNAPSHOTS = "snapshot.storage.k8s.io"
_GROUP_SNAPSHOTS = f"group{_SNAPSHOTS}"
# For each kind of claim: the kind that it binds, and the field that names it.
_CLAIMS = {
    ("", "PersistentVolumeClaim"): (kinds.PersistentVolume.kind, "spec", "volumeName"),
    (_SNAPSHOTS, "VolumeSnapshot"): (
        "VolumeSnapshotContent", "status", "boundVolumeSnapshotContentName",
    ),
    (_GROUP_SNAPSHOTS, "VolumeGroupSnapshot"): (
        "VolumeGroupSnapshotContent", "status", "boundVolumeGroupSnapshotContentName",
    ),
}  # fmt: skip
# For each kind of volume: the fields of its spec that hold its claim and its policy.
_VOLUMES = {
    ("", "PersistentVolume"): ("claimRef", "persistentVolumeReclaimPolicy"),
    (_SNAPSHOTS, "VolumeSnapshotContent"): ("volumeSnapshotRef", "deletionPolicy"),
    (_GROUP_SNAPSHOTS, "VolumeGroupSnapshotContent"): ("volumeGroupSnapshotRef", "deletionPolicy"),
}


def is_claim(obj: Object) -> bool:
    return (obj.kind.group, obj.kind.kind) in _CLAIMS


def is_volume(obj: Object) -> bool:
    return (obj.kind.group, obj.kind.kind) in _VOLUMES


def volume_of(claim: Object) -> Ref | None:
    """The volume that a whole claim names. It may be bound to another."""
    kind, *path = _CLAIMS[claim.kind.group, claim.kind.kind]
    name = dig(claim, *path)
    return Ref(claim.kind.api_version, kind, None, name) if name and isinstance(name, str) else None


def claim_of(volume: Object) -> Ref | None:
    """The claim that a whole volume is bound to or, without a UID, reserved for."""
    group, kind = volume.kind.group, volume.kind.kind
    bound = dig(volume, "spec", _VOLUMES[group, kind][0])
    if not dig(bound, "name"):
        return None
    claim = next(key[1] for key, (binds, *_) in _CLAIMS.items() if binds == kind)
    uid = bound.get("uid") or None
    return Ref(volume.kind.api_version, claim, bound.get("namespace"), bound["name"], uid)


def is_bound(volume: Object, claim: Object) -> bool:
    if uid := dig(volume, "spec", _VOLUMES[volume.kind.group, volume.kind.kind][0], "uid"):
        return bool(uid == claim.uid)
    bound = claim_of(volume)
    return bound is not None and (bound.namespace, bound.name) == (claim.namespace, claim.name)


def policy(volume: Object) -> str | None:
    """What becomes of the data once the claim has gone: Delete, Retain or Recycle."""
    found = dig(volume, "spec", _VOLUMES[volume.kind.group, volume.kind.kind][1])
    return found if isinstance(found, str) else None


def has_provisioner(volume: Object) -> bool:
    """Whether something has undertaken to delete it. One that was made by hand may stay."""
    return "pv.kubernetes.io/provisioned-by" in volume.annotations or any(
        name != VOLUME_PROTECTION for name in volume.finalizers
    )

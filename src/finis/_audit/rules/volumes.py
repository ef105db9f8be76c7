"""Volumes whose claim is gone, and whose storage nothing will reclaim."""

from __future__ import annotations

from typing import NamedTuple

from finis import kinds
from finis._audit.result import Finding, Severity
from finis._audit.rules.scope import Scope
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._diagnosis.result import Remedy
from finis._diagnosis.rules import remedies
from finis._graph.fields import dig, moment
from finis._graph.inquiry import Get, Inquiry, Listing, each

_DRIVER = Kind("storage.k8s.io/v1", "CSIDriver")


class _Cause(NamedTuple):
    severity: Severity
    why: str
    advice: str


def check(inquiry: Inquiry, scope: Scope) -> list[Finding]:
    volumes = [
        volume
        for volume in inquiry.ask(Listing(kinds.PersistentVolume)).objects
        if dig(volume, "status", "phase") in ("Released", "Failed") and not volume.deleting
        if scope.namespace in (None, dig(volume, "spec", "claimRef", "namespace"))
    ]
    groups: dict[_Cause, list[Object]] = {}
    for volume, cause in zip(
        volumes, each(lambda v: _cause(inquiry, scope, v), volumes), strict=True
    ):
        if cause:
            groups.setdefault(cause, []).append(volume)
    return [
        Finding(
            "released-volume",
            severity,
            tuple(volume.ref for volume in alike),
            f"the claim is gone, and the storage stays and may be billed: {why}",
            remedies.merged(_forget(inquiry, volume) for volume in alike if severity == "warning"),
            advice,
            tuple(f"said: {text}" for text in [dig(alike[0], "status", "message")] if text),
        )
        for (severity, why, advice), alike in groups.items()
    ]


def _cause(inquiry: Inquiry, scope: Scope, volume: Object) -> _Cause | None:
    by_hand = "delete the storage yourself, and then the volume"
    if dig(volume, "spec", "persistentVolumeReclaimPolicy") == "Retain":
        advice = f"If the data is needed, bind a new claim to it. If not, {by_hand}."
        return _Cause("warning", "the reclaim policy is Retain", advice)
    if dig(volume, "status", "phase") == "Failed":
        return _Cause("error", "reclaiming it has failed", f"Mend what failed, or {by_hand}.")
    driver = dig(volume, "spec", "csi", "driver")
    provisioner = f"its provisioner, {driver}," if driver else "its provisioner"
    advice = f"Get {provisioner} running, or {by_hand}."
    if driver and not any(inquiry.ask(Get(_DRIVER, None, driver))):
        return _Cause("error", f"{provisioner} is not registered as a CSIDriver", advice)
    since = moment(dig(volume, "status", "lastPhaseTransitionTime")) or volume.created
    if since and inquiry.now - since < scope.older_than:
        return None
    return _Cause("error", f"{provisioner} has not deleted it", advice)


def _forget(inquiry: Inquiry, volume: Object) -> Remedy:
    risk = "The storage stays, with nothing in the cluster to show for it."
    return remedies.delete(inquiry.evidence, volume.ref, "Delete the volume alone", risk)

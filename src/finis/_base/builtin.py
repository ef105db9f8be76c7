"""Kubernetes' own finalizers, and what each waits for."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

from finis._base.known_finalizers import KUBERNETES, TABLE, known_finalizer

if TYPE_CHECKING:
    from finis._base.objects import Object

FOREGROUND = "foregroundDeletion"
ORPHAN = "orphan"
NAMESPACE = "kubernetes"
CRD_CLEANUP = "customresourcecleanup.apiextensions.k8s.io"
CLAIM_PROTECTION = "kubernetes.io/pvc-protection"
VOLUME_PROTECTION = "kubernetes.io/pv-protection"
CLASS_PROTECTION = "kubernetes.io/vac-protection"
VOLUME_RECLAIM = "kubernetes.io/pv-controller"
CSI_RECLAIM = "external-provisioner.volume.kubernetes.io/finalizer"
JOB_TRACKING = "batch.kubernetes.io/job-tracking"
DEVICE_PROTECTION = "resource.kubernetes.io/delete-protection"
LOAD_BALANCER = "service.kubernetes.io/load-balancer-cleanup"
SERVICE_CIDR = "networking.k8s.io/service-cidr-finalizer"


class Builtin(NamedTuple):
    """`kind` is the only kind on which `controller` acts on the finalizer; None is any."""

    kind: str | None
    controller: str
    waits_for: str


_CONTROLLERS = {CRD_CLEANUP: "kube-apiserver", LOAD_BALANCER: "cloud-controller-manager"}
BUILTIN = {
    name: Builtin(
        next(iter(row.kinds), None),
        _CONTROLLERS.get(name, "kube-controller-manager"),
        row.waits_for,
    )
    for row in TABLE
    if row.product == KUBERNETES
    for name in row.patterns
}
# The project keeps these domains for itself, but for the one that it gives to its subprojects.
_RESERVED = re.compile(r"([a-z0-9.-]+\.)?(?<!sigs\.)(k8s|kubernetes)\.io/.+")


def is_builtin_finalizer(finalizer: str) -> bool:
    """Whether this finalizer is Kubernetes' own, so that removing it by force is unsafe.

    One under `k8s.io` or `kubernetes.io` that finis does not know counts, since a newer Kubernetes
    may have added it. Those of well-known add-ons there, such as CSI's sidecars, do not.
    """
    known = known_finalizer(finalizer)
    return known.product == KUBERNETES if known else bool(_RESERVED.fullmatch(finalizer))


def foreign_finalizers(obj: Object) -> list[str]:
    """The finalizers that may need some controller other than Kubernetes' own."""
    return [name for name in obj.finalizers if name not in BUILTIN]

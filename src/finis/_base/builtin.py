"""Kubernetes' own finalizers, and what each waits for."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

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


_MANAGER = "kube-controller-manager"
BUILTIN = {
    FOREGROUND: Builtin(None, _MANAGER, "dependents that set blockOwnerDeletion to go"),
    ORPHAN: Builtin(None, _MANAGER, "the owner references of its dependents to be removed"),
    NAMESPACE: Builtin("Namespace", _MANAGER, "everything in the namespace to go"),
    CRD_CLEANUP: Builtin(
        "CustomResourceDefinition", "kube-apiserver", "every object of that kind to go"
    ),
    CLAIM_PROTECTION: Builtin(
        "PersistentVolumeClaim", _MANAGER, "every scheduled Pod that mounts the claim to go"
    ),
    VOLUME_PROTECTION: Builtin("PersistentVolume", _MANAGER, "the claim bound to it to go"),
    CLASS_PROTECTION: Builtin(
        "VolumeAttributesClass", _MANAGER, "every volume and claim to stop using the class"
    ),
    VOLUME_RECLAIM: Builtin("PersistentVolume", _MANAGER, "the storage behind it to be deleted"),
    JOB_TRACKING: Builtin("Pod", _MANAGER, "the Pod to end and its Job to count it"),
    DEVICE_PROTECTION: Builtin("ResourceClaim", _MANAGER, "every Pod that reserves it to end"),
    LOAD_BALANCER: Builtin(
        "Service", "cloud-controller-manager", "the cloud's load balancer to be deleted"
    ),
    SERVICE_CIDR: Builtin("ServiceCIDR", _MANAGER, "every Service address in its range to go"),
}


def is_builtin_finalizer(finalizer: str) -> bool:
    """Whether Kubernetes itself sets and releases this finalizer.

    Names decide, not domains: add-ons such as CSI sidecars use `kubernetes.io` too, and can be
    uninstalled like any operator.
    """
    return finalizer in BUILTIN


def foreign_finalizers(obj: Object) -> list[str]:
    """The finalizers that some controller other than Kubernetes' own has to release."""
    return [name for name in obj.finalizers if not is_builtin_finalizer(name)]

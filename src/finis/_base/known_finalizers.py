"""What is known of well-known finalizers: what each waits for, and what abandoning it leaks.

This is data, read from each project's source. It never decides whose a finalizer is, or whether
that controller runs: the cluster's evidence does. The first row that matches counts.
"""

from __future__ import annotations

from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

KUBERNETES = "Kubernetes"


class KnownFinalizer(NamedTuple):
    """What a well-known finalizer is for.

    `waits_for` ends the sentence "It waits for …", and `leaks` says in a clause what happens if
    the finalizer is removed by force. `kinds` are those on which this holds; none means any.
    `destroys_data` is set where its own cleanup can destroy a volume or a snapshot.
    """

    product: str
    patterns: tuple[str, ...]
    kinds: tuple[str, ...]
    waits_for: str
    leaks: str
    destroys_data: bool = False


def _row(
    product: str, patterns: str, kinds: str, waits_for: str, leaks: str, *, data: bool = False
) -> KnownFinalizer:
    return KnownFinalizer(
        product, tuple(patterns.split()), tuple(kinds.split()), waits_for, leaks, data
    )


_BALANCER = "the cloud's load balancer to be deleted"
_BALANCER_STAYS = "the load balancer and its address stay in the cloud, and are still billed"
_VOLUME_STAYS = "the disk stays in the storage system, with no PersistentVolume to show for it"
_MACHINES_STAY = "its machines may go on running, and are still billed"
_SNAPSHOTS = "snapshot.storage.kubernetes.io"
_PROVISIONER = "provisioner.storage.kubernetes.io"
_AWS = "AWS Load Balancer Controller"

# fmt: off
TABLE = (
    _row(KUBERNETES, "foregroundDeletion", "",
         "dependents that set blockOwnerDeletion to go",
         "the owner goes ahead of its dependents, which are still deleted"),
    _row(KUBERNETES, "orphan", "",
         "the owner references of its dependents to be removed",
         "the dependents that were meant to stay are deleted"),
    _row(KUBERNETES, "kubernetes", "Namespace",
         "everything in the namespace to go",
         "the namespace's objects stay in storage, and come back if its name is used again"),
    _row(KUBERNETES, "customresourcecleanup.apiextensions.k8s.io", "CustomResourceDefinition",
         "every object of that kind to go",
         "its objects stay in storage without their cleanups, and come back with the CRD"),
    _row(KUBERNETES, "kubernetes.io/pvc-protection", "PersistentVolumeClaim",
         "every scheduled Pod that mounts the claim to go",
         "the volume can be deleted under a Pod that still writes to it"),
    _row(KUBERNETES, "kubernetes.io/pv-protection", "PersistentVolume",
         "the claim bound to it to go",
         "its claim becomes Lost, and the disk stays in the storage system"),
    _row(KUBERNETES, "kubernetes.io/vac-protection", "VolumeAttributesClass",
         "every volume and claim to stop using the class",
         "volumes and claims name a class that no longer exists"),
    _row(KUBERNETES, "kubernetes.io/pv-controller", "PersistentVolume",
         "the storage behind it to be deleted", _VOLUME_STAYS, data=True),
    _row(KUBERNETES, "batch.kubernetes.io/job-tracking", "Pod",
         "the Pod to end and its Job to count it",
         "the Job may not count the Pod, and may run its work again"),
    _row(KUBERNETES, "resource.kubernetes.io/delete-protection dra.k8s.io/delete-protection",
         "ResourceClaim",
         "every Pod that reserves it to end",
         "its devices can be given away while a Pod still uses them"),
    _row(KUBERNETES, "service.kubernetes.io/load-balancer-cleanup", "Service",
         _BALANCER, _BALANCER_STAYS),
    _row(KUBERNETES, "networking.k8s.io/service-cidr-finalizer", "ServiceCIDR",
         "every Service address in its range to go",
         "Services keep addresses that lie in no range"),
    _row(KUBERNETES, "scheduling.k8s.io/podgroup-protection", "PodGroup",
         "every Pod of the group to end",
         "Pods name a group that no longer exists, and those that are pending stay so"),

    _row("CSI", "external-provisioner.volume.kubernetes.io/finalizer", "PersistentVolume",
         "its driver to delete the storage behind it", _VOLUME_STAYS, data=True),
    _row("CSI", "external-attacher/*", "VolumeAttachment",
         "its driver to detach the volume from the node",
         "the disk stays attached to the node, so it may attach nowhere else"),
    _row("CSI", "external-attacher/*", "PersistentVolume",
         "every VolumeAttachment of the volume to go",
         "the driver can no longer detach the disk, which stays attached to its node"),
    _row("CSI", f"{_PROVISIONER}/cloning-protection", "PersistentVolumeClaim",
         "every claim that is cloned from it to be provisioned",
         "a clone that is under way loses its source"),
    _row("CSI", "*.storage.kubernetes.io/volumesnapshot-as-source-protection", "VolumeSnapshot",
         "every claim that is restored from it to be provisioned",
         "a restore that is under way loses its source"),
    _row("CSI", f"{_SNAPSHOTS}/pvc-as-source-protection", "PersistentVolumeClaim",
         "every snapshot that is being taken of the claim to be ready",
         "a snapshot that is under way loses its source"),
    _row("CSI", f"{_SNAPSHOTS}/volumesnapshot-in-group-protection", "VolumeSnapshot",
         "its VolumeGroupSnapshot to go",
         "the group snapshot is left without one of its members"),
    _row("CSI", f"*{_SNAPSHOTS}/volume*snapshot-bound-protection", "",
         "its content object to go, where the deletion policy is Delete",
         "its content object and the snapshot in the storage system may stay", data=True),
    _row("CSI", f"*{_SNAPSHOTS}/volume*snapshotcontent-bound-protection", "",
         "its snapshot object to be deleted, and then its driver to apply the deletion policy",
         "the snapshot stays in the storage system, and is still billed", data=True),

    _row(_AWS, "service.k8s.aws/resources ingress.k8s.aws/resources group.ingress.k8s.aws/* "
         "gateway.k8s.aws/alb gateway.k8s.aws/nlb", "",
         "its load balancer, target groups and security groups to be deleted in AWS",
         "the load balancer, its target groups and security groups stay in AWS, and are billed"),
    _row(_AWS, "elbv2.k8s.aws/resources", "TargetGroupBinding",
         "its targets to be taken out of the target group",
         "the targets stay registered, and the security group rules for them stay open"),
    _row("GKE", "networking.gke.io/ingress-finalizer* gke.networking.io/l4-*", "",
         _BALANCER, _BALANCER_STAYS),
    _row("GKE", "networking.gke.io/neg-finalizer", "",
         "its network endpoint groups to be deleted",
         "the network endpoint groups stay in Google Cloud"),
    _row("Gateway API", "gateway-exists-finalizer.gateway.networking.k8s.io", "GatewayClass",
         "every Gateway of the class to go",
         "its Gateways name a class that no longer exists, so nothing may clean up after them"),

    _row("KEDA", "finalizer.keda.sh", "ScaledObject",
         "KEDA to stop scaling the workload",
         "the workload keeps the replicas that it has now, which may be none"),
    _row("KEDA", "finalizer.keda.sh", "",
         "KEDA to stop using the object",
         "nothing outside the cluster stays; a running KEDA may go on using it until a restart"),
    _row("Karpenter", "karpenter.sh/termination", "Node NodeClaim",
         "the node to be drained, its volumes to be detached and its instance to be terminated",
         "the node is not drained, and its instance may go on running and being billed"),

    _row("Flux", "finalizers.fluxcd.io", "Kustomization",
         "Flux to delete the objects in its inventory, if it prunes them",
         "the objects that it applied stay, and nothing manages them", data=True),
    _row("Flux", "finalizers.fluxcd.io", "HelmRelease",
         "Flux to uninstall the Helm release",
         "the Helm release stays installed, and nothing manages it", data=True),
    _row("Flux", "finalizers.fluxcd.io", "",
         "Flux to drop what it keeps for the object",
         "what the controller stored for it, such as an artifact, stays until it restarts"),
    _row("Argo CD", "resources-finalizer.argocd.argoproj.io*", "AppProject",
         "every Application of the project to go",
         "its Applications name a project that no longer exists, and can neither sync nor go"),
    _row("Argo CD", "resources-finalizer.argocd.argoproj.io*", "",
         "Argo CD to delete the objects that it deployed",
         "the objects that it deployed stay, and nothing manages them", data=True),
    _row("Argo CD", "pre-delete-finalizer.argocd.argoproj.io* "
         "post-delete-finalizer.argocd.argoproj.io*", "Application",
         "its delete hooks to run and to be cleaned up",
         "its delete hooks do not run, or their objects stay"),
    _row("Argo CD", "argocd.argoproj.io/hook-finalizer", "",
         "the sync that started this hook to read its result",
         "that sync may never learn how the hook ended"),

    _row("Crossplane", "finalizer.managedresource.crossplane.io", "",
         "its provider to delete the external resource",
         "the external resource stays, and is still billed", data=True),
    _row("Crossplane", "in-use.crossplane.io", "",
         "every managed resource that uses this configuration to go",
         "those resources lose their credentials, and can no longer be deleted in the cloud"),
    _row("Crossplane", "finalizer.apiextensions.crossplane.io", "",
         "its composite resource to be deleted",
         "the composite resource, and all that it composed, stay", data=True),
    _row("Crossplane", "composite.apiextensions.crossplane.io", "",
         "Crossplane to let go of the composite resource",
         "connection details that it published outside the cluster may stay", data=True),
    _row("Crossplane", "defined.apiextensions.crossplane.io offered.apiextensions.crossplane.io",
         "CompositeResourceDefinition",
         "every composite resource or claim of that kind, and then its CRD, to go",
         "the CRD is collected with no controller left to clean up its objects", data=True),
    _row("Crossplane", "usage.apiextensions.crossplane.io", "",
         "the resource that uses the other one to go",
         "the used resource can be deleted too early, and keeps its in-use label"),
    _row("Crossplane", "revision.pkg.crossplane.io", "",
         "the package to be taken out of the package lock",
         "the package stays in the lock, which can block installing it again"),

    _row("Cluster API", "cluster.cluster.x-k8s.io", "Cluster",
         "its machines, its control plane and its infrastructure to go, in that order",
         "its machines and cloud infrastructure may stay, and are still billed", data=True),
    _row("Cluster API", "machine.cluster.x-k8s.io", "Machine",
         "its delete hooks, its node's drain and volumes, and its infrastructure machine to go",
         "the node is not drained, its Node object stays, and its instance may too", data=True),
    _row("Cluster API", "cluster.x-k8s.io/machinedeployment cluster.x-k8s.io/machineset "
         "machinepool.cluster.x-k8s.io kubeadm.controlplane.cluster.x-k8s.io", "",
         "its machines to go", _MACHINES_STAY, data=True),

    _row("Rook", "ceph.rook.io/disaster-protection", "",
         "its CephCluster to be deleted",
         "a Ceph cluster that still runs loses its monitors' addresses and keys"),
    _row("Rook", "cephcluster.ceph.rook.io", "CephCluster",
         "the pools, file systems and object stores of the cluster, and its volumes, to go",
         "Ceph's daemons stop under the volumes that use them, and its data stays on the hosts",
         data=True),
    _row("Rook", "ceph*.ceph.rook.io", "",
         "what still depends on it to go, and then Rook to remove it from Ceph",
         "it stays in Ceph, with any data that it holds", data=True),

    _row("Admiralty", "multicluster.admiralty.io/*", "",
         "its copy in the target cluster to be deleted",
         "its copy stays in the target cluster"),
)
# fmt: on


@lru_cache(maxsize=1024)
def known_finalizer(finalizer: str, kind: str | None = None) -> KnownFinalizer | None:
    """What is known of a finalizer, on objects of `kind` if that is given. None if nothing is.

    >>> known_finalizer("finalizers.fluxcd.io", "HelmRelease").leaks
    'the Helm release stays installed, and nothing manages it'
    """
    for row in TABLE:
        applies = not (kind and row.kinds) or kind in row.kinds
        # Most are ruled out by their start, which spares a command the compiling of them all.
        alike = (one for one in row.patterns if finalizer.startswith(one.partition("*")[0]))
        if applies and any(fnmatchcase(finalizer, pattern) for pattern in alike):
            return row
    return None

"""Kubernetes' own kinds. Any other is `finis.Kind("group/version", "Name")`."""

from finis._base.kind import Kind as _Kind

ConfigMap = _Kind("v1", "ConfigMap")
Event = _Kind("v1", "Event")
Namespace = _Kind("v1", "Namespace")
Node = _Kind("v1", "Node")
PersistentVolume = _Kind("v1", "PersistentVolume")
PersistentVolumeClaim = _Kind("v1", "PersistentVolumeClaim")
Pod = _Kind("v1", "Pod")
Secret = _Kind("v1", "Secret")
Service = _Kind("v1", "Service")
ServiceAccount = _Kind("v1", "ServiceAccount")

DaemonSet = _Kind("apps/v1", "DaemonSet")
Deployment = _Kind("apps/v1", "Deployment")
ReplicaSet = _Kind("apps/v1", "ReplicaSet")
StatefulSet = _Kind("apps/v1", "StatefulSet")

CronJob = _Kind("batch/v1", "CronJob")
Job = _Kind("batch/v1", "Job")

Ingress = _Kind("networking.k8s.io/v1", "Ingress")
NetworkPolicy = _Kind("networking.k8s.io/v1", "NetworkPolicy")

PodDisruptionBudget = _Kind("policy/v1", "PodDisruptionBudget")

ClusterRole = _Kind("rbac.authorization.k8s.io/v1", "ClusterRole")
ClusterRoleBinding = _Kind("rbac.authorization.k8s.io/v1", "ClusterRoleBinding")
Role = _Kind("rbac.authorization.k8s.io/v1", "Role")
RoleBinding = _Kind("rbac.authorization.k8s.io/v1", "RoleBinding")

Lease = _Kind("coordination.k8s.io/v1", "Lease")

StorageClass = _Kind("storage.k8s.io/v1", "StorageClass")

CustomResourceDefinition = _Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition")

APIService = _Kind("apiregistration.k8s.io/v1", "APIService")

MutatingWebhookConfiguration = _Kind(
    "admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration"
)
ValidatingWebhookConfiguration = _Kind(
    "admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration"
)

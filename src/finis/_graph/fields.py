"""The few fields that the rules read. Evidence keeps no others, which is what bounds its memory."""

from __future__ import annotations

import re
from datetime import datetime, timedelta
from typing import Any

from finis import names
from finis._base.kind import Kind
from finis._base.objects import Object, raw_json


def _keys(text: str) -> dict[str, Any]:
    return dict.fromkeys(text.split())


_METADATA = _keys(
    "name namespace uid resourceVersion creationTimestamp deletionTimestamp "
    "deletionGracePeriodSeconds labels finalizers ownerReferences"
)
_STATUS = _keys("conditions phase reason message error readyToUse")
SWITCHES = ("paused", "pause", "suspend", "suspended", "pauseReconcile", "managementState")
_LIVE = {"spec": dict.fromkeys(SWITCHES)}
# What a controller's own object says of why it waits, and for what.
_DELETING = {
    "spec": {
        **_LIVE["spec"],
        **_keys("prune deletionPolicy destination kubeConfig targetNamespace releaseName"),
    },
    "status": {
        **_STATUS,
        **_keys("detachError failureMessage errorMessage lastError nodeName nodeRef inventory"),
        "resources": _keys("group version apiVersion kind namespace name"),
        "history": _keys("name namespace"),
    },
}
# Any other annotation may be large, or hold a copy of a Secret's data.
_ANNOTATIONS = re.compile(
    rf"^(reason|holds|metacontroller)\.{names.PREFIX}/|^{names.METACONTROLLER_HOLD}$"
    r"|pause|suspend|reconcil|\.delete\.hook\.|do-not-(evict|disrupt)$|config\.mirror$"
    r"|^meta\.helm\.sh/|/(tracking-id|name|namespace)$",
    re.IGNORECASE,
)
# From this size on, an object's size is kept beside its fields.
_LARGE = 1 << 20
_SOURCES = _keys("secretRef configMapRef")
# Of the environment, only what it refers to: a plain value may be a password.
_CONTAINER = {
    **_keys("name image command args"),
    "env": {"valueFrom": _keys("secretKeyRef configMapKeyRef")},
    "envFrom": _SOURCES,
}
_WORKLOAD = {
    "spec": {
        **_keys("replicas selector"),
        "template": {
            "metadata": _keys("labels"),
            "spec": {
                **_keys("serviceAccountName imagePullSecrets"),
                "containers": _CONTAINER,
                "initContainers": _CONTAINER,
                "volumes": _keys("secret configMap projected persistentVolumeClaim"),
            },
        },
    },
    "status": {**_STATUS, **_keys("readyReplicas numberReady desiredNumberScheduled")},
}
_ANNOTATED = {"spec": None, "metadata": {**_METADATA, "annotations": None}}
_RBAC = "rbac.authorization.k8s.io"
_WEBHOOKS = {
    "webhooks": {
        **_keys("name rules failurePolicy matchPolicy matchConditions"),
        **_keys("namespaceSelector objectSelector"),
        "clientConfig": _keys("url service"),
    }
}
_SNAPSHOT = {
    "spec": _keys("deletionPolicy volumeSnapshotRef volumeGroupSnapshotRef"),
    "status": {
        **_STATUS,
        **_keys("boundVolumeSnapshotContentName boundVolumeGroupSnapshotContentName"),
    },
}
_SHAPES: dict[tuple[str, str], dict[str, Any]] = {
    ("", "Event"): {
        **_keys("type reason message source reportingComponent"),
        **_keys("lastTimestamp eventTime series"),
        "involvedObject": _keys("uid"),
    },
    ("", "Namespace"): _ANNOTATED,
    ("", "Node"): {"spec": _keys("unschedulable taints")},
    ("", "PersistentVolume"): {
        "spec": {
            **_keys("claimRef persistentVolumeReclaimPolicy volumeAttributesClassName"),
            "csi": _keys("driver"),
        },
        "status": {**_STATUS, "lastPhaseTransitionTime": None},
    },
    ("", "PersistentVolumeClaim"): {
        "spec": _keys("volumeName volumeAttributesClassName"),
        "status": {**_STATUS, **_keys("currentVolumeAttributesClassName modifyVolumeStatus")},
    },
    ("", "Pod"): {
        "spec": {
            **_keys("nodeName serviceAccountName schedulingGroup"),
            "volumes": {"name": None, "persistentVolumeClaim": None, "ephemeral": {}},
        },
        "status": {**_STATUS, "containerStatuses": _keys("state restartCount")},
    },
    ("", "Service"): {"spec": _keys("type selector")},
    ("admissionregistration.k8s.io", "MutatingWebhookConfiguration"): _WEBHOOKS,
    ("admissionregistration.k8s.io", "ValidatingWebhookConfiguration"): _WEBHOOKS,
    ("admissionregistration.k8s.io", "MutatingAdmissionPolicy"): {
        "spec": _keys("matchConstraints")
    },
    ("admissionregistration.k8s.io", "ValidatingAdmissionPolicy"): _ANNOTATED,
    ("admissionregistration.k8s.io", "ValidatingAdmissionPolicyBinding"): _ANNOTATED,
    ("apiextensions.k8s.io", "CustomResourceDefinition"): {
        "spec": {
            **_keys("group names scope"),
            "versions": _keys("name storage"),
            "conversion": {"strategy": None, "webhook": {"clientConfig": _keys("service")}},
        }
    },
    ("apiregistration.k8s.io", "APIService"): {"spec": _keys("service")},
    ("apps", "DaemonSet"): _WORKLOAD,
    ("apps", "Deployment"): _WORKLOAD,
    ("apps", "StatefulSet"): _WORKLOAD,
    ("coordination.k8s.io", "Lease"): {
        "spec": None,
        "metadata": {**_METADATA, "annotations": _keys(names.RUNS_ANNOTATION)},
    },
    (_RBAC, "ClusterRole"): _keys("rules"),
    (_RBAC, "ClusterRoleBinding"): _keys("roleRef subjects"),
    (_RBAC, "Role"): _keys("rules"),
    (_RBAC, "RoleBinding"): _keys("roleRef subjects"),
    ("discovery.k8s.io", "EndpointSlice"): {"endpoints": _keys("conditions")},
    ("networking.k8s.io", "IPAddress"): _keys("spec"),
    ("networking.k8s.io", "ServiceCIDR"): _keys("spec"),
    ("policy", "PodDisruptionBudget"): {
        "spec": _keys("selector unhealthyPodEvictionPolicy"),
        "status": _keys("disruptionsAllowed currentHealthy desiredHealthy"),
    },
    ("resource.k8s.io", "ResourceClaim"): {"status": {**_STATUS, "reservedFor": None}},
    ("snapshot.storage.k8s.io", "VolumeSnapshot"): _SNAPSHOT,
    ("snapshot.storage.k8s.io", "VolumeSnapshotContent"): _SNAPSHOT,
    ("groupsnapshot.storage.k8s.io", "VolumeGroupSnapshot"): _SNAPSHOT,
    ("groupsnapshot.storage.k8s.io", "VolumeGroupSnapshotContent"): _SNAPSHOT,
}


def trim(obj: Object) -> Object:
    """The object with only what a rule may read."""
    body = obj.to_dict()
    shape = _SHAPES.get((obj.kind.group, obj.kind.kind), _DELETING if obj.deleting else _LIVE)
    kept = _prune(body, {"metadata": _METADATA, "status": _STATUS, **shape})
    if wanted := {key: text for key, text in obj.annotations.items() if _ANNOTATIONS.search(key)}:
        kept["metadata"]["annotations"] = wanted | kept["metadata"].get("annotations", {})
    written = body["metadata"].get("managedFields") or ()
    if obj.finalizers or obj.kind.kind == "Lease":
        kept["metadata"]["managedFields"] = [_trim_entry(entry) for entry in written]
    elif obj.owners:
        kept["metadata"]["managedFields"] = _prune(written, _keys("manager time subresource"))
    if (size := len(raw_json(obj))) >= _LARGE:
        kept["size"] = size
    return Object.from_dict(kept, obj.kind)


def _trim_entry(entry: dict[str, Any]) -> dict[str, Any]:
    owned = {"f:metadata": {"f:finalizers": None}, "f:spec": {".": None}, "f:status": {}}
    return dict(
        _prune(entry, {**_keys("manager operation apiVersion time subresource"), "fieldsV1": owned})
    )


def _prune(value: Any, shape: dict[str, Any] | None) -> Any:
    if shape is not None and isinstance(value, dict):
        return {key: _prune(value[key], inner) for key, inner in shape.items() if key in value}
    if shape is not None and isinstance(value, list):
        return [_prune(item, shape) for item in value]
    return value


def dig(source: Object | Any, *path: str) -> Any:
    """A nested field, or None. A custom object may hold anything at any level."""
    # to_dict() leaves no decoded copy behind in the object, which may be one of many thousands.
    value = source.to_dict() if isinstance(source, Object) else source
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def entries(source: Object | Any, *path: str) -> list[dict[str, Any]]:
    """The mappings in a nested list."""
    found = dig(source, *path)
    return [item for item in found if isinstance(item, dict)] if isinstance(found, list) else []


def condition(obj: Object, type_: str) -> dict[str, Any]:
    return next((c for c in entries(obj, "status", "conditions") if c.get("type") == type_), {})


def moment(text: str | None) -> datetime | None:
    """A timestamp that the API server has validated."""
    return datetime.fromisoformat(text) if text else None


def is_a(obj: Object, kind: Kind) -> bool:
    """Whether it is of that kind in any version, and not of a namesake in another group."""
    return (obj.kind.kind, obj.kind.group) == (kind.kind, kind.group)


def grace_period(obj: Object) -> timedelta:
    """What a Pod's kubelet was given. It becomes zero once the kubelet has confirmed the end."""
    return timedelta(seconds=obj._meta.deletion_grace_period_seconds or 0)


def deleted_at(obj: Object) -> datetime | None:
    """When the delete was asked for."""
    return obj.deleting and obj.deleting - grace_period(obj)

"""Admiralty marks objects with a finalizer per target cluster, which outlives its target."""

from __future__ import annotations

import hashlib

import finis
from finis.controllers.sweep._rule import Sweep
from finis.kinds import ConfigMap, Ingress, Pod, Secret, Service

_PREFIX = "multicluster.admiralty.io/"
_TARGETS = (
    finis.Kind("multicluster.admiralty.io/v1alpha1", "Target"),
    finis.Kind("multicluster.admiralty.io/v1alpha1", "ClusterTarget"),
)


def finalizer_of(namespace: str | None, name: str) -> str:
    """The finalizer of a Target or, without a namespace, of a ClusterTarget."""
    namespace = namespace or ""
    joined = f"{namespace}-{name}" if namespace else name
    if "-" in namespace + name or len(joined) > 63:
        digest = hashlib.sha256(f"{namespace}/{name}".encode()).hexdigest()
        joined = f"{joined[:52].rstrip('-')}-{digest[:10]}"
    return _PREFIX + joined


async def _of_targets(kube: finis.Client) -> list[str]:
    # Every namespace, whichever is swept: a target that is not seen would lose its finalizers.
    return [
        finalizer_of(target.namespace, target.name)
        for kind in _TARGETS
        for target in await kube.list(kind, all_namespaces=True, metadata_only=True)
    ]


ADMIRALTY = Sweep(
    prefix=_PREFIX,
    in_use=_of_targets,
    reads=_TARGETS,
    kinds=(Pod, Service, Ingress, ConfigMap, Secret),
)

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
# Up to 0.13, all targets shared this one.
_SHARED = f"{_PREFIX}multiclusterForegroundDeletion"


def finalizer_of(namespace: str | None, name: str) -> str:
    """The finalizer of a Target or, without a namespace, of a ClusterTarget, since 0.15."""
    return _PREFIX + _joined(63, (), namespace or "", name)


def finalizers_in_use(namespace: str | None, name: str) -> tuple[str, ...]:
    """A target's finalizer in each version. Nothing in the cluster says which version runs."""
    in_0_14 = _PREFIX + _joined(253, ("admiralty",), namespace or "", name)
    return finalizer_of(namespace, name), in_0_14, _SHARED


def _joined(limit: int, fixed: tuple[str, ...], namespace: str, name: str) -> str:
    parts = (*fixed, namespace, name)
    joined = "-".join(filter(None, parts))
    if "-" in namespace + name or len(joined) > limit:
        digest = hashlib.sha256("/".join(parts).encode()).hexdigest()
        joined = f"{joined[: limit - 11].rstrip('-')}-{digest[:10]}"
    return joined


async def _of_targets(kube: finis.Client) -> list[str]:
    # Every namespace, whichever is swept: a target that is not seen would lose its finalizers.
    return [
        finalizer
        for kind in _TARGETS
        for target in await kube.list(kind, all_namespaces=True, metadata_only=True)
        for finalizer in finalizers_in_use(target.namespace, target.name)
    ]


ADMIRALTY = Sweep(
    prefix=_PREFIX,
    in_use=_of_targets,
    reads=_TARGETS,
    kinds=(Pod, Service, Ingress, ConfigMap, Secret),
)

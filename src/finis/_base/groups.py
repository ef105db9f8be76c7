"""Which API groups are Kubernetes' own."""

from finis._base.kind import Kind

# Listed, since CRDs also use names under k8s.io (gateway.networking, snapshot.storage).
_BUILT_IN = {"", "apps", "autoscaling", "batch", "policy"} | {
    f"{name}.k8s.io"
    for name in (
        *("admissionregistration", "apiextensions", "apiregistration", "authentication"),
        *("authorization", "certificates", "coordination", "discovery", "events"),
        *("flowcontrol.apiserver", "internal.apiserver", "networking", "node"),
        *("rbac.authorization", "resource", "scheduling", "storage", "storagemigration"),
    )
}


def is_custom(kind: Kind) -> bool:
    """Whether a CRD or an extension server, rather than Kubernetes itself, serves the kind."""
    return kind.group not in _BUILT_IN

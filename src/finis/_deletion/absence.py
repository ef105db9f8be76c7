"""Proof that a kind which the cluster does not serve has no stored objects."""

from __future__ import annotations

from finis import kinds
from finis._base.errors import Error, Forbidden
from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._graph.fields import condition, dig
from finis._kube.api import Api


class Unverifiable(Error):
    """Objects of a kind may be stored, and nothing can read them."""


async def require_gone(api: Api, kind: Kind) -> None:
    """Raise unless its CRD has gone. One with every version switched off keeps its objects."""
    head = f"cannot tell whether any {kind.kind} exists: the cluster serves {kind} in no version"
    # A CRD's group has a dot. Kubernetes' own kinds keep their objects when they change group.
    if not (is_custom(kind) and "." in kind.group):
        resources, _ = await api.discovery.resources()
        for other in (resource.kind for resource in resources):
            if other.kind == kind.kind and not is_custom(other):
                raise Unverifiable(f"{head}; write its apiVersion as {other.api_version}")
        return
    resource = await api.resource(kinds.CustomResourceDefinition)
    try:
        for listed in await api.list(resource, None, metadata_only=True):
            if listed.name.partition(".")[2] != kind.group:
                continue
            crd = await api.find(resource, None, listed.name)
            # One that was never established has stored nothing.
            if (
                crd
                and dig(crd, "spec", "names", "kind") == kind.kind
                and condition(crd, "Established").get("status") == "True"
            ):
                raise Unverifiable(
                    f"{head}, but {crd} is still there, with any objects that it stored; "
                    "set `served: true` on one of its versions"
                )
    except Forbidden:
        raise Unverifiable(f"{head}, and you may not read CRDs to see if it has gone") from None

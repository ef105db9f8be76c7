"""The last look before a CRD is deleted without consent."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from finis._base.errors import Refused
from finis._base.objects import Object
from finis._graph.graph import NAMESPACES
from finis._kube.api import Api


async def require_no_newcomers(
    api: Api, crd: Object, doomed: Mapping[str, Object], left: Collection[str]
) -> None:
    """Raise `Refused` if it has an object that is not `doomed`, or that is `left` after all."""
    resources, _ = await api.discovery.resources()
    emptied = {obj.name for obj in doomed.values() if obj in NAMESPACES}
    for resource in (resource for resource in resources if resource.name == crd.name):
        for obj in await api.list(resource, None, metadata_only=True):
            planned = obj.uid in doomed and obj.uid not in left
            owned = obj.owners and all(owner.uid in doomed for owner in obj.owners)
            if not (planned or owned or obj.deleting or obj.namespace in emptied):
                raise Refused(f"{crd} was not deleted: it would now take {obj} with it")

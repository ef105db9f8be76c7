"""One DELETE, aimed at one UID."""

from __future__ import annotations

from finis._base.objects import Object
from finis._kube.api import Api
from finis._kube.finalizers import until_settled


async def delete_object(
    api: Api,
    obj: Object,
    *,
    propagation: str = "Background",
    grace_period: int | None = None,
    dry_run: bool = False,
) -> Object | None:
    """Delete this UID, whatever has changed in it. Returns it if it lingers, else None."""
    resource = await api.resource(obj.kind)

    async def attempt(current: Object) -> Object | None:
        # A second DELETE would override the propagation policy that the first one chose.
        if current.deleting and grace_period is None:
            return current
        return await api.delete(
            resource, current, propagation=propagation, grace_period=grace_period, dry_run=dry_run
        )

    return await until_settled(api, obj, attempt)

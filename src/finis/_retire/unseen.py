"""Whether a sweep's plan covers the kinds that it was asked to."""

from __future__ import annotations

from finis._client.client import Client
from finis.controllers.sweep import Plan


async def is_blind(kube: Client, plan: Plan) -> bool:
    """Whether a kind that was asked for went unseen. Any other is only worth a warning."""
    asked = {(await kube.resource(kind)).name for kind in plan.sweep.kinds or ()}
    return any(entry.resource in asked for entry in plan.unseen)

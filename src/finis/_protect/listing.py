"""`finis protect --list`."""

from __future__ import annotations

from finis._diagnosis.fetch import settle
from finis._graph.inquiry import Inquiry
from finis._graph.protection import Protection
from finis._kube.api import Api
from finis._protect import store
from finis._protect.rules.gaps import gaps, within


async def listed(api: Api, namespace: str | None) -> list[Protection]:
    return within((await store.read(api)).protections, namespace)


async def doubts(api: Api, namespace: str | None) -> list[str]:
    """Where a protection no longer does all that the list suggests."""
    found = await settle(api, lambda evidence: gaps(Inquiry(evidence), namespace))
    return [gap.detail for gap in found]

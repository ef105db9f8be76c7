"""The Leases under which copies of this process may act, in whichever namespace they are."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Collection, Sequence
from contextlib import aclosing, suppress

from finis._base.errors import Error, Forbidden
from finis._base.objects import Object
from finis._kube.api import Api
from finis._kube.watch import Listed, Seen, follow
from finis._loop.claims import Claims, claims_on
from finis._loop.lease import LEASES
from finis.names import RUNS_ANNOTATION

# There is one for each node, and it changes every few seconds.
_NOT_OF_NODES = "metadata.namespace!=kube-node-lease"


class Leases:
    """Lists in every namespace or, once that has been refused, in those of `nearby` that it may."""

    def __init__(self, api: Api, nearby: Collection[str]) -> None:
        self._api = api
        self._nearby = sorted(set(nearby))
        self.scopes: list[str | None] = [None]
        # Why it does not see every namespace.
        self.refusal: Forbidden | None = None
        self.watching = False

    async def list(self) -> Sequence[Object]:
        found: list[Object] = []
        for scope in tuple(self.scopes):
            try:
                found += await self._api.list(LEASES, scope, field_selector=_NOT_OF_NODES)
            except Forbidden as refusal:
                self.scopes.remove(scope)
                if scope is None:
                    self.refusal, self.scopes = refusal, [*self._nearby]
                    return await self.list()
        return found

    async def watch(self, tell: Callable[[Object], None]) -> None:
        """Tell each state of each Lease. `watching` turns false if a watch is refused."""

        async def one(scope: str | None) -> None:
            stream = follow(self._api, LEASES, scope, field_selector=_NOT_OF_NODES)
            with suppress(Error):
                async with aclosing(stream):
                    async for item in stream:
                        if isinstance(item, Listed):
                            for lease in item.objects:
                                tell(lease)
                        elif isinstance(item, Seen) and item.type != "DELETED":
                            tell(item.object)
            self.watching = False

        self.watching = True
        async with asyncio.TaskGroup() as tasks:
            for scope in self.scopes:
                tasks.create_task(one(scope))


def is_of_a_copy(lease: Object, ours: Claims) -> bool:
    if theirs := claims_on(lease):
        return ours.excludes(theirs)
    return ours.unasked and runs_one_of(lease, [claim.name for claim in ours.loops])


def runs_one_of(lease: Object, names: Collection[str]) -> bool:
    """By name alone, which is all that a Lease without claims tells."""
    runs = lease.annotations.get(RUNS_ANNOTATION, "")
    return any(json.dumps(name) in runs for name in names)

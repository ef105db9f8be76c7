"""Bringing a standby's caches up to date when it takes over.

Its watches may lag behind the last leader's writes, or have stalled. Acting on them could run a
finished cleanup again, after a namesake has been made.
"""

from __future__ import annotations

import asyncio
import logging

from finis._base.backoff import backoff
from finis._base.errors import Error
from finis._cache.informer import Informer
from finis._cache.informers import Informers
from finis._kube.api import Api

_log = logging.getLogger("finis")


class Takeover:
    def __init__(self, api: Api, informers: Informers) -> None:
        self._api = api
        self._informers = informers
        self._behind = {informer: asyncio.Lock() for informer in informers}

    async def catch_up(self, informer: Informer) -> None:
        """Return once the cache shows all that was written before the Lease was won."""
        async with self._behind.get(informer) or asyncio.Lock():
            failures = 0
            while informer in self._behind:
                try:
                    await self._compare(informer)
                    del self._behind[informer]
                except* Error as errors:
                    failures += 1
                    _log.warning("cannot check the cache yet: %s", errors.exceptions[0])
                    await asyncio.sleep(backoff(failures, first=0.25, most=10))

    async def _compare(self, informer: Informer) -> None:
        """List metadata, and read again only the objects that differ."""
        source, resource = informer.source, informer.resource
        if resource is None:
            return
        pages = self._api.pages(
            resource, source.namespace, selector=str(source.selector), metadata_only=True
        )
        live = {
            (obj.namespace, obj.name, obj.resource_version)
            async for page in pages
            for obj in page.objects
            if source.keep is None or source.keep(obj)
        }
        cached = {(obj.namespace, obj.name, obj.resource_version) for obj in informer.store.all()}
        async with asyncio.TaskGroup() as reads:
            for namespace, name in {state[:2] for state in live ^ cached}:
                reads.create_task(self._informers.reread(resource, namespace, name))

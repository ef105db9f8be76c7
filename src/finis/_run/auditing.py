"""`finis audit --watch`: audit again and again, log what changes, and serve it as metrics."""

from __future__ import annotations

import asyncio
import logging
import time
from datetime import timedelta

from prometheus_client import CollectorRegistry

from finis._audit.audit import audit
from finis._audit.metrics import Latest
from finis._audit.result import Audit
from finis._base.errors import Error
from finis._base.text import count, some_of
from finis._kube.api import Api
from finis._run.addresses import parse_listen
from finis._run.server import serving

_log = logging.getLogger("finis")


async def keep_auditing(
    api: Api, namespace: str | None, older_than: timedelta, every: float, listen: str | None
) -> None:
    """Until cancelled. After an audit that fails, the metrics stay those of the one before."""
    latest, registry = Latest(), CollectorRegistry()
    registry.register(latest)

    def unready() -> list[str]:
        # Once ready it stays so: it must be scraped while the API server is away, to tell of that.
        return [] if latest.families else ["the first audit has not ended"]

    logged: dict[object, str] | None = None
    async with serving([parse_listen(listen)] if listen else [], registry, unready):
        while True:
            try:
                logged = _report(await audit(api, namespace, older_than), latest, logged)
            except Error as error:
                _log.warning("the audit failed: %s", error)
            await asyncio.sleep(every)


def _report(found: Audit, latest: Latest, before: dict[object, str] | None) -> dict[object, str]:
    """Each finding is logged when it comes and when it goes. Returns those that are there now."""
    latest.update(found, time.time())
    now: dict[object, str] = {}
    for finding in found.findings:
        key = (finding.check, finding.objects[0])
        now[key] = f"{finding.check}: {some_of(finding.objects, 3)}"
        if key not in (before or ()):
            _log.warning("%s: %s", now[key], finding.detail)
    if found.unseen:
        key_of_unseen = tuple(entry.resource for entry in found.unseen)
        now[key_of_unseen] = f"could not look at {some_of(key_of_unseen, 3)}"
        if key_of_unseen not in (before or ()):
            _log.warning("%s: %s", now[key_of_unseen], found.unseen[0].reason)
    for gone, text in (before or {}).items():
        if gone not in now:
            _log.info("no longer so: %s", text)
    if before is None or before.keys() != now.keys():
        _log.info("the audit has %s", count(len(found.findings), "finding"))
    return now

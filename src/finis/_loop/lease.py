"""Leases as records: their names, and whether someone holds them."""

from __future__ import annotations

import re
import time
from datetime import datetime
from typing import NamedTuple

from finis import kinds
from finis._base.objects import Object
from finis._base.resource import Resource
from finis._loop.presence import is_acting
from finis._loop.shards import Shard

# Spelled out, so that an election never waits for discovery behind other requests.
LEASES = Resource(kinds.Lease, "leases", namespaced=True)


def clock() -> float:
    """Seconds that never go back and, where the system can tell, go on while it is suspended."""
    if hasattr(time, "CLOCK_BOOTTIME"):
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.monotonic()


def lease_name(name: str, shard: Shard | None) -> str:
    return f"{name}-{shard.number}-of-{shard.total}" if shard and shard.total > 1 else name


def shards_of(name: str, lease: Object) -> int | None:
    """How many shards the holder of `lease` believes in, if it is one of the Leases of `name`."""
    match = re.fullmatch(rf"{re.escape(name)}(?:-[0-9]+-of-([0-9]+))?", lease.name)
    return int(match[1] or 1) if match else None


def holder_of(lease: Object) -> str:
    return lease.spec.get("holderIdentity") or ""


def overdue(lease: Object, server_now: datetime) -> float:
    """Seconds since the Lease ran out, by the server's clock; negative while it lasts."""
    spec = lease.spec
    # The server stamps these, whereas renewTime is by the holder's clock.
    entries = lease["metadata"].get("managedFields") or ()
    stamps = [entry.get("time") for entry in entries if "f:spec" in entry.get("fieldsV1", {})]
    written = max(filter(None, stamps), default=None) or spec.get("renewTime")
    since = datetime.fromisoformat(written) if written else lease.created or server_now
    return (server_now - since).total_seconds() - int(spec.get("leaseDurationSeconds") or 0)


class _Sighting(NamedTuple):
    record: object
    holder: str
    lasts: float
    expires: float


class Sightings:
    """Judges a Lease as client-go does: it has run out once it stays unchanged for its duration.

    No time that another machine wrote is compared with ours, so clocks may differ by any amount.
    A holder on this machine may be known to have ended before that, or to be at work after it.
    """

    def __init__(self) -> None:
        self._last: dict[str, _Sighting] = {}

    def see(self, name: str, lease: Object | None) -> tuple[str, float]:
        """Its holder, and the seconds for which that must still be taken to act."""
        last = self._last.get(name)
        if lease is not None:
            record, holder = lease.spec, holder_of(lease)
            lasts = float(record.get("leaseDurationSeconds") or 0) if holder else 0
        elif last:
            # Deleting a Lease does not stop its holder, who has yet to notice.
            record, holder, lasts = None, last.holder, last.lasts
        else:
            return "", 0
        if last is None or last.record != record:
            last = self._last[name] = _Sighting(record, holder, lasts, clock() + lasts)
        left = max(last.expires - clock(), 0)
        acting = is_acting(holder) if holder else None
        return holder, left if acting is None else max(left, 1) * acting

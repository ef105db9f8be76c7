"""Carrying out a planned fault. Each says whether it struck anything, and only those count."""

import asyncio
import signal
import time
from collections import Counter

from bench.chaos.fleet import Fleet, Slot
from bench.chaos.plan import Fault
from bench.chaos.record import Record
from finis.testing import ControlPlane, Request

_TRIES = 12
_LEADER_SECONDS = 60
_DISCOVERY_SECONDS = 2


def _not_a_lease(request: Request) -> bool:
    return request.resource != "leases"


class Faults:
    def __init__(self, plane: ControlPlane, fleet: Fleet, record: Record, plane_lock: asyncio.Lock):
        self.struck: Counter[str] = Counter()
        self._plane, self._fleet, self._record = plane, fleet, record
        self._plane_lock = plane_lock

    async def inflict(self, fault: Fault) -> None:
        await asyncio.sleep(fault.delay)
        # One that keeps finding nothing to strike gives way to a kill, so that the total holds.
        names = [fault.name] * _TRIES
        while True:
            name = names.pop() if names else "kill"
            # A replica that is still starting has nothing to lose.
            await self._record.until(lambda: self._fleet.leaders(self._record), "", _LEADER_SECONDS)
            slots = (fault.at_leader and self._fleet.leaders(self._record)) or self._fleet.slots
            slot = slots[fault.pick % len(slots)]
            began, victim = time.time(), slot.replica.name
            if await getattr(self, "_" + name.replace("-", "_"))(slot, fault.length):
                break
            await asyncio.sleep(1)
        self.struck[name] += 1
        with (self._fleet.target.folder / "faults.log").open("a") as log:
            print(f"{began:.3f} {time.time():.3f} {name} {victim}", file=log)

    async def _kill(self, slot: Slot, length: float) -> bool:
        return _signal(slot, signal.SIGKILL)

    async def _terminate(self, slot: Slot, length: float) -> bool:
        return _signal(slot, signal.SIGTERM)

    async def _pause(self, slot: Slot, length: float) -> bool:
        process = slot.replica.process
        if not _signal(slot, signal.SIGSTOP):
            return False
        await asyncio.sleep(length * 2 * self._fleet.lease_seconds)
        process.send_signal(signal.SIGCONT)
        return True

    async def _reshard(self, slot: Slot, length: float) -> bool:
        """A rolling update between three shards and two."""
        self._fleet.shards = 5 - self._fleet.shards
        for each in self._fleet.slots:
            _signal(each, signal.SIGTERM)
            await asyncio.sleep(length * 2)
        return True

    async def _partition(self, slot: Slot, length: float) -> bool:
        return await _for(length * 1.5 * self._fleet.lease_seconds, slot.proxy.cut())

    async def _cut_watches(self, slot: Slot, length: float) -> bool:
        return slot.proxy.cut_watches() > 0

    async def _stall_watches(self, slot: Slot, length: float) -> bool:
        return slot.proxy.stall_watches(**self._some_watches(length)) > 0

    async def _delay_watches(self, slot: Slot, length: float) -> bool:
        return await _for(length * 4, slot.proxy.hold_watches(**self._some_watches(length)))

    async def _expire_watches(self, slot: Slot, length: float) -> bool:
        """Events are kept back and then lost, and the watches are told 410."""
        with slot.proxy.hold_watches():
            await asyncio.sleep(length * 3)
            return slot.proxy.expire_watches() > 0

    async def _lose_replies(self, slot: Slot, length: float) -> bool:
        times = round(length * 30)
        return await _for(2, slot.proxy.drop_reply(times=times, where=_not_a_lease))

    async def _delay_requests(self, slot: Slot, length: float) -> bool:
        after = round(length * 100) % 2 == 0
        return await _for(length * 4, slot.proxy.pause(after=after, times=8, where=_not_a_lease))

    async def _throttle(self, slot: Slot, length: float) -> bool:
        return await _for(length * 4, slot.proxy.fail(429, times=None, retry_after=1))

    async def _fail(self, slot: Slot, length: float) -> bool:
        return await _for(length * 3, slot.proxy.fail(500, times=None))

    async def _outside_fails(self, slot: Slot, length: float) -> bool:
        """Its calls fail: for half of these faults only once they have had their effect."""
        late = round(length * 100) % 2 == 0
        return await _for(1 + length * 3, self._fleet.target.outage(late))

    async def _compact(self, slot: Slot, length: float) -> bool:
        async with self._plane_lock:
            await asyncio.to_thread(self._plane.compact)
        slot.proxy.cut_watches()
        return True

    async def _restart_api_server(self, slot: Slot, length: float) -> bool:
        async with self._plane_lock:
            # The controller manager is stopped until the server is ready, and then starts afresh.
            # Left to run, it has two faults of its own. It removes a namespace whose custom
            # objects a starting server does not list yet. And its garbage collector misses an
            # owner that a namesake replaced while its watch was down, so the children stay.
            self._plane._running["kube-controller-manager"].send_signal(signal.SIGSTOP)
            await asyncio.to_thread(self._plane.restart_api_server)
            await asyncio.sleep(_DISCOVERY_SECONDS)
            await asyncio.to_thread(self._plane.restart_controller_manager)
        return True

    def _some_watches(self, length: float) -> dict:
        """All of them, the parents' or the others': caches that disagree are the harder case."""
        plural = self._fleet.target.plural
        choices = [{}, {"resource": plural}, {"where": lambda request: request.resource != plural}]
        return choices[round(length * 100) % 3]


def _signal(slot: Slot, number: int) -> bool:
    running = slot.replica.process.poll() is None
    slot.replica.process.send_signal(number)
    return running


async def _for(seconds: float, fault) -> bool:
    with fault:
        await asyncio.sleep(seconds)
    return fault.hits > 0

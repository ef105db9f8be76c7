"""Taking, keeping and giving up one Lease, by client-go's rules."""

from __future__ import annotations

import asyncio
import json
import logging
import random
import socket
import uuid
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from finis._base.errors import Conflict, Error, Forbidden, NotFound
from finis._base.objects import Object, describe
from finis._kube.api import Api
from finis._kube.watch import follow
from finis._loop.lease import LEASES, Sightings, clock, holder_of, lease_name, overdue, shards_of
from finis._loop.shards import Shard
from finis.names import RUNS_ANNOTATION

_log = logging.getLogger("finis")
# API servers' clocks are taken to differ by less than this.
_LONG_AGO = 300
_RELEASE_SECONDS = 2


class Election:
    def __init__(
        self,
        api: Api,
        namespace: str,
        name: str,
        *,
        shard: Shard | None,
        duration: int,
        controllers: Sequence[str],
    ) -> None:
        self.name = lease_name(name, shard)
        self.identity = f"{socket.gethostname()}_{uuid.uuid4()}"
        # In client-go's proportions: 15 s, 10 s to renew, a try every 2 s.
        self.duration = duration
        self._term = duration * 2 / 3
        self._retry = duration * 2 / 15
        # By `clock()`. None until the Lease is won; once it has passed, it never moves again.
        self.deadline: float | None = None
        # Why the last try to win got no answer, if it got none.
        self.trouble = ""
        self._waiting_for = ""
        # The controller's name as field manager lets `finis why` tie the Lease to its finalizers.
        self._api = replace(
            api, transport=api.transport.for_lease(), field_manager=controllers[0], observer=None
        )
        self._namespace = namespace
        self._group = name
        self._shards = shard.total if shard else 1
        self._runs = json.dumps(list(controllers))
        self._sightings = Sightings()
        self._lease: Object | None = None
        self._pause = self._retry

    def __str__(self) -> str:
        return describe("Lease", self._namespace, self.name)

    @property
    def leading(self) -> bool:
        return self.deadline is not None and clock() < self.deadline

    def fence(self) -> None:
        if not self.leading:
            raise Error(f"this replica does not hold {self}, and may not act")

    async def attempt(self) -> bool:
        """Try once to win."""
        self._pause, trouble = self._retry, ""
        try:
            async with asyncio.timeout(self._term / 2):
                obstacle = await self._take()
        except Conflict:
            obstacle = self._waiting_for or f"another replica took {self} first"
            self._pause = self._retry / 10
        except (Error, TimeoutError) as error:
            obstacle = trouble = str(error) or f"no answer about {self}"
        if obstacle and obstacle != self._waiting_for:
            _log.log(logging.WARNING if trouble else logging.INFO, "standing by: %s", obstacle)
        self._waiting_for, self.trouble = obstacle, trouble
        if not obstacle:
            _log.info("holding %s as %s", self, self.identity)
        return not obstacle

    async def stand_by(self) -> None:
        """Return once the Lease is won."""
        changed = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(self._watch(changed))
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._pause):
                        await changed.wait()
                changed.clear()
                if await self.attempt():
                    break
            watching.cancel()

    async def keep(self) -> None:
        """Renew until cancelled. Raises once the Lease may be lost."""
        trouble = "the process was paused, or a handler blocked the event loop"
        while self.deadline is not None and self.leading:
            await asyncio.sleep(min(self._retry, self.deadline - clock()))
            if not self.leading:
                break
            sent = clock()
            try:
                async with asyncio.timeout(min(self._term / 2, self.deadline - sent)):
                    usurper = await self._renew()
            except (Error, TimeoutError) as error:
                trouble = str(error) or "no answer came"
                _log.warning("cannot renew %s: %s", self, trouble)
                continue
            if usurper is not None:
                self.deadline = min(self.deadline, clock())
                trouble = f"it was given to {usurper or 'nobody'}"
            elif self.leading:
                # From the sending: a rival starts counting no earlier than that.
                self.deadline = sent + self._term
        raise Error(f"lost {self}: {trouble}. Start the process again, and it will stand by")

    async def release(self) -> None:
        """Let a standby take over at once. Call it only when nothing acts any more."""
        if self.deadline is not None:
            self.deadline = min(self.deadline, clock())
        try:
            async with asyncio.timeout(_RELEASE_SECONDS):
                await self._give_up()
        except (Error, TimeoutError) as error:
            if self.deadline is not None:
                why = str(error) or "no answer came"
                _log.warning("%s was not released, and will run out by itself: %s", self, why)

    async def _take(self) -> str:
        """What stands in the way, or nothing once the Lease is won."""
        await self._read()
        holder, left = self._sightings.see(self.name, self._lease)
        # Looked at even while the Lease is held, so that all of them run out side by side.
        dissent = await self._dissent()
        if left and holder != self.identity:
            self._pause = min(self._retry, self._sightings.see(self.name, self._lease)[1])
            return f"{self} is held by {holder}"
        if not dissent:
            sent = clock()
            await self._write(self.identity)
            # Again after the write: of two who disagree, at least one then sees the other.
            if not (dissent := await self._dissent()):
                self.deadline = sent + self._term
                return ""
        if self._lease and holder_of(self._lease) == self.identity:
            await self._write("")
        self._pause = self._retry * random.uniform(0.25, 0.75)
        return dissent

    async def _dissent(self) -> str:
        """A held Lease that divides the same objects among another number of shards, if any."""
        try:
            leases = await self._api.list(LEASES, self._namespace)
        except Forbidden:
            # A Role written for client-go has no `list`, and no shard can start under that Role.
            if self._shards == 1:
                return ""
            raise
        now, dissent = self._api.transport.server_now(), ""
        for lease in leases:
            shards = shards_of(self._group, lease)
            if shards not in (None, self._shards):
                holder, left = self._sightings.see(lease.name, lease)
                # One that a crash left behind long ago would otherwise delay every start.
                if left and overdue(lease, now) < _LONG_AGO:
                    dissent = f"{lease} is held by {holder}, with {shards} shards and not "
                    dissent += str(self._shards)
        return dissent

    async def _renew(self) -> str | None:
        """None once it is renewed; otherwise whoever holds it now."""
        try:
            await self._write(self.identity)
        except (Conflict, NotFound):
            await self._read()
            if self._lease and holder_of(self._lease) != self.identity:
                return holder_of(self._lease)
            await self._write(self.identity)
        return None

    async def _give_up(self) -> None:
        while True:
            # A renewal that was cancelled may still have landed.
            await self._read()
            if not (self._lease and holder_of(self._lease) == self.identity):
                return
            with suppress(Conflict):
                await self._write("")
                _log.info("released %s", self)
                return

    async def _read(self) -> None:
        self._lease = await self._api.find(LEASES, self._namespace, self.name)

    async def _write(self, holder: str) -> None:
        """Replace the state last read, and no other."""
        old = self._lease
        body: dict[str, Any] = old.to_dict() if old else {"metadata": {"name": self.name}}
        body["metadata"].setdefault("annotations", {})[RUNS_ANNOTATION] = self._runs
        spec = body.setdefault("spec", {})
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        if holder and holder != spec.get("holderIdentity"):
            transitions = spec.get("leaseTransitions", 0) + 1 if old else 0
            spec.update(acquireTime=now, leaseTransitions=transitions)
        seconds = self.duration if holder else 1
        spec.update(holderIdentity=holder, leaseDurationSeconds=seconds, renewTime=now)
        if old:
            self._lease = await self._api.replace(LEASES, self._namespace, self.name, body)
        else:
            self._lease = await self._api.create(LEASES, self._namespace, body)

    async def _watch(self, changed: asyncio.Event) -> None:
        """Makes a hand-over prompt. Without the right to watch, the next try notices it."""
        named = f"metadata.name={self.name}"
        stream = follow(self._api, LEASES, self._namespace, field_selector=named)
        with suppress(Error):
            async with aclosing(stream):
                async for _ in stream:
                    changed.set()

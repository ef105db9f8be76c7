"""Taking, keeping and giving up one Lease, by client-go's rules."""

from __future__ import annotations

import asyncio
import json
import logging
import math
import random
import socket
import uuid
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import msgspec

from finis._base.errors import Conflict, Error, NamespaceTerminating, NotFound
from finis._base.objects import Object, describe
from finis._kube.api import Api
from finis._kube.watch import follow
from finis._loop import presence
from finis._loop.claims import Claims, claims_on
from finis._loop.copies import Leases, is_of_a_copy
from finis._loop.lease import LEASES, Sightings, clock, holder_of, lease_name, overdue, shards_of
from finis._loop.shards import Shard
from finis.names import CLAIMS_ANNOTATION, RUNS_ANNOTATION, STANDBY_ANNOTATION

_log = logging.getLogger("finis")
_RELEASE_SECONDS = 2


class Election:
    # Another's Lease that ran out this long ago by the server's clock is not waited for. API
    # servers' clocks are taken to differ by less.
    long_ago: float = 300

    def __init__(
        self,
        api: Api,
        namespace: str,
        name: str,
        *,
        duration: int,
        controllers: Sequence[str],
        claims: Claims,
        own_namespace: str,
    ) -> None:
        self._shard = claims.shard and Shard(*claims.shard)
        self.name = lease_name(name, self._shard)
        self.identity = f"{socket.gethostname()}_{uuid.uuid4()}"
        self.presence = presence.Presence(self.identity)
        # In client-go's proportions: 15 s, 10 s to renew, a try every 2 s.
        self.duration = duration
        self._term = duration * 2 / 3
        self._retry = duration * 2 / 15
        # By `clock()`. None until the Lease is won. If `strict`, it never moves once it has passed.
        self.deadline: float | None = None
        # Why the last try to win got no answer, if it got none; and what stood in its way.
        self.trouble = self.obstacle = ""
        self._waiting_for_copy = False
        # The controller's name as field manager lets `finis why` tie the Lease to its finalizers.
        self._api = replace(
            api, transport=api.transport.for_lease(), field_manager=controllers[0], observer=None
        )
        self._namespace, self._own_namespace = namespace, own_namespace
        self._group = name
        self._runs = json.dumps(list(controllers))
        self._claims = claims
        served = (each for claim in claims.loops for each in claim.namespaces)
        self._leases = Leases(self._api, {namespace, own_namespace, *served})
        self._sightings = Sightings()
        self._lease: Object | None = None
        self._pause = self._retry
        self._read_at = self._announced = self._standby_seen = -math.inf
        self._terminating_since: float | None = None
        # By UID, what the Leases of copies showed when this one won: their holders' last sign of
        # life, and their standbys'. Then the first of them to show that its holder acts.
        self._renewals: dict[str, object] = {}
        self._standbys: dict[str, str | None] = {}
        self._rival: Object | None = None

    def __str__(self) -> str:
        return describe("Lease", self._namespace, self.name)

    @property
    def strict(self) -> bool:
        """Whether all work must end at the deadline, because another process may then take over."""
        return True

    @property
    def leading(self) -> bool:
        return self.deadline is not None and clock() < self.deadline

    @property
    def overdue(self) -> bool:
        """Whether the Lease has run out for the others too."""
        return self.deadline is not None and clock() > self.deadline + self.duration - self._term

    def fence(self) -> None:
        if not self.leading and self.strict:
            raise Error(f"this replica does not hold {self}, and may not act")

    async def may_act(self) -> bool:
        """Whether a new pass may start."""
        return self.leading

    async def attempt(self) -> bool:
        """Try once to win."""
        self._pause, trouble, began = self._retry, "", clock()
        try:
            async with asyncio.timeout(self._term / 2):
                obstacle = await self._take()
        except Conflict:
            obstacle = self.obstacle or f"another replica took {self} first"
            self._pause = self._retry / 10
        except (Error, TimeoutError) as error:
            if self._goes_on(error, began):
                self.obstacle = self.trouble = ""
                return True
            obstacle = trouble = str(error) or f"no answer about {self}"
        if obstacle and obstacle != self.obstacle:
            _log.log(logging.WARNING if trouble else logging.INFO, "standing by: %s", obstacle)
        self.obstacle, self.trouble = obstacle, trouble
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
        """Renew until cancelled. Raises once the Lease may be lost, or a copy is seen to act."""
        found = asyncio.Event()

        def note(lease: Object) -> None:
            self._note(lease)
            if self._rival:
                found.set()

        async with asyncio.TaskGroup() as tasks:
            # A copy that may not list our Lease cannot wait for us, so we have to give way.
            watching = self._claims.unasked and tasks.create_task(self._leases.watch(note))
            trouble = await self._keep(found)
            if watching:
                watching.cancel()
        raise self._lost(trouble)

    async def release(self) -> None:
        """Let a standby take over at once. Call it only when nothing acts any more."""
        if self.deadline is not None:
            self.deadline = min(self.deadline, clock())
        released = False
        try:
            async with asyncio.timeout(_RELEASE_SECONDS):
                await self._give_up()
            released = True
        except (Error, TimeoutError) as error:
            if self.deadline is not None:
                why = str(error) or "no answer came"
                _log.warning("%s was not released, and will run out by itself: %s", self, why)
        finally:
            self.presence.end(released=released)

    def _lost(self, why: str) -> Error:
        return Error(f"lost {self}: {why}. Start the process again, and it will stand by")

    def _goes_on(self, error: Exception, began: float) -> bool:
        """Whether the process may act in spite of a failure to take or renew the Lease."""
        if self.deadline is None and not self._claims.unasked:
            if isinstance(error, NamespaceTerminating):
                self._terminating_since = self._terminating_since or began
            # The last holder may act for a while after its Lease was deleted.
            if self._terminating_since and clock() - self._terminating_since > self.duration:
                self._use_stand_in()
        return False

    def _use_stand_in(self) -> None:
        """The Lease's namespace may be waiting for our cleanups, and will never allow it again."""
        asked = str(self)
        self._group = f"{self._namespace}.{self._group}"[:240].rstrip(".-")
        self._namespace = (
            "default" if self._own_namespace == self._namespace else self._own_namespace
        )
        self.name = lease_name(self._group, self._shard)
        # Other replicas may pick another namespace, or find the first one back.
        self._claims = msgspec.structs.replace(self._claims, unasked=True)
        self._lease, self._pause = None, 0
        _log.warning("the namespace of %s is going or gone, so %s stands in for it", asked, self)

    def _renewed(self, sent: float) -> None:
        # From the sending: a rival starts counting no earlier than that.
        self.deadline, self._pause = sent + self._term, self._retry

    async def _keep(self, rival_found: asyncio.Event) -> str:
        """Returns why the Lease is lost."""
        trouble, warned = "the process was paused, or a handler blocked the event loop", ""
        while self.deadline is not None and (self.leading or not self.strict):
            left = self.deadline - clock()
            with suppress(TimeoutError):
                async with asyncio.timeout(min(self._pause, left if left > 0 else self._retry / 4)):
                    await rival_found.wait()
            sent, lapsed = clock(), not self.leading
            if lapsed and self.strict:
                break
            limit = min(self._term / 2, self.deadline - sent if self.strict else math.inf)
            try:
                async with asyncio.timeout(limit):
                    if lapsed or (self._claims.unasked and not self._leases.watching):
                        await self._read()
                        for lease in await self._others():
                            self._note(lease)
                    usurper = None if self._rival else await self._renew()
            except (Error, TimeoutError) as error:
                if not (self._rival or self._goes_on(error, sent)):
                    trouble = str(error) or "no answer came"
                    if trouble != warned:
                        _log.warning("cannot renew %s: %s", self, warned := trouble)
                continue
            if usurper is not None:
                self._give_way(self._lease)
            elif self.leading or not self.strict:
                self._renewed(sent)
                warned = ""
        if self._rival is None:
            return trouble
        holder = holder_of(self._rival) or "nobody"
        if self._is_ours(self._rival):
            return f"it was given to {holder}"
        return f"a copy acts under {self._rival}, held by {holder}"

    def _note(self, lease: Object) -> None:
        """Take in a state of any Lease, while this one is held."""
        ours = self._is_ours(lease)
        if not (ours or self._is_of_a_copy(lease)):
            return
        standby = lease.annotations.get(STANDBY_ANNOTATION)
        if standby != self._standbys.get(lease.uid):
            self._standbys[lease.uid], self._standby_seen = standby, clock()
        # A watch of our own Lease may be behind our writes; the next renewal meets a usurper.
        renewed = lease.spec.get("renewTime") != self._renewals.get(lease.uid)
        if renewed and not (ours and (self._holds() or holder_of(lease) == self.identity)):
            self._give_way(lease)

    def _give_way(self, lease: Object | None) -> None:
        self._rival = self._rival or lease
        self.deadline = min(self.deadline or 0, clock())

    def _is_ours(self, lease: Object) -> bool:
        return (lease.namespace, lease.name) == (self._namespace, self.name)

    def _is_of_a_copy(self, lease: Object) -> bool:
        return is_of_a_copy(lease, self._claims)

    def _holds(self) -> bool:
        return self._lease is not None and holder_of(self._lease) == self.identity

    async def _take(self) -> str:
        """What stands in the way, or nothing once the Lease is won."""
        await self._read()
        holder, left = self._sightings.see(str(self), self._lease)
        held = bool(left) and holder != self.identity
        self._waiting_for_copy |= held
        # Looked at as soon as the holder falls silent, so that all of them run out side by side.
        dissent = None if held and left > self._term else await self._dissent()
        self._waiting_for_copy = held or bool(dissent)
        if held:
            await self._announce(self._lease)
            self._pause = min(self._retry, self._sightings.see(str(self), self._lease)[1])
            return f"{self} is held by {holder}"
        if not dissent:
            sent = clock()
            if self._claims.unasked:
                self.presence.show()
            await self._write(self.identity)
            if holder not in ("", self.identity):
                presence.forget(holder)
            # Again after the write: of two who disagree, at least one then sees the other.
            if not (dissent := await self._dissent()):
                self._renewed(sent)
                return ""
        if self._holds():
            await self._write("")
        await self._announce(dissent[0])
        self._pause = self._retry * random.uniform(0.25, 0.75)
        return dissent[1]

    async def _others(self) -> Sequence[Object]:
        leases = await self._leases.list()
        seen = {None, self._namespace}.intersection(self._leases.scopes)
        # A Role written for client-go has no `list`, and no shard can start under that Role.
        if self._shard and self._shard.total > 1 and self._leases.refusal and not seen:
            return await self._api.list(LEASES, self._namespace)
        return leases

    async def _dissent(self) -> tuple[Object, str] | None:
        """A held Lease of a copy, or of another number of shards, and how to say so."""
        leases, total = await self._others(), self._shard.total if self._shard else 1
        now, dissent = self._api.transport.server_now(), None
        for lease in leases:
            shards = shards_of(self._group, lease) if lease.namespace == self._namespace else None
            if shards not in (None, total):
                how = f"with {shards} shards and not {total}"
            elif self._is_ours(lease) or self._is_of_a_copy(lease):
                how = "which runs the same controller"
            else:
                continue
            self._renewals[lease.uid] = lease.spec.get("renewTime")
            self._standbys[lease.uid] = lease.annotations.get(STANDBY_ANNOTATION)
            if not self._is_ours(lease):
                holder, left = self._sightings.see(str(lease), lease)
                # One that a crash left behind long ago would otherwise delay every start.
                if left and (overdue(lease, now) < self.long_ago or presence.is_acting(holder)):
                    dissent = lease, f"{lease} is held by {holder}, {how}"
        return dissent

    async def _announce(self, held: Object | None) -> None:
        """Tell a holder that would outlast its Lease, if it were alone, that it is not."""
        theirs = held and claims_on(held)
        if theirs and theirs.unasked and clock() - self._announced > self.duration:
            with suppress(Error):
                await self._write(None)
                self._announced = clock()

    async def _renew(self) -> str | None:
        """None once it is renewed; otherwise whoever holds it now."""
        try:
            await self._write(self.identity)
        except (Conflict, NotFound):
            await self._read()
            if self._lease:
                self._note(self._lease)
            if self._lease and not self._holds():
                return holder_of(self._lease)
            await self._write(self.identity)
        return None

    async def _give_up(self) -> None:
        while True:
            # A renewal that was cancelled may still have landed.
            await self._read()
            if not self._holds():
                return
            with suppress(Conflict):
                await self._write("")
                _log.info("released %s", self)
                return

    async def _read(self) -> None:
        self._lease = await self._api.find(LEASES, self._namespace, self.name)
        self._read_at = clock()

    async def _write(self, holder: str | None) -> None:
        """Replace the state last read, and no other. With None, only say that we stand by."""
        old = self._lease
        body: dict[str, Any] = old.to_dict() if old else {"metadata": {"name": self.name}}
        annotations = body["metadata"].setdefault("annotations", {})
        spec = body.setdefault("spec", {})
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        api = self._api
        if holder is not None or not spec.get("holderIdentity"):
            annotations[RUNS_ANNOTATION] = self._runs
            annotations[CLAIMS_ANNOTATION] = msgspec.json.encode(self._claims).decode()
        if holder is None:
            annotations[STANDBY_ANNOTATION] = f"{self.identity} {now}"
            # The server's stamp on the holder's fields must not move.
            api = replace(api, field_manager="finis-standby")
        else:
            if holder and holder != spec.get("holderIdentity"):
                transitions = spec.get("leaseTransitions", 0) + 1 if old else 0
                spec.update(acquireTime=now, leaseTransitions=transitions)
            seconds = self.duration if holder else 1
            spec.update(holderIdentity=holder, leaseDurationSeconds=seconds, renewTime=now)
        if old:
            self._lease = await api.replace(LEASES, self._namespace, self.name, body)
        else:
            self._lease = await api.create(LEASES, self._namespace, body)

    async def _watch(self, changed: asyncio.Event) -> None:
        """Makes a hand-over prompt. Without the right to watch, the next try notices it."""
        named = f"metadata.name={self.name}"
        stream = follow(self._api, LEASES, self._namespace, field_selector=named)
        with suppress(Error):
            async with aclosing(stream):
                async for _ in stream:
                    changed.set()

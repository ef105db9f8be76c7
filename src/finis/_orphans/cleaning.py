"""Running orphans' cleanups in this process, beside a controller that may be running."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta

from msgspec import structs

from finis._base.errors import Blocked, Error, Wait
from finis._base.objects import Object
from finis._client.client import Client
from finis._controller.rules.conditions import reason_of
from finis._kube.lookup import look_up, may_list_everywhere
from finis._loop.context import LoopContext
from finis._loop.key import Key
from finis._loop.loop import Loop
from finis._loop.record.entries import Entry, entry_for
from finis._loop.record.search import Orphan, kind_in
from finis._loop.record.secrets import Record
from finis._loop.runtime import Settings
from finis._orphans.orphans import Program, forget
from finis._run.process import operate

_CLAIM = timedelta(seconds=60)
_RENEW_SECONDS = 15
_MOST_FAILURES = 5


@dataclass
class Outcome:
    cleaned: list[Entry] = field(default_factory=list)
    # Each with why. No cleanup ran for one that is refused.
    refused: list[tuple[Entry, str]] = field(default_factory=list)
    failed: list[tuple[Entry, str]] = field(default_factory=list)


async def refusals(kube: Client, orphans: Sequence[Orphan]) -> dict[str, str]:
    """By UID, why a cleanup must not run: it could destroy what a namesake now stands for."""
    names = {orphan.entry.uid: orphan.entry.ref._replace(uid=None) for orphan in orphans}
    living = await look_up(kube._api, set(names.values()))
    return {
        uid: "an object of that name exists, and the cleanup could destroy what is now its own"
        for uid, name in names.items()
        if (now := living.get(name)) and not (now.uid == uid and now.deleting)
    }


async def clean_up(
    kube: Client,
    program: Program,
    orphans: Sequence[Orphan],
    outcome: Outcome,
    namespace: str | None,
    timeout: float | None,
) -> None:
    """Run the cleanups, and drop each orphan whose own is done. `outcome` fills as that goes on."""
    groups: dict[tuple[Record, str], list[Entry]] = {}
    for entry, record in orphans:
        groups.setdefault((record, entry.loop), []).append(entry)
    deadline = timeout and asyncio.get_running_loop().time() + timeout
    for (record, name), entries in groups.items():
        try:
            loop = await program.loop(kube, name)
        except Error as error:
            outcome.refused += [(entry, str(error)) for entry in entries]
            continue
        await _Cleaner(kube, loop, record, outcome).run(entries, namespace, deadline)


@dataclass(eq=False)
class _Job:
    entry: Entry
    why: str = "its cleanup has not begun"
    failures: int = 0


class _Cleaner:
    def __init__(self, kube: Client, loop: Loop, record: Record, outcome: Outcome) -> None:
        self._kube, self._loop, self._record, self._outcome = kube, loop, record, outcome
        self._jobs: dict[Key, list[_Job]] = {}
        self._ctx: LoopContext | None = None
        self._finished = asyncio.Event()

    async def run(self, entries: list[Entry], namespace: str | None, until: float | None) -> None:
        try:
            await self._claim(entries)
            if self._jobs:
                await self._serve(namespace, until)
        finally:
            waiting = self._ctx._runner.unready() if self._ctx else []
            for job in [job for jobs in self._jobs.values() for job in jobs]:
                self._end(job, self._outcome.failed, waiting[0] if waiting else job.why)
            # A claim that stays runs out by itself.
            with suppress(Error):
                await self._record.save(*self._record.unsaved)

    async def _claim(self, entries: list[Entry]) -> None:
        """Claim first and look for a namesake then. A controller does so the other way round."""
        # The question of consent may have stood for long.
        await self._record.load(again=True)
        now, refused = self._kube._api.transport.server_now(), self._outcome.refused
        for entry in entries:
            stored, kind = self._record.get(entry.id), kind_in(entry, self._loop)
            if not (stored or self._record.get(entry.id._replace(orphan=False))):
                refused.append((entry, "it has been cleaned up or forgotten meanwhile"))
            elif stored and stored.claimed_until and stored.claimed_until > now:
                refused.append((entry, "another `finis orphans` is cleaning it up"))
            elif kind not in self._loop.kinds:
                refused.append((entry, f"it was recorded as a {kind}, which is no longer handled"))
            else:
                key = Key(kind, entry.namespace, entry.name)
                self._jobs.setdefault(key, []).append(_Job(stored or entry))
        jobs = [job for jobs in self._jobs.values() for job in jobs]
        await self._renew()
        for job in jobs:
            # From now on it is no controller's to clean up.
            self._record.drop(job.entry.id._replace(orphan=False))
        await self._record.save(*self._record.unsaved)
        reasons = await refusals(self._kube, [Orphan(job.entry, self._record) for job in jobs])
        for job in jobs:
            if reason := reasons.get(job.entry.uid):
                self._end(job, refused, reason)

    async def _renew(self) -> None:
        until = self._kube._api.transport.server_now() + _CLAIM
        for jobs in self._jobs.values():
            for job in jobs:
                self._record.put(structs.replace(job.entry, claimed_until=until))
        await self._record.save(*self._record.unsaved)

    async def _serve(self, namespace: str | None, until: float | None) -> None:
        # Without `cleanup` it keeps no record of its own, and without `handle` it touches no
        # living object.
        loop = replace(
            self._loop, handle=self._handle, lifespan=self._lifespan, cleanup=None, sources=()
        )
        kinds = (*loop.kinds, *(watch.kind for watch in loop.watches))
        if namespace and await may_list_everywhere(self._kube._api, kinds):
            # -n chooses the orphans. Their children and credentials may be anywhere.
            namespace = None
        settings = Settings((namespace,) if namespace else (), home=self._record.namespace)
        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(operate(self._kube, [loop], settings, None))
            with suppress(TimeoutError):
                async with asyncio.timeout_at(until):
                    while not await _happens(self._finished, _RENEW_SECONDS):
                        await self._renew()
            serving.cancel()

    @asynccontextmanager
    async def _lifespan(self, ctx: LoopContext) -> AsyncIterator[None]:
        self._ctx, ctx._recorder = ctx, self._progress
        async with self._loop.lifespan(ctx) if self._loop.lifespan else nullcontext():
            for key in self._jobs:
                ctx.enqueue(key)
            yield

    async def _progress(self, obj: Object) -> None:
        """What the cleanup has pinned or finished must outlast this attempt."""
        for job in self._jobs.get(Key.of(obj), ()):
            body = entry_for(job.entry.loop, "orphan", obj, ()).body
            if job.entry.uid == obj.uid and body != job.entry.body:
                job.entry = structs.replace(job.entry, body=body)
                await self._renew()

    async def _handle(self, key: Key, ctx: LoopContext) -> float | None:
        assert self._loop.cleanup
        while jobs := self._jobs.get(key):
            job = jobs[0]
            job.why = "time ran out"
            try:
                after = await self._loop.cleanup.run(job.entry.object(key.kind), ctx)
            except Wait as wait:
                job.why = f"time ran out: {wait}"
                raise
            except Exception as error:
                job.failures += 1
                said = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
                job.why = f"its cleanup failed: {said}"
                if job.failures < _MOST_FAILURES and not isinstance(error, Blocked):
                    raise
                self._end(job, self._outcome.failed, job.why)
                continue
            if after is None:
                # Out of the jobs first, or a renewal would put it back.
                self._remove(job)
                try:
                    await forget([Orphan(job.entry, self._record)])
                    self._outcome.cleaned.append(job.entry)
                except Error as error:
                    said = f"it is cleaned up, but still on record: {error}"
                    self._outcome.failed.append((job.entry, said))
                continue
            if reason := reason_of(job.entry.object(key.kind), self._loop.name):
                job.why = f"its cleanup has not finished: {': '.join(reason)}"
            if not (reason and reason[0] == "Blocked"):
                return after
            self._end(job, self._outcome.failed, job.why)
        if not self._jobs:
            # Passes that are still storing their outcome get the moment that any stop gives them.
            self._finished.set()
        return None

    def _end(self, job: _Job, into: list[tuple[Entry, str]], why: str) -> None:
        self._remove(job)
        into.append((job.entry, why))
        self._record.put(structs.replace(job.entry, claimed_until=None))

    def _remove(self, job: _Job) -> None:
        key = Key(kind_in(job.entry, self._loop), job.entry.namespace, job.entry.name)
        self._jobs[key].remove(job)
        if not self._jobs[key]:
            del self._jobs[key]


async def _happens(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()

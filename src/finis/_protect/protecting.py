"""`finis protect`: store the protections, and return once the API server enforces them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from finis import names
from finis._base.errors import Conflict, Error, InputError, NotFound, Refused
from finis._base.objects import Object, Ref
from finis._base.text import printable
from finis._diagnosis.fetch import settle
from finis._graph import inquiry
from finis._graph.protection import POLICY, Protection, key
from finis._kube.api import Api
from finis._kube.concurrency import each
from finis._protect import store
from finis._protect.lifting import lift
from finis._protect.probe import PATIENCE_SECONDS, RELOAD_SECONDS, is_refused
from finis._protect.result import ProtectionChange
from finis._protect.rules import placing, policy
from finis._protect.rules.cover import Cover, Obstacle, cover

# The server drops a message of more than 5 KiB, and each guarded object repeats the reason.
_LONGEST_REASON = 1000
_SHOWN = 3


async def protect(
    api: Api, refs: Sequence[Ref], reason: str, *, install: bool, dry_run: bool
) -> ProtectionChange:
    check_reason(reason)
    run = _Run(api, refs, reason, install)
    state, covers = await run.look()
    stored = state.protections
    fault = policy.fault(state.policy, stored.bindings.values())
    entries = [found.entry for found in covers]
    if entries and not dry_run:
        entries = await run.finish(state, covers)
    warnings = [*(warning for found in covers for warning in found.warnings), *run.warnings()]
    return ProtectionChange(
        tuple(entry for entry in entries if stored.by_key.get(key(entry.object)) != entry),
        tuple(entry for entry in entries if stored.by_key.get(key(entry.object)) == entry),
        "installed" if fault and entries else "unchanged",
        tuple(warnings),
        dry_run,
    )


def check_reason(reason: str) -> None:
    """Raises `InputError` unless it can stand in the API server's refusal."""
    if not isinstance(reason, str) or not reason.strip():
        raise InputError("the reason is empty; say why the object must stay")
    try:
        reason.encode()
    except UnicodeEncodeError:
        raise InputError("the reason is not UTF-8") from None
    if (size := len(printable(reason).encode())) > _LONGEST_REASON:
        raise InputError(f"the reason takes {size:,} bytes; at most {_LONGEST_REASON:,} fit")


class _Run:
    """Rounds of reading, writing and asking, until a round finds all stored and enforced."""

    def __init__(self, api: Api, refs: Sequence[Ref], reason: str, install: bool) -> None:
        self._api = api
        self._refs = refs
        self._reason = reason
        self._install = install
        self._added: set[str] = set()
        self._stored_once = False
        self._written_at = time.monotonic()
        self._is_new = False
        self._answers: dict[Ref, bool | None] = {}

    async def look(self) -> tuple[store.State, list[Cover]]:
        # The bindings first. What replaces an entry was then read later than that entry was
        # written, so a slow command cannot drop an owner that a quicker one has guarded.
        state = await store.read(self._api)

        def decide(evidence: inquiry.Evidence) -> list[Cover | Obstacle]:
            return inquiry.each(
                lambda ref: cover(inquiry.Inquiry(evidence), ref, self._reason), self._refs
            )

        found = await settle(self._api, decide)
        if obstacles := [one for one in found if isinstance(one, Obstacle)]:
            await self._give_up(obstacles)
        return state, [one for one in found if isinstance(one, Cover)]

    async def finish(self, state: store.State, covers: list[Cover]) -> list[Protection]:
        async for _ in store.rounds():
            entries = [found.entry for found in covers]
            if self._stored_once:
                # Of two commands that give different reasons at once, one has to yield.
                known = state.protections.by_key
                entries = [replace(e, reason=known.get(key(e.object), e).reason) for e in entries]
            objects = {obj.ref: obj for found in covers for obj in found.objects}
            with suppress(Conflict, NotFound):
                wrote = await self._write(state, entries)
                # Owners can change, and a delete can begin, until the policy is in force. So the
                # last round is one that begins after that, and finds nothing to do.
                if not wrote and objects.keys() <= self._answers.keys():
                    await self._drop_earlier_copies(state, entries)
                    break
                await self._ask([obj for ref, obj in objects.items() if ref not in self._answers])
            state, covers = await self.look()
        return entries

    def warnings(self) -> list[str]:
        unanswered = {key(ref) for ref, answer in self._answers.items() if answer is None}
        unsure = [ref for ref in self._refs if key(ref) in unanswered]
        text = "no dry run could confirm that {} is protected: something else refused it first"
        return [text.format(ref) for ref in unsure[:_SHOWN]]

    async def _write(self, state: store.State, entries: Sequence[Protection]) -> bool:
        installed, stored = state
        before = [installed, *stored.bindings.values()]
        if fault := policy.fault(installed, stored.bindings.values()):
            if not self._install:
                raise Refused(
                    f"nothing was protected: {fault}. It checks every delete in the cluster, so "
                    "installing it needs consent: --yes, or install=True"
                )
            manifest = policy.policy(stored.bindings.values(), installed)
            installed = await store.write(self._api, manifest, installed)
        self._added |= {key(entry.object) for entry in entries} - stored.by_key.keys()
        wanted = placing.with_entries(stored.entries, entries)
        self._is_new |= bool(fault) or len(wanted) > len(stored.bindings)
        bindings = await store.write_entries(self._api, stored, wanted)
        self._stored_once = True
        installed = await store.write(self._api, policy.policy(bindings, installed), installed)
        if before == [installed, *bindings]:
            return False
        self._written_at = time.monotonic()
        self._answers.clear()
        return True

    async def _ask(self, objects: Sequence[Object]) -> None:
        if self._is_new:
            # This connection reaches one API server, and others may load a new binding later.
            await asyncio.sleep(RELOAD_SECONDS)
            self._is_new = False
        answers = await each(objects, lambda obj: is_refused(self._api, obj), workers=8)
        pairs = list(zip(objects, answers, strict=True))
        self._answers.update((obj.ref, answer) for obj, answer in pairs if answer is not False)
        waited = time.monotonic() - self._written_at
        if None in answers:
            await asyncio.sleep(RELOAD_SECONDS - waited)
        if False in answers and waited > PATIENCE_SECONDS:
            raise Error(
                f"{objects[answers.index(False)]} is NOT protected: the API server would still "
                f"delete it, though the {POLICY.kind} {names.PROTECT_POLICY} is installed. "
                f"Is its {POLICY.kind} admission plugin turned off?"
            )

    async def _drop_earlier_copies(self, state: store.State, entries: list[Protection]) -> None:
        stored = state.protections
        wanted = placing.without_earlier_copies(stored.entries, {key(e.object) for e in entries})
        if wanted != stored.entries:
            # The dry runs may have been answered by the very copies that are about to go.
            await asyncio.sleep(RELOAD_SECONDS)
            await store.write_entries(self._api, stored, wanted)

    async def _give_up(self, obstacles: Sequence[Obstacle]) -> NoReturn:
        untouched = not (self._stored_once or self._added)
        if untouched and len(obstacles) == 1:
            raise obstacles[0].error
        lines = [str(obstacle.error) for obstacle in obstacles[:_SHOWN]]
        lines += [f"and {len(obstacles) - _SHOWN:,} more"] * (len(obstacles) > _SHOWN)
        if untouched:
            refused = all(isinstance(obstacle.error, Refused) for obstacle in obstacles)
            raise (Refused if refused else Error)("\n".join(lines))
        # A delete has overtaken this command. The entry would only catch a namesake unawares.
        await lift(self._api, {key(o.object) for o in obstacles if o.lost} & self._added)
        lines.append("That happened while the command ran: `finis protect --list` has what stays.")
        raise Error("\n".join(lines))

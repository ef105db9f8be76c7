"""`finis unprotect`: lift protections, or remove the policy with all of them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Literal

from finis._base.errors import ApiError, Conflict, Error, NotFound, Refused
from finis._base.objects import Object, Ref
from finis._base.text import some_of
from finis._graph.protection import Protection, Protections, entries_of, key
from finis._kube.api import Api
from finis._kube.finalizers import until_settled
from finis._kube.lookup import look_up
from finis._protect import store
from finis._protect.probe import RELOAD_SECONDS, is_refused
from finis._protect.result import ProtectionChange
from finis._protect.rules import placing, policy


async def unprotect(api: Api, refs: Sequence[Ref], *, dry_run: bool) -> ProtectionChange:
    keys = {key(ref) for ref in refs}
    stored = (await store.read(api)).protections if dry_run else await lift(api, keys)
    lifted = [stored.by_key[key(ref)] for ref in refs if key(ref) in stored.by_key]
    free, warnings = [], []
    for ref in refs:
        others = [e.object for e in stored.against(ref) if key(e.object) not in keys]
        if others:
            warnings.append(f"{ref} stays guarded: it would take along {some_of(others, 3)}")
        elif key(ref) in stored.by_key:
            free.append(ref)
        else:
            warnings.append(f"{ref} is not protected")
    if not dry_run:
        await _until_free(api, free)
    return ProtectionChange(tuple(lifted), warnings=tuple(warnings), dry_run=dry_run)


async def lift(api: Api, keys: Collection[str]) -> Protections:
    """Remove these entries. Returns what was stored before."""
    before = stored = (await store.read(api)).protections
    async for _ in store.rounds():
        with suppress(Conflict, NotFound):
            for n, entries in placing.without(stored.entries, keys).items():
                if entries != stored.entries[n]:
                    old = stored.bindings[n]
                    await store.write(api, policy.binding(n, entries.values(), old), old)
            break
        stored = (await store.read(api)).protections
    return before


async def uninstall(
    api: Api, *, dry_run: bool, shown: Collection[Protection] | None = None
) -> ProtectionChange:
    """With `shown`, it raises `Refused` rather than lift a protection that is not among them."""
    installed, bindings = await store.read_objects(api)
    entries: dict[str, Protection] = {}
    warnings = []
    for binding in bindings:
        try:
            entries.update((key(entry.object), entry) for entry in entries_of(binding))
        except Error:
            warnings.append(f"the protections in {binding} cannot be read, and go with it")
    if shown is not None and (new := entries.keys() - {key(entry.object) for entry in shown}):
        raise Refused(f"nothing was changed: {entries[min(new)].object} has just been protected")
    # The policy goes last, so that whatever a killed command leaves listed is still in force.
    objects = [*bindings, *filter(None, [installed])]
    if not dry_run:
        for obj in objects:
            await _delete(api, obj)
        await _until_free(api, [entry.object for entry in entries.values()])
    became: Literal["removed", "unchanged"] = "removed" if objects else "unchanged"
    return ProtectionChange(tuple(entries.values()), (), became, tuple(warnings), dry_run)


async def _delete(api: Api, obj: Object) -> None:
    async def attempt(current: Object) -> Object | None:
        # The controller manager writes a policy's status, which is no reason to stop.
        if current.annotations != obj.annotations:
            raise Error(
                f"{obj} stays, since it has just been changed, as by `finis protect`; "
                "see `finis protect --list`, and run this again"
            )
        return await api.delete(await api.resource(obj.kind), current)

    await until_settled(api, obj, attempt)


async def _until_free(api: Api, refs: Sequence[Ref]) -> None:
    """The API server learns of a write through a watch, so a delete could still be refused."""
    # Briefly: another command may have protected the object again.
    deadline = time.monotonic() + 4 * RELOAD_SECONDS
    with suppress(ApiError):
        for obj in (await look_up(api, [ref._replace(uid=None) for ref in refs[-1:]])).values():
            while await is_refused(api, obj) and time.monotonic() < deadline:
                await asyncio.sleep(0.05)

"""Reading and writing the policy and its bindings. Every write is conditional on what was read."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from finis import names
from finis._base.backoff import backoff
from finis._base.errors import Error, NotServed, Refused
from finis._base.kind import kind_of
from finis._base.objects import Object
from finis._graph.protection import BINDING, POLICY, Protections, number
from finis._kube.api import Api
from finis._protect.rules import policy
from finis._protect.rules.placing import Entries

_ROUNDS = 200


class State(NamedTuple):
    policy: Object | None
    protections: Protections


async def read_objects(api: Api) -> tuple[Object | None, list[Object]]:
    """The policy and its bindings. Raises `Refused` for a server that has no such kinds."""
    try:
        policies, bindings = await api.resource(POLICY), await api.resource(BINDING)
    except NotServed:
        raise Refused(
            f"this cluster cannot protect objects: it does not serve {POLICY}, "
            "which takes Kubernetes 1.30 or later"
        ) from None
    # The policy first: a binding made after this read changes it, which an uninstall relies on.
    installed = await api.find(policies, None, names.PROTECT_POLICY)
    return installed, [b for b in await api.list(bindings, None) if number(b) is not None]


async def read(api: Api) -> State:
    installed, bindings = await read_objects(api)
    return State(installed, Protections(bindings))


async def write(api: Api, manifest: dict[str, Any], old: Object | None) -> Object:
    """Raises `Conflict` or `NotFound` if another command got there first."""
    if old and policy.is_stored(manifest, old):
        return old
    resource = await api.resource(kind_of(manifest))
    if old is None:
        return await api.create(resource, None, manifest)
    return await api.replace(resource, None, old.name, manifest)


async def write_entries(api: Api, stored: Protections, wanted: Entries) -> list[Object]:
    """Make the bindings hold `wanted`, the earliest first. Returns them as they are then."""
    bindings = []
    for n, entries in wanted.items():
        old = stored.bindings.get(n)
        bindings.append(await write(api, policy.binding(n, entries.values(), old), old))
    return bindings


async def rounds() -> AsyncIterator[None]:
    """Turns for a loop that reads, writes, and starts again when it has lost a race."""
    for turn in range(_ROUNDS):
        if turn > 1:
            await asyncio.sleep(backoff(turn - 1, first=0.05, most=0.5))
        yield
    raise Error(
        f"something keeps changing the {POLICY.kind} {names.PROTECT_POLICY} or its bindings; "
        "run the command again"
    )

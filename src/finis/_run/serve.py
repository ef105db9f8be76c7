"""Running controllers inside a program's event loop."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import Literal, TypeAlias, TypeGuard

from finis._base.errors import Error, InputError
from finis._client.client import Client
from finis._client.connect import connect
from finis._controller.controller import Controller
from finis._controller.engine import Engine
from finis._loop.claims import Claim, Claims, claim_of
from finis._loop.election import Election
from finis._loop.fingerprint import digest, fingerprint
from finis._loop.loop import Loop
from finis._loop.runtime import Settings
from finis._loop.unasked import Displaced, UnaskedElection
from finis._run.addresses import (
    as_name,
    check_lease_duration,
    parse_lease,
    parse_listen,
    parse_namespaces,
    parse_shard,
)
from finis._run.process import operate

_log = logging.getLogger("finis")

Runnable: TypeAlias = Controller | Loop


def is_runnable(value: object) -> TypeGuard[Runnable]:
    return isinstance(value, Controller | Loop)


def loops_of(controllers: Sequence[Runnable]) -> list[Loop]:
    if not controllers:
        raise InputError("there is nothing to run: pass at least one Controller or Loop")
    loops: list[Loop] = []
    for controller in controllers:
        if not is_runnable(controller):
            raise InputError(f"a {type(controller).__name__} is not a Controller or a Loop")
        loops += [controller] if isinstance(controller, Loop) else Engine(controller).loops()
    return loops


async def serve(
    *controllers: Runnable,
    kube: Client | None = None,
    kubeconfig: str | os.PathLike[str] | None = None,
    context: str | None = None,
    namespace: str | Sequence[str] | None = None,
    workers: int = 16,
    lease: str | Literal[False] | None = None,
    lease_duration: float = 15,
    shard: str | None = None,
    listen: str | Sequence[str] | None = None,
) -> None:
    """Run controllers and loops until cancelled, for every namespace or those of `namespace`.

    It connects as `finis.connect` does, unless it is given `kube`. On cancellation, running passes
    get a moment to end; those that do not are cancelled, and keep their finalizers.

    It stands by while a copy of these controllers acts, unless `lease` is False. The other options
    are those of `finis run`. With a named `lease`, or `shard`, it raises `finis.Error` once the
    Lease may be lost. It ends the whole process if a handler still runs when a copy may take over.
    """
    loops = loops_of(controllers)
    part = None if shard is None else parse_shard(shard)
    addresses = [listen] if isinstance(listen, str) else listen or ()
    namespaces = parse_namespaces(namespace)
    settings = Settings(namespaces, workers, part, [parse_listen(each) for each in addresses])
    names = [controller.name for controller in controllers]
    if part and lease is False:
        raise InputError("a shard needs its Lease, to know that no other shard has its objects")
    if part and lease is None:
        lease = as_name(names[0])
    named = None if lease is None or lease is False else parse_lease(lease)
    duration = check_lease_duration(lease_duration)
    async with AsyncExitStack() as stack:
        kube = kube or await stack.enter_async_context(connect(kubeconfig, context=context))
        home = (named[0] or kube.namespace) if named else home_of(kube, namespaces)
        settings = replace(settings, home=home, lease=f"{home}/{named[1]}" if named else None)
        if lease is False:
            return await operate(kube, loops, settings, None)
        claimed = await claims_of(kube, controllers, loops, namespaces)
        while True:
            election = (Election if named else UnaskedElection)(
                kube._api,
                home,
                named[1] if named else f"{as_name(names[0])}-{digest(repr(claimed))}",
                duration=duration,
                controllers=names,
                claims=Claims(claimed, unasked=not named, shard=part),
                own_namespace=kube.namespace,
            )
            try:
                return await operate(kube, loops, settings, election)
            except Displaced as why:
                # A task group raises its task's error in place of a cancellation that came with it.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError from None
                _log.warning("%s", why)
                loops = loops_of(controllers)


def home_of(kube: Client, namespaces: Sequence[str]) -> str:
    """Where a process that was given no Lease keeps what is its own."""
    return namespaces[0] if namespaces and kube.namespace not in namespaces else kube.namespace


async def claims_of(
    kube: Client, controllers: Sequence[Runnable], loops: Sequence[Loop], served: tuple[str, ...]
) -> tuple[Claim, ...]:
    claims = []
    for controller in controllers:
        loop = next(loop for loop in loops if loop.name == controller.name)
        namespaces = served
        if isinstance(controller, Controller):
            loop = replace(loop, identity=fingerprint(controller.when))
            # A cluster-scoped kind's objects are the same whichever namespaces are served.
            with suppress(Error):
                if served and not (await kube.resource(controller.kind)).namespaced:
                    namespaces = ()
        claims.append(claim_of(loop, namespaces))
    return tuple(claims)

"""Running controllers inside a program's event loop."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import TypeAlias, TypeGuard

from finis._base.errors import InputError
from finis._client.client import Client
from finis._client.connect import connect
from finis._controller.controller import Controller
from finis._controller.engine import Engine
from finis._loop.election import Election
from finis._loop.loop import Loop
from finis._loop.runtime import Settings
from finis._run.addresses import (
    as_name,
    check_lease_duration,
    parse_lease,
    parse_listen,
    parse_namespaces,
    parse_shard,
)
from finis._run.process import operate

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
    lease: str | None = None,
    lease_duration: float = 15,
    shard: str | None = None,
    listen: str | Sequence[str] | None = None,
) -> None:
    """Run controllers and loops until cancelled, for every namespace or those of `namespace`.

    It connects as `finis.connect` does, unless it is given `kube`. On cancellation, running passes
    get a moment to end; those that do not are cancelled, and keep their finalizers.

    The other options are those of `finis run`. With `lease` or `shard` it raises `finis.Error` once
    the Lease may be lost, and ends the whole process if a handler is still running then.
    """
    loops = loops_of(controllers)
    part = None if shard is None else parse_shard(shard)
    addresses = [listen] if isinstance(listen, str) else listen or ()
    settings = Settings(
        parse_namespaces(namespace), workers, part, [parse_listen(each) for each in addresses]
    )
    names = [controller.name for controller in controllers]
    if part and lease is None:
        lease = as_name(names[0])
    named = None if lease is None else parse_lease(lease)
    duration = check_lease_duration(lease_duration)
    async with AsyncExitStack() as stack:
        kube = kube or await stack.enter_async_context(connect(kubeconfig, context=context))
        own = settings.namespaces[0] if len(settings.namespaces) == 1 else kube.namespace
        home = (named[0] or kube.namespace) if named else own
        settings = replace(settings, home=home, lease=f"{home}/{named[1]}" if named else None)
        election = named and Election(
            kube._api, home, named[1], shard=part, duration=duration, controllers=names
        )
        await operate(kube, loops, settings, election)

"""Whether a controller still runs, by its Lease."""

from __future__ import annotations

import json
from collections.abc import Collection

from finis._base.errors import Forbidden, InputError, Refused
from finis._base.objects import Object
from finis._kube.api import Api
from finis._loop.lease import LEASES, holder_of, overdue, shards_of
from finis._loop.presence import is_acting
from finis._run.addresses import parse_lease
from finis.names import RUNS_ANNOTATION


async def require_stopped(api: Api, controllers: Collection[str], lease: str | None) -> None:
    """Raises `Refused` if one of them runs, and `InputError` if there is no telling."""
    try:
        held = await holders(api, controllers, lease)
    except Forbidden as error:
        raise InputError(
            f"cannot tell whether the controller still runs: {error}\n"
            "--lease NS/NAME looks in that namespace alone"
        ) from None
    if held:
        said = "the controller still runs, and would put its finalizers back: stop it first"
        raise Refused("\n".join((said, *held)))


async def holders(api: Api, controllers: Collection[str], lease: str | None = None) -> list[str]:
    """A sentence for each held Lease whose holder runs one of these, or that is named `lease`."""
    namespace, name = parse_lease(lease) if lease else (None, "")
    try:
        leases = await api.list(LEASES, None)
    except Forbidden:
        if namespace is None:
            raise
        leases = await api.list(LEASES, namespace)
    now = api.transport.server_now()

    def concerns(found: Object) -> bool:
        runs = found.annotations.get(RUNS_ANNOTATION, "")
        named = name and namespace in (None, found.namespace) and shards_of(name, found)
        return bool(named) or any(json.dumps(each) in runs for each in controllers)

    def is_live(found: Object) -> bool:
        acting = is_acting(holder_of(found))
        # The server's stamps and its Date header are whole seconds.
        return overdue(found, now) < 1 if acting is None else acting

    live = [x for x in leases if concerns(x) and holder_of(x) and is_live(x)]
    return [f"{found} is held by {holder_of(found)}" for found in live]

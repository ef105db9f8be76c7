"""Whether a controller still runs, by its Lease, and keeping it from starting meanwhile."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress

from finis._base.errors import Error, Forbidden, InputError, Refused
from finis._base.objects import Object
from finis._base.selectors import Selector
from finis._kube.api import Api
from finis._loop.claims import Claim, Claims, claims_on
from finis._loop.copies import runs_one_of
from finis._loop.fingerprint import digest
from finis._loop.lease import LEASES, holder_of, overdue, shards_of
from finis._loop.presence import is_acting
from finis._loop.unasked import Displaced, UnaskedElection
from finis._run.addresses import as_name, parse_lease

_RUNS = "the controller still runs, and would put its finalizers back: stop it first"


async def require_stopped(
    api: Api, claims: Sequence[Claim], lease: str | None, objects: Collection[Object]
) -> None:
    """Raises `Refused` if one of them runs, and `InputError` if there is no telling."""
    try:
        held = await holders(api, claims, lease, objects)
    except Forbidden as error:
        raise InputError(
            f"cannot tell whether the controller still runs: {error}\n"
            "--lease NS/NAME looks in that namespace alone"
        ) from None
    if held:
        raise Refused("\n".join((_RUNS, *held)))


async def holders(
    api: Api, claims: Sequence[Claim], lease: str | None = None, objects: Collection[Object] = ()
) -> list[str]:
    """A sentence for each held Lease whose holder may act on `objects`, or that `lease` names."""
    namespace, name = parse_lease(lease) if lease else (None, "")
    try:
        leases = await api.list(LEASES, None)
    except Forbidden:
        if namespace is None:
            raise
        leases = await api.list(LEASES, namespace)
    now = api.transport.server_now()

    def concerns(found: Object) -> bool:
        if name and namespace in (None, found.namespace) and shards_of(name, found):
            return True
        if theirs := claims_on(found):
            return any(
                ours.meets(other) and not is_split(ours.when, other.when, objects)
                for ours in claims
                for other in theirs.loops
            )
        return runs_one_of(found, [claim.name for claim in claims])

    def is_live(found: Object) -> bool:
        acting = is_acting(holder_of(found))
        # The server's stamps and its Date header are whole seconds.
        return overdue(found, now) < 1 if acting is None else acting

    live = [x for x in leases if concerns(x) and holder_of(x) and is_live(x)]
    return [f"{found} is held by {holder_of(found)}" for found in live]


def is_split(ours: str, theirs: str, objects: Collection[Object]) -> bool:
    """Whether another `when` is a second installation's, and not an older one of this one."""
    if ours == theirs or not (ours and theirs):
        return False
    if ours.startswith("(") or theirs.startswith("("):
        # One predicate with other settings.
        return ours.partition(":")[0] == theirs.partition(":")[0]
    with suppress(InputError):
        return not any(Selector(theirs).matches(obj.labels) for obj in objects)
    return False


class _Guard(UnaskedElection):
    # `require_stopped` has judged them by the server's clock, and nobody wants to wait twice.
    long_ago = 1

    async def remove(self) -> None:
        with suppress(Error):
            if self._lease and not holder_of(self._lease):
                await self._api.delete(LEASES, self._lease)


@asynccontextmanager
async def kept_stopped(api: Api, claims: Sequence[Claim], home: str) -> AsyncIterator[None]:
    """Hold a Lease, so that a copy which starts now stands by. If one acts even so, raise."""
    guard = _Guard(
        api,
        home,
        f"{as_name(claims[0].name)}-retire-{digest(repr(claims))}",
        duration=15,
        controllers=[claim.name for claim in claims],
        claims=Claims(tuple(claims), unasked=True),
        own_namespace=home,
    )
    try:
        while not await guard.attempt():
            if not guard.trouble:
                raise Refused(f"{_RUNS}\n{guard.obstacle}")
            await asyncio.sleep(1)
        async with asyncio.TaskGroup() as tasks:
            keeping = tasks.create_task(guard.keep())
            yield
            keeping.cancel()
    except BaseExceptionGroup as group:
        cause = group.exceptions[0]
        if isinstance(cause, Displaced):
            raise Error(f"stopped, since the controller has started again: {cause}") from None
        raise cause from cause.__cause__
    finally:
        await guard.release()
        await guard.remove()

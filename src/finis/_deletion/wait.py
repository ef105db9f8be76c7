"""Delete one object, and wait until it is gone."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import get_args

from finis._base.errors import Error, InputError
from finis._base.kind import Kind
from finis._base.objects import Object, Ref, view
from finis._base.text import printable
from finis._deletion.errors import Stuck
from finis._deletion.leftovers import explain_leftovers, waits_for
from finis._deletion.plan import Plan, make_plan
from finis._deletion.rules.cascade import Cascade
from finis._deletion.teardown import LAST_LOOK_SECONDS, Teardown
from finis._kube.api import Api
from finis._kube.lookup import look_up

_log = logging.getLogger("finis")


async def delete_and_wait(
    api: Api,
    target: Object | Ref,
    *,
    kind: Kind | None = None,
    cascade: Cascade = "auto",
    timeout: float | None = 300,
    on_change: Callable[[Object], object] | None = None,
) -> None:
    """Return once the target is gone, and with `cascade="auto"` its dependents. Raises `Stuck`.

    `kind` gives the states of a `Ref` their typed spec.
    """
    if cascade not in get_args(Cascade):
        raise InputError(f"cascade is {cascade!r}; use auto, foreground, background or orphan")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise InputError(f"timeout is {timeout!r}; give seconds, or None for no limit")
    ref = target.ref if isinstance(target, Object) else target
    kind = target.kind if isinstance(target, Object) else kind
    found = (await look_up(api, [ref], whole=True)).get(ref)
    # The UID of one that has gone still finds its dependents, so that a retry waits for them too.
    obj = found or target
    if not isinstance(obj, Object):
        return

    def typed(state: Object) -> Object:
        return view(state, kind if state.kind == kind else None)

    plan = await make_plan(api, [obj]) if found else Plan([])
    teardown = Teardown(
        api, plan, cascade=cascade, on_change=on_change and (lambda state: on_change(typed(state)))
    )
    if found and on_change:
        on_change(typed(obj))
    finished = await teardown.run(timeout, after=[ref] if not found and cascade == "auto" else ())
    if unseen := ", ".join(entry.resource for entry in teardown.unseen):
        # A user with narrow rights would hear this on every call.
        denied = all("forbidden" in entry.reason for entry in teardown.unseen)
        level = logging.INFO if denied else logging.WARNING
        _log.log(level, "deleting %s: could not look at %s", printable(str(obj)), unseen)
    if teardown.failed:
        raise teardown.failed[0][1]
    if finished:
        return
    leftovers = await explain_leftovers(api, teardown)
    # The target first, if it is among them.
    leftovers.sort(key=lambda leftover: leftover.last.uid != obj.uid)
    last, blocking = leftovers[0].last, teardown.awaited[0]
    if last.uid != obj.uid:
        message = f"{obj} is gone, but after {timeout:g}s its dependent {last} is still there"
    else:
        message = f"{obj} is still there after {timeout:g}s"
    if blocking.uid != last.uid:
        message += f": it has not been deleted, since {blocking} has to go first"
    message += f" ({waits_for(blocking)}); this error's `diagnosis` says more"
    # The watch may have carried only its metadata.
    with suppress(Error, TimeoutError):
        async with asyncio.timeout(LAST_LOOK_SECONDS):
            last = (await look_up(api, [last.ref], whole=True)).get(last.ref, last)
    raise Stuck(printable(message), [leftover.diagnosis for leftover in leftovers], typed(last))

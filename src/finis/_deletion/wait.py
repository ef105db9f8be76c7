"""Delete one object, and wait until it is gone."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import get_args

from finis._base.errors import Error, InputError, Refused
from finis._base.kind import Kind
from finis._base.objects import Object, Ref, view
from finis._base.text import printable, some_of
from finis._deletion.absence import require_gone
from finis._deletion.errors import Stuck
from finis._deletion.leftovers import explain_leftovers, waits_for
from finis._deletion.plan import make_plan
from finis._deletion.result import DeletePlan
from finis._deletion.rules.cascade import Cascade
from finis._deletion.rules.cost import Effect, Impact
from finis._deletion.rules.options import Options
from finis._deletion.teardown import LAST_LOOK_SECONDS, Teardown
from finis._kube.api import Api
from finis._kube.lookup import look_up, served

_log = logging.getLogger("finis")


async def plan_delete(api: Api, targets: Sequence[Object | Ref], cascade: Cascade) -> DeletePlan:
    """What deleting the targets would do. It changes nothing."""
    _check_cascade(cascade)
    found = await _find(api, targets, whole=False)
    return (await make_plan(api, found, Options(cascade, explain=True))).as_data()


async def delete_and_wait(
    api: Api,
    target: Object | Ref,
    *,
    kind: Kind | None = None,
    cascade: Cascade = "auto",
    timeout: float | None = 300,
    on_change: Callable[[Object], object] | None = None,
    consent: bool = False,
    refuse: Collection[str] = (),
) -> None:
    """Return once the target is gone, and with `cascade="auto"` its dependents. Raises `Stuck`.

    `kind` gives the states of a `Ref` their typed spec.
    """
    _check_cascade(cascade)
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise InputError(f"timeout is {timeout!r}; give seconds, or None for no limit")
    if isinstance(refuse, str) or not set(refuse) <= set(get_args(Effect)):
        raise InputError(f"refuse is {refuse!r}; give a list of: {', '.join(get_args(Effect))}")
    kind = target.kind if isinstance(target, Object) else kind
    found = await _find(api, [target], whole=True)
    # The UID of one that has gone still finds its dependents, so that a retry waits for them too.
    obj = found[0] if found else target
    if not isinstance(obj, Object):
        return

    def typed(state: Object) -> Object:
        return view(state, kind if state.kind == kind else None)

    absent = [obj.ref] if not found and cascade == "auto" else []
    plan = await make_plan(api, found, Options(cascade), absent=absent)
    _require_consent(obj, plan.impact, consent, refuse)
    teardown = Teardown(
        api, plan, on_change=on_change and (lambda state: on_change(typed(state))), consent=consent
    )
    if found and on_change:
        on_change(typed(obj))
    finished = await teardown.run(timeout)
    for note in plan.warnings:
        _log.info("deleting %s: %s", printable(str(obj)), printable(note))
    for volume in teardown.unreclaimed:
        _log.warning("%s is still there: nothing shows a provisioner", printable(str(volume)))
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


def _check_cascade(cascade: Cascade) -> None:
    if cascade not in get_args(Cascade):
        raise InputError(f"cascade is {cascade!r}; use auto, foreground, background or orphan")


async def _find(api: Api, targets: Sequence[Object | Ref], *, whole: bool) -> list[Object]:
    refs = [target.ref if isinstance(target, Object) else target for target in targets]
    found = await look_up(api, refs, whole=whole)
    for kind in {Kind(ref.api_version, ref.kind) for ref in refs if ref not in found}:
        if not await served(api, kind):
            await require_gone(api, kind)
    return [found[ref] for ref in refs if ref in found]


def _require_consent(
    obj: Object, impact: Sequence[Impact], consent: bool, refuse: Collection[str]
) -> None:
    if refused := [entry for entry in impact if entry.effect in refuse]:
        why = "it has an effect that is refused"
    elif refused := [entry for entry in impact if entry.consent and not consent]:
        why = "it reaches further than what was named; `consent=True` allows that"
    else:
        return
    raise Refused(printable(f"{obj} was not deleted, since {why}: {some_of(refused, 3)}"))

"""`finis delete`: the plan, the question, the deletes and the report."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

from finis._base.text import count, duration, some_of
from finis._client.client import Client
from finis._deletion.choose import Choice, Chosen
from finis._deletion.deleting import Deletion, prepare
from finis._deletion.leftovers import Leftover, held_back, leftovers, waits_for
from finis._deletion.rules.cascade import Cascade
from finis._deletion.rules.options import Options
from finis._deletion.teardown import Teardown
from finis._diagnosis.layout import explain, summarize
from finis.cli import errors
from finis.cli.cost import ask, check_refused, show_cost, show_waves
from finis.cli.output import complain, note, print_json, say, say_name, warn, warn_unseen
from finis.cli.progress import tally, with_progress
from finis.cli.report import show

_LISTED = 20


class Settings(NamedTuple):
    cascade: Cascade
    timeout: float | None
    dry_run: bool
    server_dry_run: bool
    yes: bool
    as_json: bool
    names_only: bool
    wait: bool
    grace_period: int | None
    interactive: bool
    refuse: frozenset[str]
    include_kept: bool


async def delete(kube: Client, choice: Choice, settings: Settings) -> int:
    """Returns the exit code."""
    explain = settings.dry_run or settings.interactive
    options = Options(settings.cascade, settings.grace_period, settings.wait, explain)
    try:
        deletion = await prepare(
            kube._api, choice, kube.namespace, options, include_kept=settings.include_kept
        )
    except asyncio.CancelledError:
        note("Nothing was deleted.")
        raise
    plan, teardown = deletion.plan, deletion.teardown
    for warning in (*deletion.chosen.warnings, *plan.warnings):
        warn(warning)
    warn_unseen(plan.unseen)
    if settings.dry_run:
        _show_plan(deletion, settings)
        check_refused(plan, settings.refuse)
        refusals = await deletion.rehearse() if settings.server_dry_run else []
        _complain_of(refusals)
        return errors.FAILED if refusals else 0
    teardown.consent = ask(
        plan, yes=settings.yes, interactive=settings.interactive, refuse=settings.refuse
    )
    try:
        await deletion.carry_out(settings.timeout, partial(with_progress, kube._api, teardown))
    finally:
        # Also when interrupted, or cut off from the server: say what was done and what is left.
        _report(deletion, settings)
    return errors.FAILED if teardown.failed else errors.STILL_THERE if teardown.timed_out else 0


def report_json(teardown: Teardown, left: Sequence[Leftover] | None) -> dict[str, Any]:
    """`left` is None where there was no time, or no need, for a diagnosis."""
    return {
        "deleted": [obj.ref.to_json() for obj in teardown.deleted],
        "remaining": [diagnosis.to_json() for _, diagnosis in left or leftovers(teardown)],
        "failed": [{"object": o.ref.to_json(), "reason": str(e)} for o, e in teardown.failed],
        "skipped": [{"object": o.ref.to_json(), "reason": why} for o, why in teardown.spared],
        "impact": [entry.to_json() for entry in teardown.plan.impact],
        "unseen": [entry.to_json() for entry in teardown.unseen],
    }


def warn_of_trouble(teardown: Teardown) -> None:
    """What the teardown could not see or do, on standard error."""
    reported = {entry.resource for entry in teardown.plan.unseen}
    warn_unseen(entry for entry in teardown.unseen if entry.resource not in reported)
    if skipped := some_of(teardown.skipped, 5):
        warn(f"you may not delete {skipped}, which could not go ahead of the rest")
    if volumes := some_of(teardown.unreclaimed, 5):
        warn(f"{volumes} outlived its claim, and nothing shows a provisioner that would delete it")
    _complain_of([error for _, error in teardown.failed])


def say_remaining(teardown: Teardown, left: Sequence[Leftover] | None) -> None:
    untouched = held_back(teardown)
    if teardown.pulse.lost:
        for obj in teardown.awaited:
            say(f"{obj} ", ("was still there when the API server last answered", "yellow"))
    elif left is None:
        for obj in (*teardown.awaited, *teardown.unawaited):
            say(f"{obj} ", ("is still being deleted", "yellow"), f": {waits_for(obj)}")
    else:
        later = {obj.uid for obj, _ in untouched}
        diagnoses = [leftover.diagnosis for leftover in left if leftover.last.uid not in later]
        if diagnoses:
            show(explain(diagnoses[0]) if len(diagnoses) == 1 else summarize(diagnoses))
    if untouched:
        say()
        objects = [obj for obj, _ in untouched]
        listed = some_of(objects, 3) if len(objects) <= 3 else tally(objects)
        say(("Not deleted yet: ", "bold yellow"), listed, ".")
        if first := list({obj.uid: obj for _, causes in untouched for obj in causes}.values()):
            say(f"{some_of(first, 2)} must go first.")
        say("Run the same command again to go on.")


def _complain_of(failures: Sequence[Exception]) -> None:
    for error in failures[:_LISTED]:
        complain("error", str(error))
    if len(failures) > _LISTED:
        complain("error", f"and {len(failures) - _LISTED:,} more")


def _show_plan(deletion: Deletion, settings: Settings) -> None:
    plan, chosen = deletion.plan, deletion.chosen
    if settings.as_json:
        warnings = [*chosen.warnings, *plan.warnings]
        absent = [ref.to_json() for ref in chosen.absent]
        print_json({**plan.as_data().to_json(), "warnings": warnings, "absent": absent})
    elif settings.names_only:
        for uid, obj in plan.doomed.items():
            if uid in plan.reach.named:
                say_name(obj.ref)
    else:
        show_waves(plan, say)
        show_cost(plan, say)
        _say_absent(chosen)
        note("This was a dry run: nothing was deleted.")


def _report(deletion: Deletion, settings: Settings) -> None:
    teardown, chosen = deletion.teardown, deletion.chosen
    warn_of_trouble(teardown)
    for obj, why in teardown.spared:
        warn(f"{obj} was left alone: {why}")
    for obj, maker in deletion.returned[:_LISTED]:
        warn(f"{obj} is back, with a new UID" + f": {maker} made it again" * bool(maker))
    if settings.as_json:
        print_json(
            {
                **report_json(teardown, deletion.left),
                "absent": [ref.to_json() for ref in chosen.absent],
                "returned": [one.to_json() for one in deletion.returned],
            }
        )
    elif settings.names_only:
        for obj in (*teardown.deleted, *teardown.unawaited):
            if obj.uid in deletion.plan.reach.named:
                say_name(obj.ref)
    else:
        for obj in teardown.deleted:
            say(f"{obj} ", ("deleted", "green"))
        _say_absent(chosen)
        say_remaining(teardown, deletion.left)
    if teardown.timed_out:
        still = count(len(teardown.awaited) + len(teardown.untouched), "object")
        limit = duration(timedelta(seconds=math.ceil(settings.timeout or 0)))
        complain("error", f"timed out after {limit} with {still} left")


def _say_absent(chosen: Chosen) -> None:
    for ref in chosen.absent:
        say(f"{ref} ", ("is already gone", "dim"))
    if not (chosen.objects or chosen.absent):
        note("Nothing matches, so there is nothing to delete.")

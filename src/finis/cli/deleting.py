"""`finis delete`: the plan, the question, the deletes and the report."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import NamedTuple

from finis._base.builtin import foreign_finalizers
from finis._base.objects import Object
from finis._base.text import count, duration, some_of
from finis._client.client import Client
from finis._deletion.choose import Choice, Chosen
from finis._deletion.deleting import Deletion, prepare
from finis._deletion.impact import Impact
from finis._deletion.leftovers import Leftover, leftovers, waits_for
from finis._deletion.plan import Plan
from finis._deletion.rules.cascade import Cascade
from finis._deletion.teardown import Teardown
from finis._diagnosis.layout import explain, summarize
from finis.cli import errors
from finis.cli.output import complain, confirm, note, print_json, say, warn, warn_unseen
from finis.cli.progress import tally, with_progress
from finis.cli.report import show

_LISTED = 20


class Settings(NamedTuple):
    cascade: Cascade
    timeout: float | None
    dry_run: bool
    yes: bool
    as_json: bool


async def delete(kube: Client, choice: Choice, settings: Settings) -> int:
    """Returns the exit code."""
    try:
        deletion = await prepare(kube._api, choice, kube.namespace, settings.cascade)
    except asyncio.CancelledError:
        note("Nothing was deleted.")
        raise
    teardown = deletion.teardown
    warnings = [*deletion.chosen.warnings, *_warnings(deletion.impact)]
    for warning in warnings:
        warn(warning)
    warn_unseen(deletion.plan.unseen)
    if settings.dry_run:
        _show_plan(deletion, warnings, settings.as_json)
        return 0
    _ask_about_crds(deletion.impact, settings.yes)
    try:
        await deletion.carry_out(settings.timeout, partial(with_progress, kube._api, teardown))
    finally:
        # Also when interrupted, or cut off from the server: say what was done and what is left.
        _report(teardown, deletion.chosen, deletion.left, settings)
    return errors.FAILED if teardown.failed else errors.STILL_THERE if teardown.timed_out else 0


def _warnings(impact: Impact) -> Iterator[str]:
    for crd, total, unnamed in impact.taken:
        others = f", of which the input does not name {unnamed:,}" * (unnamed < total)
        yield f"{crd} takes {count(total, 'object')} with it{others}"
    for workload, left in impact.abandoned:
        yield (
            f"{workload} appears to be the controller of {some_of(left, 1)}, which "
            f"this delete leaves: without it, finalizer {foreign_finalizers(left[0])[0]} "
            "will not be released"
        )
    for hook, namespace, name in impact.unserved:
        yield (
            f"{hook} is not deleted, but its Service {namespace}/{name} is: the requests that it "
            "handles will fail, and that can block deletions"
        )


def _ask_about_crds(impact: Impact, yes: bool) -> None:
    if surprises := impact.surprises:
        note("The input does not name these, but they go with their CRD, and their cleanups run:")
        for obj in surprises[:_LISTED]:
            note("  ", (str(obj), "bold"), "  ", ", ".join(foreign_finalizers(obj)))
        if len(surprises) > _LISTED:
            note(f"  and {len(surprises) - _LISTED:,} more; --dry-run -o json lists them all")
    for resource, reason in impact.hidden:
        note(f"Any {resource} go with their CRD, and their cleanups run, but: {reason}")
    if surprises or impact.hidden:
        confirm("Delete them too?", yes=yes)


def _show_plan(deletion: Deletion, warnings: Sequence[str], as_json: bool) -> None:
    plan, chosen, cleanups = deletion.plan, deletion.chosen, deletion.impact.cleanups
    if as_json:
        print_json(
            {
                "waves": [[obj.ref.to_json() for obj in wave] for wave in plan.waves],
                "cleanups": [{"object": o.ref.to_json(), "finalizer": f} for o, f in cleanups],
                "warnings": list(warnings),
                "absent": [ref.to_json() for ref in chosen.absent],
                "unseen": [entry.to_json() for entry in plan.unseen],
            }
        )
        return
    planned = {obj.uid for wave in plan.waves for obj in wave}
    for number, wave in enumerate(plan.waves, 1):
        say((f"Wave {number}: {tally(wave)}", "bold"))
        for obj in wave:
            say("  ", str(obj), (_remark(obj, plan, planned), "dim"))
    _say_absent(chosen)
    note("This was a dry run: nothing was deleted.")


def _remark(obj: Object, plan: Plan, planned: set[str]) -> str:
    remarks = ["already being deleted"] if obj.deleting else []
    if finalizers := foreign_finalizers(obj):
        remarks.append(f"cleanup: {', '.join(finalizers)}")
    if rest := [member for member in plan.contents.get(obj.uid, ()) if member.uid not in planned]:
        remarks.append(f"takes {tally(rest)}")
    return f"  ({'; '.join(remarks)})" if remarks else ""


def _report(
    teardown: Teardown, chosen: Chosen, left: Sequence[Leftover] | None, settings: Settings
) -> None:
    """`left` is None where there was no time, or no need, for a diagnosis."""
    reported = {entry.resource for entry in teardown.plan.unseen}
    warn_unseen(entry for entry in teardown.unseen if entry.resource not in reported)
    if teardown.skipped:
        skipped = some_of(teardown.skipped, 5)
        warn(f"you may not delete {skipped}, which could not go ahead of the rest")
    for _, error in teardown.failed[:_LISTED]:
        complain("error", str(error))
    if len(teardown.failed) > _LISTED:
        complain("error", f"and {len(teardown.failed) - _LISTED:,} more; -o json lists them all")
    if settings.as_json:
        print_json(
            {
                "deleted": [obj.ref.to_json() for obj in teardown.deleted],
                "absent": [ref.to_json() for ref in chosen.absent],
                "remaining": [diagnosis.to_json() for _, diagnosis in left or leftovers(teardown)],
                "failed": [
                    {"object": o.ref.to_json(), "reason": str(e)} for o, e in teardown.failed
                ],
                "unseen": [entry.to_json() for entry in teardown.unseen],
            }
        )
    else:
        for obj in teardown.deleted:
            say(f"{obj} ", ("deleted", "green"))
        _say_absent(chosen)
        _say_remaining(teardown, left)
    if teardown.timed_out:
        still = count(len(teardown.awaited) + len(teardown.untouched), "object")
        limit = duration(timedelta(seconds=math.ceil(settings.timeout or 0)))
        complain("error", f"timed out after {limit} with {still} left")


def _say_absent(chosen: Chosen) -> None:
    for ref in chosen.absent:
        say(f"{ref} ", ("is already gone", "dim"))
    if not (chosen.objects or chosen.absent):
        note("Nothing matches, so there is nothing to delete.")


def _say_remaining(teardown: Teardown, left: Sequence[Leftover] | None) -> None:
    untouched = teardown.untouched
    if left is None:
        for obj in teardown.awaited:
            say(f"{obj} ", ("is still being deleted", "yellow"), f": {waits_for(obj)}")
    else:
        held_back = {obj.uid for obj in untouched}
        diagnoses = [leftover.diagnosis for leftover in left if leftover.last.uid not in held_back]
        if diagnoses:
            show(explain(diagnoses[0]) if len(diagnoses) == 1 else summarize(diagnoses))
    if untouched:
        say()
        listed = some_of(untouched, 3) if len(untouched) <= 3 else tally(untouched)
        say(("Not deleted yet: ", "bold yellow"), listed, ".")
        say("Run the same command again to go on.")

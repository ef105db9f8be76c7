"""`finis delete`: the plan, the question, the deletes and the report."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from finis._base.groups import is_custom
from finis._base.kind import Kind
from finis._base.objects import Object
from finis._base.text import count, duration, some_of
from finis._client.client import Client
from finis._deletion.choose import Choice, Chosen, choose
from finis._deletion.leftovers import Remain, explain_remains, remains, waits_for
from finis._deletion.plan import Plan, make_plan
from finis._deletion.rules.cascade import Cascade, foreign_finalizers
from finis._deletion.rules.order import CRDS, NAMESPACES
from finis._deletion.stranded import find_bystanders
from finis._deletion.teardown import Removal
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
    api = kube._api
    try:
        chosen = await choose(kube, choice)
        plan = await make_plan(api, chosen.objects)
        bystanders, unseen = await find_bystanders(api, plan)
    except asyncio.CancelledError:
        note("Nothing was deleted.")
        raise
    plan.unseen = sorted({entry.resource: entry for entry in (*unseen, *plan.unseen)}.values())
    warnings = [*chosen.warnings, *_crd_warnings(plan), *bystanders]
    for warning in warnings:
        warn(warning)
    warn_unseen(plan.unseen)
    if settings.dry_run:
        _show_plan(plan, chosen, warnings, settings.as_json)
        return 0
    _ask_about_crds(plan, settings.yes)

    removal = Removal(api, plan, cascade=settings.cascade)
    # An earlier run may have timed out on their dependents, which still need what is left.
    resumed = settings.cascade == "auto" and plan.waves
    after = [ref for ref in chosen.absent if resumed and is_custom(Kind(ref.api_version, ref.kind))]
    left: Sequence[Remain] | None = None
    try:
        if not await with_progress(api, removal, removal.run(settings.timeout, after=after)):
            left = await explain_remains(api, removal)
    finally:
        # Also when interrupted, or cut off from the server: say what was done and what remains.
        _report(removal, chosen, left, settings)
    return errors.FAILED if removal.failed else errors.STILL_THERE if removal.timed_out else 0


def _crd_warnings(plan: Plan) -> list[str]:
    named = {obj.uid for obj in plan.named}
    warnings = []
    for crd in plan.named:
        if crd in CRDS and (taken := plan.contents.get(crd.uid)):
            unnamed = sum(obj.uid not in named for obj in taken)
            others = f", of which the input does not name {unnamed:,}" * (0 < unnamed < len(taken))
            if unnamed:
                warnings.append(f"{crd} takes {count(len(taken), 'object')} with it{others}")
    return warnings


def _ask_about_crds(plan: Plan, yes: bool) -> None:
    named = {obj.uid for obj in plan.named}
    namespaces = {obj.name for obj in plan.named if obj in NAMESPACES}
    crds = [obj for obj in plan.named if obj in CRDS and obj.uid in plan.contents]
    surprises = [
        obj
        for crd in crds
        for obj in plan.contents[crd.uid]
        if foreign_finalizers(obj) and obj.uid not in named and obj.namespace not in namespaces
    ]
    hidden = [entry for entry in plan.unseen if any(entry.resource == crd.name for crd in crds)]
    if surprises:
        note("The input does not name these, but they go with their CRD, and their cleanups run:")
        for obj in surprises[:_LISTED]:
            note("  ", (str(obj), "bold"), "  ", ", ".join(foreign_finalizers(obj)))
        if len(surprises) > _LISTED:
            note(f"  and {len(surprises) - _LISTED:,} more; --dry-run -o json lists them all")
    for resource, reason in hidden:
        note(f"Any {resource} go with their CRD, and their cleanups run, but: {reason}")
    if surprises or hidden:
        confirm("Delete them too?", yes=yes)


def _show_plan(plan: Plan, chosen: Chosen, warnings: Sequence[str], as_json: bool) -> None:
    cleanups = [(obj, name) for obj in plan.doomed.values() for name in foreign_finalizers(obj)]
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
    removal: Removal, chosen: Chosen, left: Sequence[Remain] | None, settings: Settings
) -> None:
    """`left` is None where there was no time, or no need, for a diagnosis."""
    reported = {entry.resource for entry in removal.plan.unseen}
    warn_unseen(entry for entry in removal.unseen if entry.resource not in reported)
    if removal.skipped:
        skipped = some_of(removal.skipped, 5)
        warn(f"you may not delete {skipped}, which could not go ahead of the rest")
    for _, error in removal.failed[:_LISTED]:
        complain("error", str(error))
    if len(removal.failed) > _LISTED:
        complain("error", f"and {len(removal.failed) - _LISTED:,} more; -o json lists them all")
    if settings.as_json:
        print_json(
            {
                "deleted": [obj.ref.to_json() for obj in removal.deleted],
                "absent": [ref.to_json() for ref in chosen.absent],
                "remaining": [diagnosis.to_json() for _, diagnosis in left or remains(removal)],
                "failed": [
                    {"object": o.ref.to_json(), "reason": str(e)} for o, e in removal.failed
                ],
                "unseen": [entry.to_json() for entry in removal.unseen],
            }
        )
    else:
        for obj in removal.deleted:
            say(f"{obj} ", ("deleted", "green"))
        _say_absent(chosen)
        _say_remaining(removal, left)
    if removal.timed_out:
        still = count(len(removal.awaited) + len(removal.untouched), "object")
        limit = duration(timedelta(seconds=math.ceil(settings.timeout or 0)))
        complain("error", f"timed out after {limit} with {still} left")


def _say_absent(chosen: Chosen) -> None:
    for ref in chosen.absent:
        say(f"{ref} ", ("is already gone", "dim"))
    if not (chosen.objects or chosen.absent):
        note("Nothing matches, so there is nothing to delete.")


def _say_remaining(removal: Removal, left: Sequence[Remain] | None) -> None:
    untouched = removal.untouched
    if left is None:
        for obj in removal.awaited:
            say(f"{obj} ", ("is still being deleted", "yellow"), f": {waits_for(obj)}")
    else:
        held_back = {obj.uid for obj in untouched}
        diagnoses = [remain.diagnosis for remain in left if remain.last.uid not in held_back]
        if diagnoses:
            show(explain(diagnoses[0]) if len(diagnoses) == 1 else summarize(diagnoses))
    if untouched:
        say()
        listed = some_of(untouched, 3) if len(untouched) <= 3 else tally(untouched)
        say(("Not deleted yet: ", "bold yellow"), listed, ".")
        say("Run the same command again to go on.")

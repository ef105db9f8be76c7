"""How `sweep`, `restore` and `retire` show a plan, ask, and say what came of it."""

from __future__ import annotations

import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import click

from finis._base.errors import Refused
from finis._base.objects import Object, Ref
from finis._base.text import count
from finis._client.client import Client
from finis._retire.unseen import is_blind
from finis.cli import errors, output
from finis.cli.output import Part
from finis.controllers.sweep import Outcome, Plan, carry_out

# Of objects that share one fate; --dry-run lists them all.
_SHOWN = 10


async def review(
    kube: Client, plan: Plan, *, dry_run: bool, yes: bool, as_json: bool, journal: str | None
) -> None:
    """Show the plan, ask, carry it out and report. Exits with 1 if any of it failed."""
    if plan.refusal and not dry_run:
        # The refusal says the same, and what to do about it.
        plan = replace(plan, warnings=[w for w in plan.warnings if w not in plan.refusal])
    show_plan(plan, as_json=as_json, whole=dry_run)
    if dry_run or not plan.removals:
        outcome = as_planned(plan)
    elif plan.refusal:
        raise Refused(plan.refusal)
    else:
        output.confirm("Remove them?", yes=yes)
        with Progress(len(plan.removals)).shown() as progress:
            outcome = await carry_out(kube, plan, journal=journal, progress=progress)
    try:
        if as_json:
            output.print_json(to_json(outcome, plan))
        elif plan.removals and not dry_run:
            show_outcome(kube, plan, outcome)
    except OSError:
        # The output that would have named it is lost, as on a full disk.
        if outcome.journal:
            output.note(f"The journal covers every change: {outcome.journal}")
        raise
    if await is_blind(kube, plan) or outcome.failed:
        raise click.exceptions.Exit(errors.FAILED)


def as_planned(plan: Plan) -> Outcome:
    """The outcome that a dry run reports."""
    return Outcome({each.object.ref: each.finalizers for each in plan.removals})


def show_plan(plan: Plan, *, as_json: bool, whole: bool, alone: bool = True) -> None:
    line = output.note if as_json else output.say
    groups: dict[tuple[str, ...], list[Sequence[Part]]] = {}
    doomed = {obj.uid for obj in plan.cascades}
    # What cannot be undone comes first, so that a shortened list never hides it.
    final = plan.irreversible
    for removal in sorted(plan.removals, key=lambda r: (not r.vanishes, r.object.uid not in final)):
        obj, names = removal
        row: list[Part] = [str(obj)]
        if removal.vanishes or obj.uid in doomed:
            row.append(("  will vanish; cannot be undone", "red"))
        elif obj.deleting:
            others = ", ".join(removal.others)
            row.append((f"  terminating, still held by {others}; cannot be undone", "yellow"))
        elif obj.uid in final:
            row.append(("  its namespace or owner is terminating; cannot be undone", "yellow"))
        groups.setdefault(tuple(sorted(names)), []).append(row)
    for names, rows in groups.items():
        line("Remove ", (", ".join(names), "bold"), f" from {count(len(rows), 'object')}:")
        for parts in listing(rows, whole=whole):
            line(*parts)
    if plan.cascades:
        line(f"The garbage collector then deletes {count(len(plan.cascades), 'dependent')}:")
        for parts in listing([[str(obj)] for obj in plan.cascades], whole=whole):
            line(*parts)
    if lost := sum(obj.uid in final for obj, _ in plan.removals):
        line(
            (f"For {count(lost, 'object')} this cannot be undone", "bold"),
            ": what the finalizer would have cleaned up stays behind.",
        )
    for (name, leak), objects in _leaks(plan).items():
        when = "" if any(obj.uid in final for obj in objects) else ", on a later delete"
        line("Without ", (name, "bold"), f"{when}: {leak}.")
    if alone and not plan.removals:
        line("Nothing to remove: no object that was looked at holds such a finalizer.")
    output.warn_unseen(plan.unseen)
    for warning in plan.warnings:
        output.warn(warning)


def _leaks(plan: Plan) -> dict[tuple[str, str], list[Object]]:
    """The objects that share each well-known finalizer, and what abandoning it leaves behind."""
    leaks: dict[tuple[str, str], list[Object]] = {}
    for removal in plan.removals:
        for leak in removal.leaks.items():
            leaks.setdefault(leak, []).append(removal.object)
    return leaks


def listing(rows: Sequence[Sequence[Part]], *, whole: bool) -> Iterator[Sequence[Part]]:
    shown = rows if whole or len(rows) <= _SHOWN + 1 else rows[:_SHOWN]
    for row in shown:
        yield ["  ", *row]
    if len(shown) < len(rows):
        yield [(f"  and {len(rows) - len(shown):,} more (--dry-run lists all)", "dim")]


def show_failures(failed: Mapping[Ref, str]) -> None:
    for ref in _ordered(failed):
        reason = failed[ref]
        output.complain("error", reason if str(ref) in reason else f"{ref}: {reason}")


def to_json(outcome: Outcome, plan: Plan | None = None) -> dict[str, Any]:
    changed = outcome.changed
    removals = [each for each in plan.removals if each.object.ref in changed] if plan else []
    return {
        "changed": [
            {"object": ref.to_json(), "finalizers": list(changed[ref])} for ref in _ordered(changed)
        ],
        "vanishes": [each.object.ref.to_json() for each in removals if each.vanishes],
        "cascades": [obj.ref.to_json() for obj in plan.cascades] if plan else [],
        "failed": [
            {"object": ref.to_json(), "reason": outcome.failed[ref]}
            for ref in _ordered(outcome.failed)
        ],
        "unknown": [ref.to_json() for ref in _ordered(outcome.unknown)],
        "leaks": [
            {"finalizer": name, "detail": leak, "objects": [obj.ref.to_json() for obj in objects]}
            for (name, leak), objects in (_leaks(plan) if plan else {}).items()
        ],
        "unseen": [entry.to_json() for entry in plan.unseen] if plan else [],
        "warnings": [*(plan.warnings if plan else ()), *outcome.warnings],
        "journal": outcome.journal and str(outcome.journal),
    }


class Progress:
    """A counter on a terminal, and a last word on what was done if the work is cut short."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._outcome: Outcome | None = None
        self._fancy = output.is_fancy(stderr=True)
        self._drawn = 0.0

    def __call__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        if self._fancy and time.monotonic() - self._drawn > 0.1:
            self._drawn = time.monotonic()
            click.echo(f"\r{settled(outcome):,} of {self._total:,} ", nl=False, err=True)

    @contextmanager
    def shown(self) -> Iterator[Progress]:
        finished = False
        try:
            yield self
            finished = True
        finally:
            if self._drawn:
                click.echo("\r\x1b[K", nl=False, err=True)
            if not finished and (outcome := self._outcome):
                output.note(
                    f"Changed {count(len(outcome.changed), 'object')}; {len(outcome.failed):,} "
                    f"failed and {self._total - settled(outcome):,} remain, of which those "
                    "under way may have changed too."
                )
                output.note(f"The journal covers every change: {outcome.journal}")


def settled(outcome: Outcome) -> int:
    return len(outcome.changed) + len(outcome.failed) + len(outcome.unchanged)


def failures(outcome: Outcome) -> str:
    """The end of a summary."""
    unknown = len(outcome.unknown)
    failed = len(outcome.failed) - unknown
    return f"; {failed:,} failed" * bool(failed) + (
        f"; {unknown:,} got no answer, and may have changed" * bool(unknown)
    )


def show_outcome(kube: Client, plan: Plan, outcome: Outcome) -> None:
    show_failures(outcome.failed)
    removed = count(sum(map(len, outcome.changed.values())), "finalizer")
    summary = f"Removed {removed} from {count(len(outcome.changed), 'object')}"
    if outcome.unchanged:
        summary += f"; {len(outcome.unchanged):,} had nothing stale any more"
    output.say(f"{summary}{failures(outcome)}.")
    touched = [*outcome.changed, *outcome.unknown]
    if any(ref.uid not in plan.irreversible for ref in touched):
        command = ["finis", "restore", str(outcome.journal), *kube._api.flags]
        output.say("To undo: ", (shlex.join(command), "bold"))
    elif outcome.journal:
        output.say(f"The objects as they were are in {outcome.journal}")


def _ordered(refs: Iterable[Ref]) -> list[Ref]:
    return sorted(refs, key=lambda ref: (ref.kind, ref.namespace or "", ref.name))

"""`finis orphans`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from finis._base.errors import InputError
from finis._base.text import count
from finis.cli import errors, options, output
from finis.cli.connection import Connection
from finis.cli.serving import Serving
from finis.cli.topic import endpoint_options, take_endpoints

if TYPE_CHECKING:
    from finis._client.client import Client
    from finis._loop.record.entries import Entry
    from finis._loop.record.search import Orphan
    from finis._orphans.cleaning import Outcome
    from finis._orphans.orphans import Program


@click.command()
@click.argument(
    "target",
    metavar="(FILE.py|MODULE[:NAME] | metacontroller | topic | release)",
    type=click.Path(readable=False),
)
@click.argument("names", metavar="[NS/NAME]...", nargs=-1)
@click.option("--clean-up", is_flag=True, help="Run their cleanups, here.")
@click.option("--forget", is_flag=True, help="Drop them, and leave what they stood for.")
@click.option(
    "--recorded-in",
    metavar="NS",
    multiple=True,
    help="Believe the record in this namespace, where the controller has run.",
)
@click.option(
    "--timeout",
    type=options.DURATION,
    default="5m",
    show_default=True,
    help="How long the cleanups may take; 0 is no limit.",
)
@options.dry_run_option
@options.yes_option
@options.json_option
@click.option("--allow-own-identity", is_flag=True, help="For topic: as in `finis topic`.")
@endpoint_options
@options.connection_options
def command(
    target: str,
    names: tuple[str, ...],
    clean_up: bool,
    forget: bool,
    recorded_in: tuple[str, ...],
    timeout: float,
    dry_run: bool,
    yes: bool,
    as_json: bool,
    connection: Connection,
    **for_topic: Any,
) -> None:
    """List the objects that went without their cleanup, and clean them up or forget them.

    Without names it means all of them, and without -n those of every namespace. The controller may
    be running or not.

    \b
      finis orphans buckets.py
      finis orphans buckets.py --clean-up shop/logs
    """
    if clean_up and forget:
        raise click.UsageError("give --clean-up or --forget, not both")

    from finis._orphans import cleaning, orphans

    Serving(log_level="warning").set_up_logging()
    program = _program(target, for_topic)
    line = output.note if as_json else output.say

    async def work(kube: Client) -> int:
        found = await orphans.find(kube, program, connection.namespace)
        for warning in found.warnings:
            output.warn(warning)
        if found.foreign:
            others = count(len(found.foreign), "orphan")
            output.warn(f"left out: {others} with another installation's or version's finalizers")
        for error in found.errors:
            output.complain("error", str(error))
        chosen = orphans.choose(found.orphans, names, kube.namespace)
        outcome = cleaning.Outcome()
        forgotten: list[Orphan] = []
        listed = [orphan.entry for orphan in chosen]
        if clean_up:
            for orphan, why in await orphans.unproven(kube, found, chosen, recorded_in):
                outcome.refused.append((orphan.entry, why))
                chosen.remove(orphan)
            reasons = await cleaning.refusals(kube, chosen)
            outcome.refused += [(e, reasons[e.uid]) for e, _ in chosen if e.uid in reasons]
            chosen = [orphan for orphan in chosen if orphan.entry.uid not in reasons]
        if chosen and (clean_up or forget):
            what = "Run the cleanup of" if clean_up else "Forget, with no cleanup,"
            line((f"{what} {count(len(chosen), 'orphan')}", "bold"), "; this cannot be undone:")
            _show(chosen, kube, line)
        elif not (as_json or outcome.refused):
            _show(chosen, kube, line)
            line(_next_step(chosen) if chosen or not found.errors else "No orphan could be read.")
        try:
            if chosen and (clean_up or forget) and not dry_run:
                output.confirm("Go ahead?", yes=yes)
                if forget:
                    await orphans.forget(chosen)
                    forgotten = chosen
                else:
                    await cleaning.clean_up(
                        kube, program, chosen, outcome, connection.namespace, timeout or None
                    )
        finally:
            _show_outcome(outcome, forgotten, line)
        if as_json:
            acted = outcome if clean_up or forget else None
            output.print_json(_to_json(listed, acted, [orphan.entry for orphan in forgotten]))
        if outcome.failed or found.errors or (outcome.refused and outcome.cleaned):
            return errors.FAILED
        return errors.REFUSED if outcome.refused else 0

    if code := connection.run(work, field_manager="finis-orphans"):
        raise click.exceptions.Exit(code)


def _program(target: str, for_topic: dict[str, Any]) -> Program:
    import sys
    from contextlib import redirect_stdout

    from finis._orphans.orphans import Program
    from finis._run.load import load

    if target == "metacontroller":
        from finis.controllers.metacontroller import metacontroller
        from finis.controllers.metacontroller._orphans import loop_named

        return Program([metacontroller()], loop_named)
    if target == "topic":
        from finis.controllers.topic import Settings, controller

        endpoints = take_endpoints(for_topic)
        settings = Settings(publisher_image="unused", endpoints=endpoints, **for_topic)
        return Program([controller(settings)])
    if target == "release":
        return _release()
    # What the author's code prints on import must not end up in the JSON.
    with redirect_stdout(sys.stderr):
        return Program(load(target))


def _release() -> Program:
    """The command's flags are stored nowhere, so this stands for its Loop by name alone."""
    from dataclasses import replace

    from finis._loop.loop import Loop
    from finis._orphans.orphans import Program
    from finis.controllers.release import ARANGODB, loop

    async def needs_its_rule(kube: Client, name: str) -> Loop:
        raise InputError("its cleanup needs the rule: give a file that has `release.loop(rule)`")

    return Program([replace(loop(ARANGODB), kinds=(), cleanup=None)], needs_its_rule)


def _show(orphans: Sequence[Orphan], kube: Client, line: Callable[..., None]) -> None:
    from textwrap import wrap

    from finis._base.text import duration

    now = kube._api.transport.server_now()
    for entry, record in orphans:
        age = duration(now - (entry.since or now))
        line((str(entry.ref), "bold"), f"  {', '.join(entry.finalizers)}")
        for part in wrap(entry.reason, 76):
            line("  ", part)
        line((f"  {age} ago, uid {entry.uid}, recorded in {record.namespace}", "dim"))


def _next_step(orphans: Sequence[Orphan]) -> str:
    if not orphans:
        return "No orphans."
    return f"{count(len(orphans), 'orphan')}. --clean-up runs the cleanup; --forget does without."


def _show_outcome(outcome: Outcome, forgotten: list[Orphan], line: Callable[..., None]) -> None:
    if outcome.cleaned:
        line(f"Cleaned up {count(len(outcome.cleaned), 'orphan')}.")
    if forgotten:
        line(f"Forgot {count(len(forgotten), 'orphan')}.")
    for entry, why in outcome.refused:
        output.complain("error", f"{entry.ref} is not cleaned up: {why}")
    for entry, why in outcome.failed:
        output.complain("error", f"{entry.ref} stays an orphan: {why}")


def _to_json(listed: list[Entry], acted: Outcome | None, forgotten: list[Entry]) -> dict[str, Any]:
    def one(entry: Entry) -> dict[str, Any]:
        return {
            "object": entry.ref.to_json(),
            "finalizers": list(entry.finalizers),
            "since": entry.since and entry.since.strftime("%Y-%m-%dT%H:%M:%SZ"),
            "reason": entry.reason,
        }

    if acted is None:
        return {"orphans": list(map(one, listed))}
    ended = {entry.id for entry in (*acted.cleaned, *forgotten)}
    return {
        "orphans": [one(entry) for entry in listed if entry.id not in ended],
        "cleaned": list(map(one, acted.cleaned)),
        "forgotten": list(map(one, forgotten)),
        "failed": [
            {"object": entry.ref.to_json(), "reason": why}
            for entry, why in (*acted.refused, *acted.failed)
        ],
    }

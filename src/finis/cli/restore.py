"""`finis restore`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from finis._base.text import count
from finis.cli import errors, options, output
from finis.cli.connection import Connection

if TYPE_CHECKING:
    from finis._client.client import Client


@click.command()
@click.argument("journal", type=click.Path(readable=False))
@options.dry_run_option
@options.yes_option
@options.json_option
@options.connection_options
def command(journal: str, dry_run: bool, yes: bool, as_json: bool, connection: Connection) -> None:
    """Put back the finalizers that `finis sweep` or `finis retire` removed.

    They are appended to the very objects in JOURNAL, never to namesakes. Objects that are being
    deleted, or are gone, cannot have them back: those are listed, and the exit code is 1.
    """
    if connection.namespace:
        raise click.UsageError("-n would limit nothing: the journal names its objects")

    from finis.cli import removals
    from finis.controllers.sweep import restore

    line = output.note if as_json else output.say

    async def work(kube: Client) -> None:
        outcome = await restore(kube, journal, dry_run=True)
        for warning in outcome.warnings:
            output.warn(warning)
        if outcome.changed:
            line(f"Put finalizers back on {count(len(outcome.changed), 'object')}:")
            rows = sorted([str(ref), f"  {', '.join(n)}"] for ref, n in outcome.changed.items())
            for parts in removals.listing(rows, whole=dry_run):
                line(*parts)
        removals.show_failures(known := outcome.failed)
        if not outcome.changed:
            had = f": {count(len(outcome.unchanged), 'object')} lost none" * bool(outcome.unchanged)
            line(f"Nothing to put back{had}.")
        elif not dry_run:
            output.confirm("Put them back?", yes=yes)
            with removals.Progress(removals.settled(outcome)).shown() as progress:
                outcome = await restore(kube, journal, progress=progress)
            removals.show_failures({r: why for r, why in outcome.failed.items() if r not in known})
            failed = removals.failures(outcome)
            line(f"Restored {count(len(outcome.changed), 'object')}{failed}.")
        if as_json:
            output.print_json(removals.to_json(outcome))
        if outcome.failed:
            raise click.exceptions.Exit(errors.FAILED)

    connection.run(work, field_manager="finis-restore")

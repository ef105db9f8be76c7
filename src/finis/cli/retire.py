"""`finis retire`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from finis._base.errors import InputError, Refused
from finis._base.text import count
from finis.cli import errors, options, output
from finis.cli.connection import Connection
from finis.cli.serving import Serving, checked_by
from finis.cli.sweep import journal_option

if TYPE_CHECKING:
    from finis._client.client import Client
    from finis._controller.controller import Controller
    from finis._retire.retirement import Retirement


@click.command()
@click.argument("target", metavar="FILE.py|MODULE[:NAME]", type=click.Path(readable=False))
@click.option(
    "--abandon", is_flag=True, help="Let objects that are being deleted go without their cleanup."
)
@click.option(
    "--timeout",
    type=options.DURATION,
    default="5m",
    show_default=True,
    help="How long the cleanups may take; 0 is no limit.",
)
@click.option(
    "--lease",
    metavar="[NS/]NAME",
    callback=checked_by("finis._run.addresses", "parse_lease"),
    help="The controller's Lease, if you may not list Leases in every namespace.",
)
@options.dry_run_option
@options.yes_option
@journal_option
@options.json_option
@options.connection_options
def command(
    target: str,
    abandon: bool,
    timeout: float,
    lease: str | None,
    dry_run: bool,
    yes: bool,
    journal: str | None,
    as_json: bool,
    connection: Connection,
) -> None:
    """Take a controller's finalizers and holds off, so that uninstalling it strands nothing.

    Stop the controller first. Live objects only lose the finalizer, and keep what it made for
    them. For those that are being deleted, its cleanup runs first, here. Without -n it works in
    every namespace.
    """
    from finis._retire.retirement import Retirement
    from finis.cli import removals

    Serving().set_up_logging()
    controllers = _controllers(target)

    async def work(kube: Client) -> None:
        retirement = Retirement(kube, controllers, connection.namespace, abandon, lease)
        try:
            await retirement.require_stopped()
        except Refused as running:
            if not dry_run:
                raise
            output.warn(str(running))
        await retirement.prepare()
        plan, cleanups = retirement.plan, retirement.cleanups
        _show(retirement, as_json=as_json, whole=dry_run)
        if dry_run or not (plan.removals or cleanups):
            outcome = removals.as_planned(plan)
            if not dry_run:
                await retirement.remove_records()
        else:
            output.confirm("Go ahead?", yes=yes)
            try:
                with removals.Progress(len(plan.removals)).shown() as progress:
                    outcome = await retirement.carry_out(journal, timeout or None, progress)
            finally:
                if retirement.interrupted:
                    output.note(
                        "The cleanups logged above are done; all else keeps its finalizers."
                    )
            cleanups = [each for each in cleanups if each.object.ref not in outcome.failed]
            if not as_json:
                if cleanups:
                    output.say(f"Cleaned up {count(len(cleanups), 'object')}.")
                removals.show_outcome(kube, plan, outcome)
        if as_json:
            cleaned = [
                {"object": obj.ref.to_json(), "finalizers": list(names)} for obj, names in cleanups
            ]
            output.print_json({**removals.to_json(outcome, plan), "cleaned": cleaned})
        if outcome.failed:
            output.note("Do not uninstall yet: put that right and run this again.")
        if outcome.failed or retirement.blind:
            raise click.exceptions.Exit(errors.FAILED)

    connection.run(work, field_manager="finis-retire")


def _controllers(target: str) -> list[Controller]:
    from finis._controller.controller import Controller
    from finis._run.load import load

    loaded = load(target)
    controllers = [each for each in loaded if isinstance(each, Controller)]
    if loops := [each.name for each in loaded if not isinstance(each, Controller)]:
        said = (
            f"a Loop declares no finalizers, so any that {', '.join(loops)} holds will stay: "
            "`finis sweep --finalizer NAME -A` removes them"
        )
        if not controllers:
            raise InputError(said)
        output.warn(said)
    return controllers


def _show(retirement: Retirement, *, as_json: bool, whole: bool) -> None:
    from finis.cli import removals

    line = output.note if as_json else output.say
    if cleanups := retirement.cleanups:
        line(
            (f"Run the cleanup of {count(len(cleanups), 'object')}", "bold"),
            " whose deletion has begun or will follow; this cannot be undone:",
        )
        rows = [[str(obj), f"  {', '.join(names)}"] for obj, names in cleanups]
        for parts in removals.listing(rows, whole=whole):
            line(*parts)
    removals.show_plan(retirement.plan, as_json=as_json, whole=whole, alone=not cleanups)

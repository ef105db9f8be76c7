"""`finis stuck`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from finis._kube.targets import resolve_targets
from finis.cli import errors, options, output
from finis.cli.connection import Connection
from finis.cli.report import show
from finis.cli.targets import parse_types

if TYPE_CHECKING:
    from finis._base.resource import Unseen
    from finis._client.client import Client
    from finis._diagnosis.result import Diagnosis, StuckReport


@click.command()
@click.argument("args", nargs=-1, metavar="[TYPE]...", shell_complete=options.complete_types)
@options.all_namespaces_option
@click.option(
    "--older-than",
    type=options.DURATION,
    default="1m",
    show_default=True,
    help="Only deletions that were asked for at least this long ago.",
)
@click.option(
    "--fail",
    is_flag=True,
    help="Exit with 3 if anything is stuck, and with 1 if finis could not look.",
)
@options.json_option
@options.connection_options
def command(
    args: tuple[str, ...],
    all_namespaces: bool,
    older_than: float,
    fail: bool,
    as_json: bool,
    connection: Connection,
) -> None:
    """List the deletions that do not finish, grouped by root cause.

    Without -n it scans the whole cluster. It changes nothing.

    \b
      finis stuck
      finis stuck pods,pvc -n shop --older-than 10m --fail
    """
    from datetime import timedelta

    from finis._diagnosis.layout import summarize
    from finis._diagnosis.rules.survey import Scope
    from finis._diagnosis.why import find_stuck, namespace_state

    targets = parse_types(args)
    if named := next((target for target in targets if target.name), None):
        raise click.UsageError(f"stuck takes types; for one object: finis why {named.type}/NAME")
    limit = timedelta(seconds=older_than)

    async def work(kube: Client) -> StuckReport:
        api, name = kube._api, connection.namespace
        resources = tuple(resource for resource, _ in await resolve_targets(api, targets))
        state = await namespace_state(api, name) if name else None
        if state == "missing":
            output.warn(f"there is no namespace {name}")
        elif state == "terminating":
            output.warn(f"the namespace is terminating: see `finis why namespace/{name}`")
        return await find_stuck(api, Scope(resources or None, name, kube.namespace, limit))

    # The server would warn of deprecated kinds that a scan reads and the user never named.
    diagnoses, unseen = connection.run(work, on_warning=lambda text: None)
    if as_json:
        _print_json(diagnoses, unseen)
    else:
        show(summarize(diagnoses, unseen))
    if fail and diagnoses:
        raise click.exceptions.Exit(errors.STILL_THERE)
    if fail and unseen:
        output.complain("error", f"cannot tell whether anything is stuck in {unseen[0].resource}")
        raise click.exceptions.Exit(errors.FAILED)


def _print_json(diagnoses: Sequence[Diagnosis], unseen: Sequence[Unseen]) -> None:
    """A diagnosis to a line: the whole document at once would take several times their memory."""
    import json

    click.echo('{"stuck": [', nl=False)
    for index, diagnosis in enumerate(diagnoses):
        click.echo(f"{',' * bool(index)}\n  {json.dumps(diagnosis.to_json())}", nl=False)
    click.echo(f'\n], "unseen": {json.dumps([entry.to_json() for entry in unseen])}}}')

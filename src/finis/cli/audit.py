"""`finis audit`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from finis.cli import errors, options
from finis.cli.connection import Connection
from finis.cli.report import show
from finis.cli.serving import checked_by

if TYPE_CHECKING:
    from datetime import timedelta

    from finis._audit.result import Audit
    from finis._client.client import Client


@click.command()
@options.all_namespaces_option
@click.option(
    "--older-than",
    type=options.DURATION,
    default="1m",
    show_default=True,
    help="Count a deletion as stuck once it was asked for this long ago.",
)
@click.option(
    "--fail", is_flag=True, help="Exit with 3 on a finding, else with 1 if any is unseen."
)
@options.json_option
@click.option("--watch", is_flag=True, help="Audit again and again, and log what changes.")
@click.option(
    "--every", type=options.DURATION, help="With --watch: the pause between two.  [default: 1m]"
)
@click.option(
    "--listen",
    metavar="HOST:PORT",
    callback=checked_by("finis._run.addresses", "parse_listen"),
    help="With --watch: serve /metrics, /healthz and /readyz here.",
)
@click.option(
    "--log-format", type=click.Choice(["text", "json"]), help="With --watch.  [default: text]"
)
@options.connection_options
def command(
    all_namespaces: bool,
    older_than: float,
    fail: bool,
    as_json: bool,
    watch: bool,
    every: float | None,
    listen: str | None,
    log_format: str | None,
    connection: Connection,
) -> None:
    """Find what would hang or leak if it were deleted today.

    Without -n it looks at the whole cluster. It changes nothing.

    \b
      finis audit
      finis audit -n shop --fail
      finis audit --watch --every 1m --listen :8080
    """
    from datetime import timedelta

    limit = timedelta(seconds=older_than)
    if watch:
        if fail or as_json:
            raise click.UsageError("--watch has no end and no result: leave out --fail and -o json")
        if every == 0:
            raise click.UsageError("--every 0 would list the cluster without a pause")
        _watch(connection, limit, every or 60, listen, log_format)
        return
    if every is not None or listen or log_format:
        raise click.UsageError("--every, --listen and --log-format go only with --watch")

    from finis._audit.audit import audit
    from finis._audit.layout import lay_out

    async def work(kube: Client) -> Audit:
        return await audit(kube._api, connection.namespace, limit)

    # The server would warn of deprecated kinds that a scan reads and the user never named.
    found = connection.run(work, on_warning=lambda text: None)
    if as_json:
        _print_json(found)
    else:
        show(lay_out(found))
    if fail and (found.findings or found.unseen):
        raise click.exceptions.Exit(errors.STILL_THERE if found.findings else errors.FAILED)


def _watch(
    connection: Connection,
    older_than: timedelta,
    every: float,
    listen: str | None,
    log_format: str | None,
) -> None:
    from contextlib import suppress

    from finis._run import logs
    from finis._run.auditing import keep_auditing

    async def work(kube: Client) -> None:
        await keep_auditing(kube._api, connection.namespace, older_than, every, listen)

    logs.set_up(log_format, None)
    # A signal is how it is meant to end.
    with suppress(KeyboardInterrupt):
        connection.run(work, on_warning=lambda text: None)


def _print_json(found: Audit) -> None:
    """An object to a line: the whole document at once would take several times their memory."""
    import json
    from dataclasses import replace

    click.echo('{"findings": [', nl=False)
    for index, finding in enumerate(found.findings):
        rest = replace(finding, objects=()).to_json()
        del rest["objects"]
        click.echo(f'{"," * bool(index)}\n  {json.dumps(rest)[:-1]}, "objects": [', nl=False)
        for start in range(0, len(finding.objects), 1000):
            lines = (
                f"\n    {json.dumps(r.to_json())}" for r in finding.objects[start : start + 1000]
            )
            click.echo("," * bool(start) + ",".join(lines), nl=False)
        click.echo("]}", nl=False)
    click.echo(f'\n], "unseen": {json.dumps([entry.to_json() for entry in found.unseen])}}}')

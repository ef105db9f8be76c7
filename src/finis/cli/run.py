"""`finis run`."""

from __future__ import annotations

import click

from finis.cli.connection import Connection
from finis.cli.options import connection_options
from finis.cli.serving import Serving, checked_by, serving_options_for_namespaces


@click.command()
@click.argument("target", metavar="FILE.py|MODULE[:NAME]", type=click.Path(readable=False))
@click.option(
    "--shard",
    metavar="I/N",
    callback=checked_by("finis._run.addresses", "parse_shard"),
    help="Handle only the objects that hash to I, of N shards counted from 0.",
)
@serving_options_for_namespaces
@connection_options
def command(target: str, shard: str | None, serving: Serving, connection: Connection) -> None:
    """Run the controllers in a Python file or module.

    It runs every Controller and Loop at the top level, or just NAME: one of them, a list, or a
    function that returns them. Without -n it runs for every namespace. SIGTERM ends it cleanly.
    """
    from finis._run.load import load

    # Before the author's code, whose first lines may log.
    serving.set_up_logging()
    serving.run(connection, load(target), shard=shard)

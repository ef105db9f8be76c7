"""`finis uninstall`: its arguments. The work is in `uninstalling`."""

from __future__ import annotations

import re
from typing import Any

import click

from finis.cli import options
from finis.cli.connection import Connection


@click.command()
@click.argument("release")
@click.option(
    "--objects",
    type=click.Choice(["delete", "release", "keep"]),
    help="What becomes of objects outside the release that its controllers clean up: run their "
    "cleanups, take their finalizers off, or leave them.",
)
@click.option(
    "--before-hooks",
    is_flag=True,
    help="Run the cleanups before the pre-delete hooks, not after them.",
)
@options.timeout_option
@options.dry_run_option
@options.refuse_option
@options.yes_option
@options.json_option
@options.connection_options
def command(release: str, connection: Connection, timeout: float, **flags: Any) -> None:
    """Uninstall a Helm release, and let its cleanups finish while its controllers still run.

    It shows the cost and asks. helm, from PATH, runs the hooks and deletes the rest. finis then
    waits, and lists what stays. If it is interrupted or times out, run it again.

    \b
      finis uninstall cert-manager -n cert-manager --dry-run
      finis uninstall buckets -n storage --objects delete
    """
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,52}", release):
        raise click.UsageError(f"{release!r} is no name of a Helm release")

    from finis.cli import uninstalling

    settings = uninstalling.Settings(timeout=timeout or None, **flags)
    if code := connection.run(lambda kube: uninstalling.uninstall(kube, release, settings)):
        raise click.exceptions.Exit(code)

"""`finis delete`: its arguments. The work is in `deleting`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from finis._kube.targets import Target
from finis.cli import options
from finis.cli.connection import Connection
from finis.cli.targets import parse_targets

if TYPE_CHECKING:
    from finis._deletion.rules.cascade import Cascade


@click.command()
@click.argument(
    "args",
    nargs=-1,
    metavar="[TYPE/NAME... | TYPE NAME...]",
    shell_complete=options.complete_targets,
)
@click.option(
    "-f",
    "--filename",
    "files",
    multiple=True,
    type=click.Path(readable=False, allow_dash=True),
    metavar="FILE|DIR|-",
    help="Delete what these manifests name.",
)
@click.option("-R", "--recursive", is_flag=True, help="Also read the folders within a folder.")
@options.selector_option
@click.option("--all", "everything", is_flag=True, help="Delete every object of the TYPE.")
@options.all_namespaces_option
@click.option(
    "--cascade",
    type=click.Choice(["auto", "foreground", "background", "orphan"]),
    default="auto",
    help="What becomes of dependents. With auto, the default, they outlive their owner's cleanup "
    "and are waited for.",
)
@click.option(
    "--timeout",
    type=options.DURATION,
    default="5m",
    show_default=True,
    help="How long to wait in all; 0 for no limit.",
)
@options.dry_run_option
@options.yes_option
@options.json_option
# Scripts written for kubectl carry this, and it is what finis does anyway.
@click.option("--ignore-not-found", is_flag=True, hidden=True, expose_value=False)
@options.connection_options
def command(
    args: tuple[str, ...],
    files: tuple[str, ...],
    recursive: bool,
    selector: str,
    everything: bool,
    all_namespaces: bool,
    cascade: Cascade,
    timeout: float,
    dry_run: bool,
    yes: bool,
    as_json: bool,
    connection: Connection,
) -> None:
    """Delete objects in a safe order, and wait until they are gone.

    Objects that wait for a cleanup go first, while their controller still runs; CRDs and namespaces
    go last. Already gone is success. No finalizer is ever removed: on time-out it says what holds
    the rest, and exits with 3.

    \b
      finis delete bucket/logs deploy/web
      finis delete cm,secret -l app=shop
      finis delete namespace/shop --dry-run
      helm template shop ./chart | finis delete -f -
    """
    targets = parse_targets(args)
    _check(targets, bool(files), recursive, bool(selector), everything, all_namespaces)

    from finis._deletion.choose import Choice
    from finis.cli import deleting

    manifests = []
    if files:
        from finis._deletion.files import read_manifests

        manifests = read_manifests(files, recursive=recursive)
    choice = Choice(targets, manifests, selector, connection.namespace, all_namespaces)
    settings = deleting.Settings(cascade, timeout or None, dry_run, yes, as_json)
    if code := connection.run(lambda kube: deleting.delete(kube, choice, settings)):
        raise click.exceptions.Exit(code)


def _check(
    targets: list[Target], files: bool, recursive: bool, selector: bool, all_: bool, anywhere: bool
) -> None:
    by_name = any(target.name for target in targets)
    faults = {
        "say what to delete: TYPE/NAME, TYPE -l SELECTOR, TYPE --all or -f FILE": not (
            targets or files
        ),
        "give -f or TYPE arguments, not both; each file needs an -f of its own": files and targets,
        "-f does not go with -l, --all or -A": files and (selector or all_ or anywhere),
        "-R goes only with -f": recursive and not files,
        "give -l or --all, not both": selector and all_,
        "names do not go with -l, --all or -A": by_name and (selector or all_ or anywhere),
        "say which of them: add names, -l SELECTOR or --all": not (
            files or by_name or selector or all_
        ),
    }
    if fault := next((message for message, applies in faults.items() if applies), None):
        raise click.UsageError(fault)

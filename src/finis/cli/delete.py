"""`finis delete`: its arguments. The work is in `deleting`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from finis.cli import options
from finis.cli.connection import Connection
from finis.cli.output import warn
from finis.cli.spelling import OptionalValue
from finis.cli.targets import parse_targets

if TYPE_CHECKING:
    from finis._deletion.rules.cascade import Cascade

_CASCADES = ("auto", "foreground", "background", "orphan")


class _Choice(click.Choice[str]):
    """Also takes the booleans that kubectl once took in place of these words."""

    def __init__(self, words: Sequence[str], *, true: str, false: str) -> None:
        super().__init__(words)
        self._old = {"true": true, "false": false}

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return super().convert(self._old.get(value, value), param, ctx)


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
    metavar="FILE|DIR|URL|-",
    help="Delete what these manifests name.",
)
@click.option("-R", "--recursive", is_flag=True, help="Also read the folders within a folder.")
@click.option(
    "-k",
    "--kustomize",
    type=click.Path(readable=False),
    metavar="DIR",
    callback=options.not_empty,
    help="Delete what this kustomization makes.",
)
@options.selector_option
@click.option(
    "--field-selector",
    metavar="SELECTOR",
    callback=options.not_empty,
    help="Only objects with these fields.",
)
@click.option("--all", "everything", is_flag=True, help="Delete every object of the TYPE.")
@options.all_namespaces_option
@click.option("--include-kept", is_flag=True, help="Also delete what is marked to stay.")
@click.option(
    "--cascade",
    cls=OptionalValue,
    bare="background",
    spaced=_CASCADES,
    type=_Choice(_CASCADES, true="background", false="orphan"),
    default="auto",
    help="What becomes of dependents. With auto, the default, they outlive their owner's cleanup "
    "and are waited for.",
)
@click.option(
    "--grace-period",
    type=click.IntRange(max=2**31),
    default=-1,
    metavar="SECONDS",
    help="How long Pods get to end, in place of their own setting.",
)
@click.option("--now", is_flag=True, help="The same as --grace-period=1.")
@click.option("--force", is_flag=True, help="Remove Pods without waiting for their kubelet.")
@click.option("--wait/--no-wait", default=True, help="Whether to wait after the last DELETE.")
@options.timeout_option
@click.option(
    "--dry-run",
    cls=OptionalValue,
    bare="client",
    type=_Choice(["none", "client", "server"], true="client", false="none"),
    callback=lambda ctx, param, value: None if value == "none" else value,
    metavar="[=client|server]",
    help="Show the plan and its cost, and change nothing. With =server, the API server also "
    "checks each DELETE.",
)
@click.option("-i", "--interactive", is_flag=True, help="Always show the cost, and ask.")
@options.refuse_option
@options.yes_option
@click.option(
    "-o",
    "--output",
    type=click.Choice(["json", "name"]),
    help="Print one JSON document, or a TYPE/NAME for each object.",
)
@click.option("--ignore-not-found/--no-ignore-not-found", default=True, hidden=True)
@options.connection_options
def command(
    args: tuple[str, ...],
    files: tuple[str, ...],
    recursive: bool,
    kustomize: str | None,
    selector: str,
    field_selector: str | None,
    everything: bool,
    all_namespaces: bool,
    include_kept: bool,
    cascade: Cascade,
    grace_period: int,
    now: bool,
    force: bool,
    wait: bool,
    timeout: float,
    dry_run: str | None,
    interactive: bool,
    refuse: frozenset[str],
    yes: bool,
    output: str | None,
    ignore_not_found: bool,
    connection: Connection,
) -> None:
    """Delete objects in a safe order, and wait until they are gone.

    An object goes once all that needs it has gone, so a controller outlives its cleanups. Already
    gone is success. No finalizer is ever removed: on time-out it says what blocks the rest, and
    exits with 3.

    \b
      finis delete bucket/logs deploy/web
      finis delete cm,secret -l app=shop
      finis delete namespace/shop --dry-run
      helm template shop ./chart | finis delete -f -
    """
    targets = parse_targets(args)
    by_name, by_file = any(target.name for target in targets), files or kustomize
    filtered = selector or field_selector
    faults = {
        "say what to delete: TYPE/NAME, TYPE -l SELECTOR, TYPE --all or -f FILE": not (
            targets or by_file
        ),
        "-k does not go with -f or -R": kustomize and (files or recursive),
        "give -f or TYPE arguments, not both; each file needs an -f of its own": by_file
        and targets,
        "-f and -k do not go with --field-selector or -A": by_file
        and (field_selector or all_namespaces),
        "-R goes only with -f": recursive and not files,
        "give a selector or --all, not both": filtered and everything,
        "names do not go with -l, --field-selector, --all or -A": by_name
        and (filtered or everything or all_namespaces),
        "say which of them: add names, -l SELECTOR or --all": not (
            by_file or by_name or filtered or everything
        ),
        "give --now or --grace-period, not both": now and grace_period >= 0,
        "--force leaves no grace period to set": force and (now or grace_period > 0),
        "-i and --yes contradict each other: give one": interactive and yes,
    }
    if fault := next((message for message, applies in faults.items() if applies), None):
        raise click.UsageError(fault)

    from finis._deletion.choose import Choice
    from finis.cli import deleting

    manifests = []
    if by_file:
        from finis._deletion.files import read_manifests

        manifests = read_manifests(
            files, recursive=recursive, kustomization=kustomize, selector=selector
        )
    choice = Choice(
        targets,
        manifests,
        "" if by_file else selector,
        connection.namespace,
        all_namespaces,
        field_selector or "",
        ignore_not_found,
    )
    # As in kubectl, only --force gives 0, which does not wait for the Pod's processes to end.
    grace = 0 if force else max(grace_period, 1) if now or grace_period >= 0 else None
    settings = deleting.Settings(
        cascade=cascade,
        timeout=timeout or None,
        dry_run=bool(dry_run),
        server_dry_run=dry_run == "server",
        yes=yes,
        as_json=output == "json",
        names_only=output == "name",
        wait=wait,
        grace_period=grace,
        interactive=interactive,
        refuse=refuse,
        include_kept=include_kept,
    )
    if force:
        warn("--force does not wait for a Pod's processes to end: they may run on, on their node")
    if code := connection.run(lambda kube: deleting.delete(kube, choice, settings)):
        raise click.exceptions.Exit(code)

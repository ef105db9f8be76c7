"""What `finis protect` and `finis unprotect` share: their targets, and how a change is shown."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, TypeVar

import click

from finis import names
from finis._base.text import some_of
from finis._kube.targets import Target
from finis.cli import options, output
from finis.cli.targets import parse_targets

if TYPE_CHECKING:
    from finis._graph.protection import Protection
    from finis._protect.result import ProtectionChange

T = TypeVar("T")
Verb = Literal["protect", "unprotect"]

_SHOWN = 20
_GUARDS = 8


def target_arguments(function: Callable[..., T]) -> Callable[..., T]:
    """Add `args`, `selector`, `everything` and `all_namespaces`."""
    metavar = "[TYPE/NAME... | TYPE NAME...]"
    for add in (
        options.all_namespaces_option,
        click.option("--all", "everything", is_flag=True, help="Every object of the TYPE."),
        options.selector_option,
        click.argument("args", nargs=-1, metavar=metavar, shell_complete=options.complete_targets),
    ):
        add(function)
    return function


def targets_of(
    args: Sequence[str], selector: str, everything: bool, anywhere: bool, otherwise: str
) -> list[Target]:
    targets = parse_targets(args)
    by_name = any(target.name for target in targets)
    if not (targets and (by_name or selector or everything)):
        raise click.UsageError(f"give TYPE/NAME, TYPE -l SELECTOR, TYPE --all or {otherwise}")
    if by_name and (selector or everything or anywhere):
        raise click.UsageError("names do not go with -l, --all or -A")
    if selector and everything:
        raise click.UsageError("give -l or --all, not both")
    return targets


def report(change: ProtectionChange, verb: Verb, as_json: bool) -> None:
    if as_json:
        output.print_json(change.to_json())
        return
    show(change, verb, output.say)
    for warning in change.warnings[:_SHOWN]:
        output.warn(warning)
    if more := len(change.warnings[_SHOWN:]):
        output.warn(f"and {more:,} more, which -o json lists")


def show(change: ProtectionChange, verb: Verb, write: Callable[..., None]) -> None:
    will = "would be " * change.dry_run
    rows = [(entry, f"{will}{verb}ed") for entry in change.changed]
    rows += [(entry, "already protected") for entry in change.unchanged]
    for entry, state in rows[:_SHOWN]:
        write((str(entry.object), "bold"), f" {state}")
        describe(entry, write, guards=verb == "protect")
    if more := len(rows[_SHOWN:]):
        write(f"and {more:,} more, which -o json lists")
    if change.policy != "unchanged":
        write(
            (f"ValidatingAdmissionPolicy {names.PROTECT_POLICY}", "bold"), f" {will}{change.policy}"
        )
        if change.policy == "installed":
            write(
                (
                    "  It checks every delete in the cluster, until `finis unprotect --uninstall`.",
                    "dim",
                )
            )
    elif not rows:
        write(f"Nothing to {verb}.")


def describe(entry: Protection, write: Callable[..., None], *, guards: bool = True) -> None:
    write(("  reason  ", "dim"), entry.reason)
    if guards and entry.guards:
        write(("  guards  ", "dim"), some_of(entry.guards, _GUARDS))

"""`finis sweep`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from finis._base.errors import InputError, NotFound
from finis._kube.targets import Target, resolve_targets
from finis.cli import options, output
from finis.cli.connection import Connection
from finis.cli.serving import Serving, serving_options
from finis.cli.targets import parse_types

if TYPE_CHECKING:
    from finis._client.client import Client
    from finis.controllers.sweep import Plan, Sweep

journal_option = click.option(
    "--journal",
    type=click.Path(readable=False),
    metavar="FILE",
    help="Append to this journal, not to a new one under $XDG_STATE_HOME/finis.",
)


@click.command()
@click.argument(
    "args", nargs=-1, metavar="[TYPE[/NAME]...]", shell_complete=options.complete_types_or_objects
)
@click.option(
    "--finalizer",
    "finalizers",
    metavar="NAME",
    multiple=True,
    help="Remove this finalizer; a pattern such as '*.ceph.rook.io' will do. Repeatable.",
)
@click.option("--prefix", metavar="PREFIX", help="Remove the finalizers that start with this.")
@click.option("--keep", metavar="NAME", multiple=True, help="Spare this one. Repeatable.")
@click.option(
    "--preset",
    type=click.Choice(["admiralty"]),
    help="Remove the finalizers of Admiralty targets that no longer exist.",
)
@options.all_namespaces_option
@options.selector_option
@click.option("--terminating", is_flag=True, help="Only objects that are being deleted.")
@options.dry_run_option
@options.yes_option
@click.option(
    "--unsafe",
    is_flag=True,
    help="Allow Kubernetes' own finalizers, cutting short a live controller's cleanup, and a "
    "preset that finds nothing to keep.",
)
@journal_option
@click.option("--watch", is_flag=True, help="Keep sweeping, as a controller.")
@options.json_option
@serving_options
@options.connection_options
def command(
    args: tuple[str, ...],
    preset: str | None,
    all_namespaces: bool,
    dry_run: bool,
    yes: bool,
    journal: str | None,
    watch: bool,
    as_json: bool,
    serving: Serving,
    connection: Connection,
    **rule: Any,
) -> None:
    """Remove stale finalizers, and no others.

    It shows the plan and asks first. Each change goes into a journal, from which `finis restore`
    puts finalizers back. Without TYPEs it looks at every kind.

    \b
      finis sweep -n shop --finalizer example.com/cleanup --terminating
      finis sweep pvc,pods -A --prefix example.com/ --keep example.com/backup
    """
    targets = parse_types(args)
    if watch and (as_json or any(target.name for target in targets)):
        raise click.UsageError("--watch takes TYPEs without names, and logs in place of -o json")
    if serving != Serving() and not watch:
        raise click.UsageError("--workers, --lease, --listen and the log flags need --watch")
    sweep = _sweep(preset, rule)

    from finis.cli import removals
    from finis.controllers.sweep import loop

    async def once(kube: Client) -> None:
        plan = await _plan(kube, sweep, targets, connection.namespace, all_namespaces)
        await removals.review(
            kube, plan, dry_run=dry_run, yes=yes, as_json=as_json, journal=journal
        )

    async def agree_to_watch(kube: Client) -> tuple[Sweep, str]:
        import logging

        plan = await _plan(kube, sweep, targets, connection.namespace, all_namespaces)
        if yes or dry_run:
            for warning in plan.warnings:
                logging.getLogger("finis").warning("%s", warning)
        else:
            removals.show_plan(plan, as_json=False, whole=False)
            output.confirm("Remove these, and any that turn up later?", yes=False)
        return plan.sweep, kube.namespace

    if watch:
        serving.set_up_logging()
        agreed, namespace = connection.run(agree_to_watch)
        watching = loop(agreed, journal=journal, dry_run=dry_run)
        if dry_run:  # A Lease is a write too, and could keep the real sweep standing by.
            serving = serving._replace(no_lease=True)
        serving.run(connection, [watching], namespace=None if all_namespaces else namespace)
    else:
        connection.run(once, field_manager="finis-sweep")


def _sweep(preset: str | None, rule: dict[str, Any]) -> Sweep:
    from dataclasses import replace

    from finis.controllers.sweep import ADMIRALTY, Sweep

    if [bool(rule["finalizers"]), rule["prefix"] is not None, bool(preset)].count(True) != 1:
        raise click.UsageError("say what is stale with one of --finalizer, --prefix and --preset")
    try:
        if preset:
            del rule["prefix"]
            return replace(ADMIRALTY, **rule)
        return Sweep(**rule)
    except InputError as error:
        raise click.UsageError(str(error)) from None


async def _plan(
    kube: Client, sweep: Sweep, targets: list[Target], namespace: str | None, everywhere: bool
) -> Plan:
    from dataclasses import replace

    from finis.controllers.sweep import plan

    whole, objects, absent = [], [], []
    for resource, name in await resolve_targets(kube._api, targets, writing=True, within=namespace):
        if name is None:
            whole.append(resource)
        elif everywhere and resource.namespaced:
            raise click.UsageError(f"{resource.name}/{name} is in one namespace: use -n, not -A")
        else:
            try:
                objects.append(await kube.get(resource.kind, name, metadata_only=True))
            except NotFound:
                where = f" in namespace {kube.namespace}" if resource.namespaced else ""
                absent.append(f"there is no {resource.kind.kind} {name}{where}")
    if targets:
        sweep = replace(sweep, kinds=[resource.kind for resource in whole])
    made = await plan(kube, sweep, all_namespaces=everywhere, objects=objects)
    return replace(made, warnings=[*absent, *made.warnings])

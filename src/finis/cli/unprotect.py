"""`finis unprotect`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from finis.cli import options, output, protecting
from finis.cli.connection import Connection

if TYPE_CHECKING:
    from finis._client.client import Client
    from finis._protect.result import ProtectionChange


@click.command()
@protecting.target_arguments
@click.option("--uninstall", is_flag=True, help="Lift every protection, and remove the policy.")
@options.dry_run_option
@options.yes_option
@options.json_option
@options.connection_options
def command(
    args: tuple[str, ...],
    selector: str,
    everything: bool,
    all_namespaces: bool,
    uninstall: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
    connection: Connection,
) -> None:
    """Let protected objects be deleted again.

    Their owners, namespace and CRD are freed too, unless they would take along another protected
    object. Only --uninstall asks first.

    \b
      finis unprotect pvc/data -n shop
      finis unprotect --uninstall
    """
    if uninstall:
        if args or selector or everything or connection.namespace:
            raise click.UsageError(
                "--uninstall is for the whole cluster: give no objects and no -n"
            )
        change = connection.run(lambda kube: _uninstall(kube, dry_run, yes))
        protecting.report(change, "unprotect", as_json)
        return
    targets = protecting.targets_of(args, selector, everything, all_namespaces, "--uninstall")

    from finis._protect.choose import from_arguments

    async def work(kube: Client) -> ProtectionChange:
        refs = await from_arguments(
            kube._api,
            targets,
            kube.namespace,
            selector=selector,
            everywhere=all_namespaces,
            within=connection.namespace,
        )
        return await kube.unprotect(*refs, dry_run=dry_run)

    protecting.report(connection.run(work), "unprotect", as_json)


async def _uninstall(kube: Client, dry_run: bool, yes: bool) -> ProtectionChange:
    from finis._protect.lifting import uninstall

    if yes:
        return await uninstall(kube._api, dry_run=False)
    plan = await uninstall(kube._api, dry_run=True)
    if dry_run or plan.policy == "unchanged":
        return plan
    protecting.show(plan, "unprotect", output.note)
    output.confirm("Remove the policy, and every protection with it?", yes=False)
    return await uninstall(kube._api, dry_run=False, shown=plan.changed)

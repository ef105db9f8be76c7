"""`finis protect`."""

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
@click.option("--reason", metavar="TEXT", help="Why it must stay. Every refusal repeats it.")
@click.option("--list", "listing", is_flag=True, help="List what is protected.")
@options.dry_run_option
@options.yes_option
@options.json_option
@options.connection_options
def command(
    args: tuple[str, ...],
    selector: str,
    everything: bool,
    all_namespaces: bool,
    reason: str | None,
    listing: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
    connection: Connection,
) -> None:
    """Have the API server refuse to delete objects.

    It also refuses to delete what would take them along: their owners, namespace and CRD, and a
    claim's volume. The first use asks before it installs a ValidatingAdmissionPolicy, which takes
    Kubernetes 1.30 or later.

    \b
      finis protect pvc/data -n shop --reason "the only copy of the orders"
      finis protect --list
    """
    if listing:
        if args or selector or everything or reason is not None:
            raise click.UsageError("--list takes no objects and no --reason")
        connection.run(lambda kube: _list(kube, connection.namespace, as_json))
        return
    targets = protecting.targets_of(args, selector, everything, all_namespaces, "--list")
    if reason is None:
        raise click.UsageError("say why with --reason TEXT: whoever is refused will read it")

    from finis._protect.choose import from_arguments
    from finis._protect.protecting import check_reason

    check_reason(reason)

    async def work(kube: Client) -> ProtectionChange:
        refs = await from_arguments(
            kube._api,
            targets,
            kube.namespace,
            selector=selector,
            everywhere=all_namespaces,
            within=connection.namespace,
        )
        consent = yes
        if not yes:
            plan = await kube.protect(*refs, reason=reason, dry_run=True)
            if dry_run:
                return plan
            if consent := plan.policy == "installed":
                protecting.show(plan, "protect", output.note)
                output.confirm("Install the policy?", yes=False)
        return await kube.protect(*refs, reason=reason, install=consent)

    protecting.report(connection.run(work), "protect", as_json)


async def _list(kube: Client, namespace: str | None, as_json: bool) -> None:
    from finis._protect.listing import doubts, listed

    entries = await listed(kube._api, namespace)
    warnings = await doubts(kube._api, namespace)
    if as_json:
        output.print_json({"protections": [e.to_json() for e in entries], "warnings": warnings})
        return
    for entry in entries:
        output.say((str(entry.object), "bold"))
        protecting.describe(entry, output.say)
    if not entries:
        output.say(f"Nothing is protected{f' in namespace {namespace}' if namespace else ''}.")
    for warning in warnings:
        output.warn(f"{warning}\n`finis audit` has the remedy")

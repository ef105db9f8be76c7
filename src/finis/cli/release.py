"""`finis release`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from finis._base.errors import InputError
from finis._kube.targets import resolve_targets
from finis.cli import options
from finis.cli.connection import Connection
from finis.cli.serving import Serving, serving_options
from finis.cli.targets import parse_types
from finis.names import RELEASE_FINALIZER

if TYPE_CHECKING:
    from finis._base.kind import Kind
    from finis._client.client import Client
    from finis._loop.loop import Loop


@click.command()
@click.argument(
    "parent", metavar="PARENT_TYPE", required=False, shell_complete=options.complete_types
)
@click.option(
    "--child",
    "children",
    metavar="TYPE",
    multiple=True,
    shell_complete=options.complete_types,
    help="A kind of child. Repeatable.",
)
@click.option(
    "--finalizer",
    "finalizers",
    metavar="NAME",
    multiple=True,
    help="A finalizer to take off the children. Repeatable.",
)
@click.option(
    "--match-label",
    metavar="KEY",
    help="Objects whose label KEY holds the parent's name are children too.",
)
@click.option(
    "--force-delete",
    metavar="TYPE",
    multiple=True,
    shell_complete=options.complete_types,
    help="Also delete the parent's own children of this kind, with no grace period. Repeatable.",
)
@click.option(
    "--parent-finalizer",
    metavar="NAME",
    help=f"The finalizer that holds the parent.  [default: {RELEASE_FINALIZER}]",
)
@click.option(
    "--preset", type=click.Choice(["arangodb"]), help="The rule for ArangoDB's deployments."
)
@serving_options
@options.connection_options
def command(
    parent: str | None,
    children: tuple[str, ...],
    finalizers: tuple[str, ...],
    match_label: str | None,
    force_delete: tuple[str, ...],
    parent_finalizer: str | None,
    preset: str | None,
    serving: Serving,
    connection: Connection,
) -> None:
    """Release children's finalizers when their parent, or its namespace, is deleted.

    It holds each parent with a finalizer, and lets go once no child holds one of those named.
    Without -n it runs for every namespace. SIGTERM ends it cleanly.

    \b
      finis release databases --child pods --child pvc --finalizer example.com/drain
      finis release --preset arangodb
    """
    if preset and any((parent, children, finalizers, match_label, force_delete, parent_finalizer)):
        raise click.UsageError("--preset is a whole rule: give it alone, or spell the rule out")
    if not (preset or (parent and children and finalizers)):
        raise click.UsageError("give PARENT_TYPE, --child and --finalizer, or a --preset")
    for target in parse_types([parent, *children, *force_delete] if parent else []):
        if target.name:
            raise click.UsageError(f"{target.type}/{target.name} is an object: give a TYPE")

    from dataclasses import replace

    from finis.controllers.release import ARANGODB, Release, loop

    if parent is None:
        serving.run(connection, [loop(ARANGODB)])
        return
    try:
        # Names are checked before connecting; the preset's kinds stand in until TYPEs are resolved.
        named = Release(
            parent=ARANGODB.parent,
            children=ARANGODB.children,
            finalizers=finalizers,
            match_label=match_label,
            parent_finalizer=RELEASE_FINALIZER if parent_finalizer is None else parent_finalizer,
        )
    except InputError as error:
        raise click.UsageError(str(error)) from None

    async def make(kube: Client) -> list[Loop]:
        async def kinds(types: tuple[str, ...]) -> list[Kind]:
            resolved = await resolve_targets(kube._api, parse_types(types), writing=True)
            return [resource.kind for resource, _ in resolved]

        release = replace(
            named,
            parent=(await kube.resource(parent, writing=True)).kind,
            children=await kinds(children),
            force_delete=await kinds(force_delete),
        )
        return [loop(release)]

    serving.run(connection, make)

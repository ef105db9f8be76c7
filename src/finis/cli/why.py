"""`finis why`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from finis._kube.targets import resolve_targets
from finis.cli import errors, options, output
from finis.cli.connection import Connection
from finis.cli.report import show
from finis.cli.targets import parse_targets

if TYPE_CHECKING:
    from finis._client.client import Client
    from finis._diagnosis.result import Diagnosis


@click.command()
@click.argument("args", nargs=-1, metavar="TARGET", shell_complete=options.complete_targets)
@options.json_option
@options.connection_options
def command(args: tuple[str, ...], as_json: bool, connection: Connection) -> None:
    """Say why an object is still there, and how to let it go.

    Follows what the object waits for down to the root causes, and offers remedies, safest first.
    For an object that is not being deleted, it says what a delete would wait for. It changes
    nothing.

    \b
      finis why namespace/shop
      finis why -n shop pvc data
    """
    from finis._base.objects import Ref
    from finis._diagnosis.layout import explain
    from finis._diagnosis.why import diagnose

    targets = parse_targets(args)
    if len(targets) != 1 or targets[0].name is None:
        raise click.UsageError("name one object, as TYPE/NAME; `finis stuck` looks at many")

    async def work(kube: Client) -> Diagnosis:
        (resource, name), *others = await resolve_targets(kube._api, targets)
        if others or name is None:
            raise click.UsageError(f"{targets[0].type!r} stands for several types: name one")
        namespace = kube.namespace if resource.namespaced else None
        ref = Ref(resource.kind.api_version, resource.kind.kind, namespace, name)
        return (await diagnose(kube._api, [ref]))[0]

    # The server would warn of deprecated kinds that a scan reads and the user never named.
    diagnosis = connection.run(work, on_warning=lambda text: None)
    if as_json:
        output.print_json(diagnosis.to_json())
    if diagnosis.exists is None and not diagnosis.blockers:
        reason = diagnosis.unseen[0].reason if len(diagnosis.unseen) == 1 else None
        if not (as_json or reason):
            show(explain(diagnosis))
        output.complain("error", f"cannot read {diagnosis.object}{f': {reason}' if reason else ''}")
        raise click.exceptions.Exit(errors.FAILED)
    if not as_json:
        show(explain(diagnosis))

"""`finis demo`."""

from __future__ import annotations

from pathlib import Path

import click


@click.command()
@click.option(
    "--kubeconfig",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Use this file's cluster, and the kubectl on PATH, instead of a local control plane.",
)
@click.option("--context", metavar="NAME", help="Use this context of --kubeconfig.")
def command(kubeconfig: Path | None, context: str | None) -> None:
    """Watch a deletion wait, get stuck and finish.

    It starts a local control plane, which the first run downloads, and never looks at $KUBECONFIG.
    In a cluster of yours it makes the namespace finis-demo and the CRD buckets.example.com, and
    removes both.
    """
    if context is not None and kubeconfig is None:
        raise click.UsageError("--context needs --kubeconfig")
    from finis.cli.demo_story import play

    play(kubeconfig and kubeconfig.absolute(), context)

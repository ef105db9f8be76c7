"""`finis plane up|down`."""

from __future__ import annotations

from pathlib import Path

import click

from finis.cli import output

_folder = click.argument(
    "folder", metavar="[DIR]", required=False, type=click.Path(file_okay=False, path_type=Path)
)


@click.group()
def command() -> None:
    """Start or stop a local control plane.

    It is etcd, kube-apiserver and kube-controller-manager on loopback, with no kubelet. DIR holds
    its credentials, data and logs, and is by default in your cache folder.
    """


@command.command()
@_folder
@click.option("--version", metavar="1.N", help="The Kubernetes version, from 1.29 to 1.34.")
@click.option("--audit", is_flag=True, help="Keep an audit log, beside the kubeconfig.")
def up(folder: Path | None, version: str | None, audit: bool) -> None:
    """Start a control plane and print its kubeconfig's path.

    \b
        export KUBECONFIG=$(finis plane up)
    """
    from shlex import quote

    from finis.testing import _keeper

    plane, started = _keeper.up(
        (folder or _keeper.default_folder()).absolute(), version, audit=audit
    )
    running = plane.request("GET", "/version")["gitVersion"]
    output.note(f"Kubernetes {running} {'runs' if started else 'already runs'} at {plane.server}")
    output.note(("  kubectl  ", "dim"), quote(str(plane.binaries / "kubectl")))
    output.note(
        ("  to stop  ", "dim"), "finis plane down", f" {quote(str(folder))}" if folder else ""
    )
    output.say(str(plane.kubeconfig))


@command.command()
@_folder
def down(folder: Path | None) -> None:
    """Stop a control plane and remove its data."""
    from finis.testing import _keeper

    folder = (folder or _keeper.default_folder()).absolute()
    stopped = _keeper.down(folder)
    output.note(f"Stopped the control plane in {folder}" if stopped else f"None runs in {folder}")

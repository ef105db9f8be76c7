"""Completions that come from the kubeconfig or the cluster."""

from __future__ import annotations

import click

from finis.cli.options import Connection


def suggestions(
    what: str, connection: Connection, ctx: click.Context, param: click.Parameter, incomplete: str
) -> list[str]:
    return []

"""Completions that come from the kubeconfig or the cluster."""

from __future__ import annotations

import asyncio
import logging
import re
from collections.abc import Sequence
from contextlib import suppress

import click

from finis import kinds
from finis._base.errors import Error
from finis._base.resource import Resource
from finis._client.client import Client
from finis._kube.config import context_names
from finis.cli.connection import Connection

_SECONDS = 3
# A shell inserts a completion as it is, and some kinds allow almost any character in a name.
_SAFE = re.compile(r"[\w.:@/,+=-]+", re.ASCII)


def suggestions(
    what: str, connection: Connection, ctx: click.Context, param: click.Parameter, incomplete: str
) -> list[str]:
    """The words that start with `incomplete`. A failure gives none, and prints nothing."""
    logging.disable()
    earlier = ctx.params.get(param.name or "") or ()

    async def ask(kube: Client) -> list[str]:
        async with asyncio.timeout(_SECONDS):
            if what == "namespaces":
                return await _names(kube, await kube.resource(kinds.Namespace))
            return await _arguments(kube, what, earlier, incomplete)

    words: list[str] = []
    with suppress(Error, TimeoutError):
        if what == "contexts":
            words = context_names(connection.kubeconfig)
        else:
            words = connection.run(ask, on_warning=lambda warning: None)
    return sorted({word for word in words if word.startswith(incomplete) and _SAFE.fullmatch(word)})


async def _arguments(kube: Client, what: str, earlier: Sequence[str], incomplete: str) -> list[str]:
    type_, slash, _ = incomplete.partition("/")
    if slash and what != "types":
        names = await _names(kube, await kube.resource(type_))
        return [word for name in names if (word := f"{type_}/{name}") not in earlier]
    if what == "targets" and earlier and "/" not in earlier[0]:
        names = await _names(kube, await kube.resource(earlier[0].partition(",")[0]))
        return [name for name in names if name not in earlier[1:]]
    before, comma, _ = incomplete.rpartition(",")
    resources, _ = await kube.resources()
    return [before + comma + resource.name for resource in resources if "delete" in resource.verbs]


async def _names(kube: Client, resource: Resource) -> list[str]:
    names: list[str] = []
    async for page in kube._api.pages(resource, kube.namespace, metadata_only=True):
        names += (obj.name for obj in page.objects)
    return names

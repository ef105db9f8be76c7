"""A Controller whose objects each have a file and a child, with replica.py's log of handlers."""

import asyncio
import os
from contextlib import contextmanager
from pathlib import Path

from replica import note

import finis
from finis.kinds import ConfigMap, Secret, ServiceAccount

FILES = Path(os.environ["JOURNAL"]).with_name("files")


@contextmanager
def noted(obj):
    note("begin", obj)
    try:
        yield
    finally:
        note("end", obj)


async def provision(obj, ctx):
    account = ctx.get(ServiceAccount, "default")
    with noted(obj):
        (FILES / obj.uid).touch()
        await asyncio.sleep(0.02)
    metadata = {"name": obj.name, "labels": {"account": account.uid}}
    ctx.child({"apiVersion": "v1", "kind": "Secret", "metadata": metadata})
    ctx.recheck(float(os.environ["EVERY"]))


async def remove(obj, ctx):
    with noted(obj):
        await asyncio.sleep(0.02)
        (FILES / obj.uid).unlink(missing_ok=True)
    return finis.DONE


sharded = finis.Controller(
    "sharded",
    ConfigMap,
    reconcile=provision,
    owns=[Secret],
    reads=[ServiceAccount],
    finalizers=[finis.Finalizer("example.com/file", remove)],
    when="load",
)

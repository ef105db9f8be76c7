"""The life-cycle job on finis, with its default settings and only warnings logged."""

import os
from pathlib import Path

import finis
from finis.kinds import ConfigMap

STORE = Path(os.environ["STORE"])
Thing = finis.Kind("bench.finis.test/v1", "Thing")


async def make(thing, ctx):
    # A reconcile runs again once its child exists, where the peers' handlers run once.
    if not (file := STORE / thing.uid).exists():
        file.write_text(thing.name)
    child = {"metadata": {"name": thing.name}, "data": {"file": thing.uid}}
    ctx.child({"apiVersion": "v1", "kind": "ConfigMap", **child})
    ctx.status["file"] = thing.uid


async def remove(thing, ctx):
    (STORE / thing.uid).unlink(missing_ok=True)
    return finis.DONE


things = finis.Controller(
    "things",
    Thing,
    reconcile=make,
    owns=[ConfigMap],
    finalizers=[finis.Finalizer("bench.finis.test/file", remove)],
)
finis.run(things, namespace=os.environ["NAMESPACE"], log_level="warning")

"""The life-cycle job on finis, with its default settings and only warnings logged."""

import os
from pathlib import Path

from wanted import KINDS, children

import finis

STORE = Path(os.environ["STORE"])
Thing = finis.Kind("bench.finis.test/v1", "Thing")


async def make(thing, ctx):
    # A reconcile runs on each change and each start, where the peers' handlers run once.
    if not (file := STORE / thing.uid).exists():
        file.write_text(thing.name)
    for child in children(thing.name, thing.uid, thing.spec):
        ctx.child(child)
    ctx.status["file"] = thing.uid


async def remove(thing, ctx):
    (STORE / thing.uid).unlink(missing_ok=True)
    return finis.DONE


things = finis.Controller(
    "things",
    Thing,
    reconcile=make,
    owns=[getattr(finis.kinds, kind) for kind in KINDS],
    finalizers=[finis.Finalizer("bench.finis.test/file", remove)],
)
finis.run(things, namespace=os.environ["NAMESPACE"], log_level="warning")

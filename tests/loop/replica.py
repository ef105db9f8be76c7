"""An operator whose handlers keep their own log: a line as each pass begins, and one as it ends.

It touches every ConfigMap labelled `load` again and again, so that there is always work under way.
"""

import asyncio
import os
import time

import finis
from finis.kinds import ConfigMap

NAME = os.environ["REPLICA"]
journal = os.open(os.environ["JOURNAL"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note(event, key):
    os.write(journal, f"{time.time()} {NAME} {event} {key.name}\n".encode())


async def handle(key, ctx):
    obj = ctx.cache(ConfigMap).get(key.name, namespace=key.namespace)
    if obj is None:
        return None
    note("begin", key)
    try:
        match obj.labels["load"]:
            case "thread":
                await asyncio.to_thread(time.sleep, 3600)
            case "block":
                time.sleep(3600)
        await asyncio.sleep(0.05)
        await ctx.kube.patch(obj, {"data": {"by": NAME, "at": str(time.time())}})
    finally:
        note("end", key)
    return float(os.environ.get("EVERY", 0.3))


loop = finis.Loop("replica", [ConfigMap], handle, selector="load", sharding="cache")

"""Hold every ConfigMap of a namespace in a Loop's cache, read each in a pass, and say how many.

With --metadata it holds metadata alone. With --list a handler also lists the whole cache.
"""

import os
import sys

import finis
from finis.kinds import ConfigMap

read = 0


async def handle(key, ctx):
    global read
    read += bool(ctx.cache(ConfigMap).get(key.name, namespace=key.namespace))
    if key.name == "last":
        held = len(ctx.cache(ConfigMap).list()) if "--list" in sys.argv else read
        print("cached", held, flush=True)


loop = finis.Loop("cache", [ConfigMap], handle, metadata_only="--metadata" in sys.argv)
finis.run(loop, namespace=os.environ["NAMESPACE"], log_level="warning")

"""Hold every ConfigMap of a namespace in a Loop's cache, whole or as metadata, and say how many."""

import os
import sys

import finis
from finis.kinds import ConfigMap


async def handle(key, ctx):
    if key.name == "last":
        print("cached", len(ctx.cache(ConfigMap).list()), flush=True)


loop = finis.Loop("cache", [ConfigMap], handle, metadata_only="--metadata" in sys.argv)
finis.run(loop, namespace=os.environ["NAMESPACE"], log_level="warning")

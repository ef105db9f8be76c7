"""A Loop that deletes ConfigMaps once they are older than their label says, in seconds.

kubectl label configmap scratch example.com/ttl=3600
finis run examples/expiry.py
"""

import logging
from datetime import UTC, datetime

import finis
from finis.kinds import ConfigMap, Event

TTL = "example.com/ttl"


async def expire(key: finis.Key, ctx: finis.LoopContext) -> float | None:
    obj = ctx.cache(ConfigMap).get(key.name, namespace=key.namespace)
    if obj is None or obj.created is None or obj.deleting:
        return None
    if not obj.labels[TTL].isdecimal():
        await ctx.kube.event(obj, "BadTtl", f"{TTL} must be a number of seconds", warning=True)
        return None
    left = int(obj.labels[TTL]) - (datetime.now(UTC) - obj.created).total_seconds()
    if left > 0:
        return left
    # The cache may be a moment behind: if someone has just raised the TTL, this fails.
    await ctx.kube.delete(obj, if_unchanged=True)
    logging.info("expired")
    return None


expiry = finis.Loop(
    "expiry",
    [ConfigMap],
    expire,
    selector=TTL,
    metadata_only=True,
    sharding="cache",
    rules=[{"kind": ConfigMap, "verbs": ["delete"]}, {"kind": Event, "verbs": ["create"]}],
)

if __name__ == "__main__":
    finis.run(expiry)

"""Bugs to plant in the example operator, to show that the checker can fail."""

import asyncio
import os

import finis
from bench.chaos.plan import FOREIGN
from finis._loop.election import Election


def plant(bug: str, provision, remove):
    """The handlers with that bug; with none, as they are."""

    def forgets(bucket, ctx):
        return finis.DONE

    def never_ends(bucket, ctx):
        raise finis.Wait("for something that never comes", seconds=5)

    def makes_two(bucket, ctx):
        provision(bucket, ctx)
        metadata = {"name": f"{bucket.name}-{bucket.generation}"}
        ctx.child({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})

    def clears_finalizers(bucket, ctx):
        ctx.sync_kube.remove_finalizer(bucket, FOREIGN)
        return remove(bucket, ctx)

    def is_forced(bucket, ctx):
        """No bug, but a way to make orphans: its finalizer comes off behind the runtime's back."""
        if not (os.environ["CHAOS_REPLICA"] and ctx.sync_kube.refresh(bucket)):
            return remove(bucket, ctx)
        others = [name for name in bucket.finalizers if name != "example.com/storage"]
        metadata = {"finalizers": others, "resourceVersion": bucket.resource_version}
        ctx.sync_kube.patch(bucket, {"metadata": metadata})
        raise finis.Wait("for nothing", seconds=1)

    async def at_once(election):
        pass

    if bug == "no-lease":
        # A standby that takes itself for the leader.
        Election.stand_by, Election.leading = at_once, True
        keep = Election.keep
        Election.keep = lambda self: keep(self) if self.deadline else asyncio.Event().wait()
    return {
        "leak": (provision, forgets),
        "forced": (provision, is_forced),
        "stuck": (provision, never_ends),
        "duplicate": (makes_two, remove),
        "foreign": (provision, clears_finalizers),
    }.get(bug, (provision, remove))

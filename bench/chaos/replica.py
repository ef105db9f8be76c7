"""One replica: the finis command, with a line in a log as each pass and each handler begins.

python -m bench.chaos.replica ARGUMENTS...
"""

import ctypes
import os
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path

import finis
from bench.chaos.plan import DRAIN, OUTAGE
from finis.cli import main

# How long a stalled watch goes unnoticed. At the default, other faults would end most stalls.
WATCH_TIMEOUT = 10
# This write keeps the interpreter's lock, so that logging puts no wait before what it logs.
_write = ctypes.PyDLL(None).write


def note(namespace: str | None, name: str, uid: str) -> None:
    line = f"{time.time()} {namespace}/{name} {uid}\n".encode()
    # Standard output is the log, and finis writes to standard error.
    _write(1, b"pass " + line, len(line) + 5)


def _log_passes() -> None:
    check = finis.Loop.__post_init__

    def wrap(loop: finis.Loop) -> None:
        check(loop)
        handle = loop.handle

        async def logged(key: finis.Key, ctx: finis.LoopContext) -> float | None:
            obj = key.kind in loop.kinds and ctx.cache(key.kind).get(
                key.name, namespace=key.namespace
            )
            # Loops that every shard runs, such as that of holds, claim no object.
            if loop.sharding != "none":
                note(key.namespace, key.name, obj.uid if obj else "-")
            return await handle(key, ctx)

        object.__setattr__(loop, "handle", logged)

    finis.Loop.__post_init__ = wrap


def _fail_during(outage: str) -> None:
    """The file is there while the outage lasts, and counts the calls that it has failed."""
    try:
        file = os.open(Path.home() / outage, os.O_WRONLY | os.O_APPEND)
    except FileNotFoundError:
        return
    os.write(file, b".")
    os.close(file)
    raise OSError(OUTAGE)


def _split_topics() -> None:
    """Two parts run `finis topic` in one cluster, each for the Topics with its label."""
    from finis.controllers import topic

    whole, when = topic.controller, f"part={os.environ['CHAOS_PART']}"
    topic.controller = lambda settings: replace(whole(settings), when=when)


def release() -> finis.Loop:
    """The rule that the replicas get as flags, for `finis orphans`."""
    from finis.controllers.release import Release, loop

    rule = Release(
        parent=finis.Kind("release.example.com/v1", "Database"),
        children=[finis.kinds.ConfigMap],
        finalizers=[DRAIN],
        match_label="database",
    )
    return loop(rule)


def buckets() -> finis.Controller:
    """The example's handlers, on a kind of this part's own, for the objects not labelled out."""
    from bench.chaos.plants import plant
    from examples import buckets as example

    def logged(handler):
        def call(bucket, ctx):
            note(bucket.namespace, bucket.name, bucket.uid)
            _fail_during("outage")
            result = handler(bucket, ctx)
            _fail_during("late-outage")
            return result

        return call

    part, [storage] = os.environ["CHAOS_PART"], example.buckets.finalizers
    reconcile, cleanup = plant(os.environ["CHAOS_PLANT"], example.provision, example.remove)
    return replace(
        example.buckets,
        name=part,
        kind=finis.Kind(f"{part}.example.com/v1", "Bucket", spec=example.BucketSpec),
        when="scope=in",
        reconcile=logged(reconcile),
        finalizers=[replace(storage, cleanup=logged(cleanup))],
    )


if __name__ == "__main__":
    # As in a Pod, the Lease's holder then begins with the replica's name.
    socket.gethostname = lambda: os.environ["CHAOS_REPLICA"]
    finis.connect.__wrapped__.__kwdefaults__["watch_timeout"] = WATCH_TIMEOUT
    _log_passes()
    if "topic" in sys.argv:
        _split_topics()
    sys.exit(main())

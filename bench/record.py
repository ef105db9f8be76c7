"""What the record of young objects costs in the life-cycle job.

    python -m bench.record [--objects 5000]

It runs the job with a tenth of the objects and then with all, and watches the record's Secrets.
Each event is one write, and its size is what etcd stored for it. It exits with 1 if the larger run
takes over 0.3 writes a life, or over 12 times the smaller one's bytes.
"""

import argparse
import asyncio
import json
import sys
import time

from bench import lifecycle
from finis.kinds import Secret
from finis.names import RECORD_LABEL
from finis.testing import ControlPlane
from tests.support import until

MOST_WRITES, MOST_GROWTH = 0.3, 12


async def cost(plane, objects):
    async with lifecycle.started(plane, "finis") as job:
        sizes, versions = [], {}

        async def observe():
            async for change in job.kube.watch(Secret, selector=RECORD_LABEL):
                secret = change.object
                versions[secret.name] = secret.resource_version
                if not change.listed:
                    sizes.append(len(json.dumps(secret.to_dict(), separators=(",", ":"))))

        async def caught_up():
            secrets = await job.kube.list(Secret, selector=RECORD_LABEL)
            return secrets and versions == {s.name: s.resource_version for s in secrets}

        observer = asyncio.create_task(observe())
        await until(caught_up)
        began = time.monotonic()
        await job.life(objects)
        seconds = time.monotonic() - began
        await until(caught_up)
        observer.cancel()
    result = {
        "writes_per_life": round(len(sizes) / objects, 3),
        "bytes": sum(sizes),
        "largest_write": max(sizes),
        "wall_s": round(seconds, 1),
    }
    print(f"{objects} lives: {json.dumps(result)}", file=sys.stderr, flush=True)
    return result


def measure(plane, objects):
    few, many = (asyncio.run(cost(plane, number)) for number in (objects // 10, objects))
    return {objects // 10: few, objects: many, "growth": round(many["bytes"] / few["bytes"], 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=5000)
    objects = parser.parse_args().objects
    with ControlPlane() as plane:
        lifecycle.prepare(plane)
        result = measure(plane, objects)
    print(f"record: {json.dumps(result)}")
    return int(result[objects]["writes_per_life"] > MOST_WRITES or result["growth"] > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())

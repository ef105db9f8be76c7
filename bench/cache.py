"""The peak memory of a process that caches many ConfigMaps of 2 KiB each.

python -m bench.cache [--objects 10000]
"""

import argparse
import asyncio
import secrets

import finis
from bench.measured import Measured
from finis.testing import ControlPlane
from tests.support import eventually, new_namespace

PROGRAMS = {
    "finis": ["cache_finis.py"],
    "finis, metadata only": ["cache_finis.py", "--metadata"],
    "finis, listed by a handler": ["cache_finis.py", "--list"],
    "official client": ["cache_official.py"],
    "official client, in pages": ["cache_official.py", "--paged"],
}


async def fill(plane, namespace, objects):
    # The namespace has one already.
    names = [*(f"c{number}" for number in range(objects - 2)), "last"]
    async with finis.connect(plane.kubeconfig, namespace=namespace) as kube:
        await asyncio.gather(
            *(
                kube.create(
                    {
                        "apiVersion": "v1",
                        "kind": "ConfigMap",
                        "metadata": {"name": name, "labels": {"app": "bench"}},
                        "data": {"blob": secrets.token_hex(1024)},
                    }
                )
                for name in names
            )
        )


def measure(plane, objects):
    namespace, peaks = new_namespace(plane, "cache"), {}
    asyncio.run(fill(plane, namespace, objects))
    for name, program in PROGRAMS.items():
        with Measured(plane, namespace, *program, peer="official" in name) as process:
            eventually(lambda: f"cached {objects}" in process.output, timeout=600)
            peaks[name] = round(process.mebibytes(), 1)
    return peaks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=10_000)
    with ControlPlane() as control_plane:
        print("MiB:", measure(control_plane, parser.parse_args().objects))

"""`make bench`: finis beside its peers, on one control plane, and the README's chart of it."""

import asyncio
import json
import subprocess
import sys

from bench import cache, lifecycle
from bench.chart import draw
from finis.testing import ControlPlane
from tests.support import ROOT


def report(title, result):
    print(f"{title}: {json.dumps(result)}", flush=True)
    return result


def main():
    lives = {}
    with ControlPlane(audit=True) as plane:
        lifecycle.prepare(plane)

        def run(job, name, objects):
            return report(
                f"{job.__name__}, {objects}, {name}", asyncio.run(job(plane, name, objects))
            )

        for objects in (1000, 5000):
            for name in lifecycle.OPERATORS:
                lives[name] = run(lifecycle.life, name, objects)
        run(lifecycle.life, "finis", 10_000)
        run(lifecycle.rounds, "finis", 250)
        races = {name: run(lifecycle.race, name, 1500) for name in lifecycle.OPERATORS}
        report("cache of 10000, MiB", cache.measure(plane, 10_000))
    panels = {
        "CPU seconds, 5,000 lives": {name: life["cpu_s"] for name, life in lives.items()},
        "Peak MiB, 5,000 lives": {name: life["peak_mib"] for name, life in lives.items()},
        "Leaks, 1,500 racing deletes": {name: race["leaked"] for name, race in races.items()},
    }
    (ROOT / "docs/performance.svg").write_text(draw(panels))
    commands = ([sys.executable, "-m", f"bench.{name}"] for name in ("delete", "sweep", "startup"))
    return max(subprocess.run(command, cwd=ROOT).returncode for command in commands)


if __name__ == "__main__":
    sys.exit(main())

"""`make bench`: finis beside its peers, on one control plane, and the README's chart of it."""

import asyncio
import json
import statistics
import subprocess
import sys
from collections import defaultdict

from bench import cache, lifecycle
from bench.chart import draw
from finis.testing import ControlPlane
from tests.support import ROOT

# A shared machine's speed drifts by a fifth within minutes, so the programs take turns.
TURNS = 3
LIVES = [(n, name) for n in (1000, 5000) for name in lifecycle.OPERATORS] + [(10_000, "finis")]


def report(title, result):
    print(f"{title}: {json.dumps(result)}", flush=True)
    return result


def median(runs):
    return {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}


def main():
    runs = defaultdict(list)
    with ControlPlane(audit=True) as plane:
        lifecycle.prepare(plane)

        def run(job, name, objects):
            return report(
                f"{job.__name__}, {objects}, {name}", asyncio.run(job(plane, name, objects))
            )

        for objects, name in LIVES * TURNS:
            runs[objects, name].append(run(lifecycle.life, name, objects))
        for (objects, name), each in runs.items():
            report(f"median life, {objects}, {name}", median(each))
        run(lifecycle.rounds, "finis", 250)
        races = {name: run(lifecycle.race, name, 1500) for name in lifecycle.OPERATORS}
        report("cache of 10000, MiB", cache.measure(plane, 10_000))
    lives = {name: median(runs[5000, name]) for name in lifecycle.OPERATORS}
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

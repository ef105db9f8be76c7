"""`make bench`: finis beside its peers, the README's chart of that, and every other benchmark."""

import asyncio
import json
import subprocess
import sys

from bench import cache, lifecycle
from bench.chart import draw
from tests.support import ROOT

LIVES = 5000
# Each exits with 1 if it misses its target.
OTHERS = "scaling record delete sweep stuck audit protect linear startup"


def report(title, result):
    print(f"{title}: {json.dumps(result)}", flush=True)
    return result


def chart(lives, number):
    panels = {
        f"{title}, {number:,} lives": {name: life[figure] for name, life in lives.items()}
        for title, figure in (("CPU seconds", "cpu_s"), ("Peak MiB", "peak_mib"))
    }
    (ROOT / "docs/performance.svg").write_text(draw(panels))


def main():
    with lifecycle.new_plane() as plane:
        lifecycle.prepare(plane)

        def run(job, names, objects, realistic=False):
            figures = asyncio.run(lifecycle.together(job, plane, names, objects, realistic))
            return report(f"{job.__name__}, {objects}{', realistic' * realistic}", figures)

        chart(run(lifecycle.life, list(lifecycle.OPERATORS), LIVES), LIVES)
        run(lifecycle.life, list(lifecycle.OPERATORS), LIVES, realistic=True)
        run(lifecycle.restart, ["finis", "kopf"], 10_000)
        report("rounds", asyncio.run(lifecycle.rounds(plane, "finis", 250)))
        for name in ("floor", "finis", "kopf"):
            report(f"race, {name}", asyncio.run(lifecycle.race(plane, name, 1500)))
        report("cache of 10000, MiB", cache.measure(plane, 10_000))
    commands = ([sys.executable, "-m", f"bench.{name}"] for name in OTHERS.split())
    return max(subprocess.run(command, cwd=ROOT).returncode for command in commands)


if __name__ == "__main__":
    sys.exit(main())

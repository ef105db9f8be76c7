"""Time `finis sweep` against `xargs kubectl patch`, each on the same number of ConfigMaps.

python bench/sweep.py [--objects 300] [--rounds 3]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from finis.testing import ControlPlane

FINALIZER = "example.com/stale"
FINIS = Path(sys.executable).with_name("finis")
PATCH = '{"metadata":{"finalizers":null}}'


def timed(plane: ControlPlane, namespace: str, objects: int, command: str) -> float:
    """Seconds from the start of a shell command to its end, in a fresh namespace."""
    path = f"/api/v1/namespaces/{namespace}/configmaps"
    plane.request("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})
    for number in range(objects):
        metadata = {"name": f"c{number}", "labels": {"bench": "1"}, "finalizers": [FINALIZER]}
        plane.request("POST", path, {"metadata": metadata, "data": {"key": "value"}})
    with tempfile.TemporaryDirectory() as home:
        environment = plane.environment() | {"NS": namespace, "XDG_STATE_HOME": home}
        started = time.perf_counter()
        subprocess.run(command, shell=True, env=environment, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - started
    if any(item["metadata"].get("finalizers") for item in plane.request("GET", path)["items"]):
        raise SystemExit(f"finalizers remain after: {command}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    commands = {
        "kubectl": "kubectl get cm -n $NS -l bench -o name"
        f" | xargs -I{{}} kubectl patch -n $NS {{}} --type merge -p '{PATCH}'",
        "finis": f"'{FINIS}' sweep cm -n $NS --finalizer {FINALIZER} --yes",
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    with ControlPlane() as plane:
        for round_ in range(options.rounds):
            for name, command in commands.items():
                times[name].append(timed(plane, f"{name}-{round_}", options.objects, command))
    for name, seconds in times.items():
        each = ", ".join(f"{value:.2f}" for value in seconds)
        print(f"{name:8} median {statistics.median(seconds):6.2f} s  ({each})")
    ratio = statistics.median(times["kubectl"]) / statistics.median(times["finis"])
    print(f"finis is {ratio:.1f} times as fast")


if __name__ == "__main__":
    main()

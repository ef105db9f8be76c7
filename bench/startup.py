"""How long `finis --help` takes, beside `kubectl version --client`.

    python bench/startup.py [--rounds 100]

It exits 1 if the ratio of the medians is over 1.5.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

from finis.testing import ControlPlane


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    rounds = parser.parse_args().rounds
    with ControlPlane() as plane:
        kubectl = plane.binaries / "kubectl"
    finis = Path(sys.executable).with_name("finis")
    commands = {
        "kubectl version --client": [kubectl, "version", "--client"],
        "finis --help": [finis, "--help"],
        "finis delete --help": [finis, "delete", "--help"],
    }
    times = {name: [] for name in commands}
    # In turns, so that a change in the machine's load falls on all alike.
    for _ in range(rounds):
        for name, command in commands.items():
            started = time.perf_counter()
            subprocess.run(command, stdout=subprocess.DEVNULL, env={}, check=True)
            times[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    base = medians["kubectl version --client"]
    for name, median in medians.items():
        print(f"{name:26} {median * 1000:6.0f} ms  {median / base:.2f}")
    return medians["finis --help"] > 1.5 * base


if __name__ == "__main__":
    sys.exit(main())

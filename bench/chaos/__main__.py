"""Run the fault campaign, and exit with 1 if the checker finds anything."""

import argparse
import dataclasses
import gc
import json
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from bench.chaos.campaign import Result, Settings, campaign
from bench.chaos.plan import SHARES, divide

_LIVES_A_SECOND = 25
_FINDINGS_SHOWN = 10


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.chaos", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1)
    add("--lives", type=_count, default=10_000)
    add("--faults", type=_count, default=500)
    add("--only", action="append", choices=SHARES, help="a target; repeatable (default: all)")
    add(
        "--seconds",
        type=_count,
        help=f"to begin the lives in (default: {_LIVES_A_SECOND} a second)",
    )
    add("--lease", type=_count, default=Settings.lease_seconds, help="its duration, in seconds")
    add("--totals", type=Path, help="add this run to a file, and print the totals of all in it")
    given = parser.parse_args()
    if given.lease < 2:
        parser.error("a Lease lasts at least 2 seconds")
    if given.totals and not given.totals.parent.is_dir():
        parser.error(f"there is no folder {given.totals.parent}")

    parts = divide(given.lives, given.faults, list(dict.fromkeys(given.only or SHARES)))
    seconds = given.seconds or given.lives / _LIVES_A_SECOND
    settings = Settings(given.seed, seconds, given.lease, ends_on_sigterm=True)
    # The record only grows, and each walk over it would stall the proxies.
    gc.set_threshold(50_000, 20, 100)
    folder = Path(tempfile.mkdtemp(prefix="finis-chaos-"))
    print(f"seed {given.seed}, logs in {folder}", file=sys.stderr)
    began = time.monotonic()
    results = campaign(parts, settings, folder, lambda line: print(line, file=sys.stderr))
    _show(results)
    print(f"seed {given.seed} took {(time.monotonic() - began) / 60:.1f} minutes")
    if given.totals:
        with given.totals.open("a") as file:
            file.writelines(json.dumps(dataclasses.asdict(result)) + "\n" for result in results)
        print(f"\nAll runs in {given.totals}:")
        _show([Result(**json.loads(line)) for line in given.totals.read_text().splitlines()])
    if failed := any(result.findings for result in results):
        print(f"\nThe logs and the record are kept in {folder}")
    else:
        shutil.rmtree(folder)
    return int(failed)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _show(results: list[Result]) -> None:
    columns = {
        "lives": lambda result: result.lives,
        "faults": lambda result: sum(result.faults.values()),
        "namespaces": lambda result: result.namespaces,
        "passes": lambda result: result.passes,
        "overtaken": lambda result: result.overtaken,
        "orphans": lambda result: result.orphans,
        "needed": lambda result: result.needed,
        "findings": lambda result: len(result.findings),
    }
    print(f"{'':10}" + "".join(f"{name:>11}" for name in columns))
    for part in (*dict.fromkeys(result.part for result in results), "total"):
        chosen = [result for result in results if part in (result.part, "total")]
        print(f"{part:10}" + "".join(f"{sum(map(c, chosen)):>11}" for c in columns.values()))
    faults = sum((Counter(result.faults) for result in results), Counter())
    print("faults:", ", ".join(f"{count} {name}" for name, count in faults.most_common()) or "none")
    for result in results:
        for sort, detail in result.findings[:_FINDINGS_SHOWN]:
            print(f"{sort.upper()}: {detail}")
        if len(result.findings) > _FINDINGS_SHOWN:
            print(f"and {len(result.findings) - _FINDINGS_SHOWN} more in {result.part}")


if __name__ == "__main__":
    sys.exit(main())

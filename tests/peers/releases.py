"""`capward bench` of this checkout and of another release, in turns.

python -m tests.peers.releases OTHER/.venv/bin/capward
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median

FIGURES = ("jobs_per_second", "idle_p50_ms", "idle_p99_ms")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.peers.releases", description=__doc__)
    parser.add_argument("other", type=Path, help="the other release's `capward` command")
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--jobs", default="30000", help="in each of a turn's two rounds")
    asked = parser.parse_args()
    ours, theirs = [], []
    sides = [(Path(sys.executable).with_name("capward"), ours), (asked.other, theirs)]
    for turn in range(asked.turns):
        for command, found in sides[:: -1 if turn % 2 else 1]:
            options = ("--json", "--rounds", "2", "--jobs", asked.jobs)
            printed = subprocess.check_output([command, "bench", *options])
            found.append(json.loads(printed))
    for name in FIGURES:
        this, other = ([run[name] for run in runs] for runs in (ours, theirs))
        ratios = sorted(a / b for a, b in zip(this, other, strict=True))
        print(
            f"{name}: {median(this):.1f} here, {median(other):.1f} there; "
            f"ratio {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    main()

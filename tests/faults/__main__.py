"""Run jobs while parts of a mesh are killed and paused, and then check the history."""

import argparse
import logging
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.faults import summary
from tests.faults.checker import Checker
from tests.faults.history import History
from tests.faults.run import Options, plan, run
from tests.faults.unguarded.sitecustomize import GUARDS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1)
    add("--faults", type=int, default=24)
    add("--cluster", action="store_true", help="on three NATS nodes")
    add("--replicas", type=int, default=1, help="of each service; a fault strikes one of them")
    add("--rate", type=float, default=20, help="jobs a second")
    add("--placed", action="store_true", help="put the busiest topic under a placement policy")
    add("--only", nargs="+", default=(), metavar="WORD", help="such as pause, redis or kill-nats")
    add("--without", nargs="+", default=(), choices=GUARDS, help="remove these guards")
    add("--keep", action="store_true", help="keep the folder even if nothing was violated")
    add("--check", type=Path, metavar="FILE", help="only check the history.json of an earlier run")
    asked = parser.parse_args()
    if asked.check:
        return report(History.load(asked.check))
    if not (faults := plan(asked.seed, asked.faults, asked.cluster, asked.only)):
        parser.error("that leaves no fault to play")
    if asked.rate <= 0:
        parser.error("--rate must be above 0")
    directory = Path(tempfile.mkdtemp(prefix="capward-faults-"))
    logging.basicConfig(filename=directory / "harness.log", format="%(asctime)s %(message)s")
    tell = partial(print, file=sys.stderr, flush=True)
    tell(f"data, logs and history: {directory}")
    options = Options(
        asked.seed, asked.cluster, asked.replicas, asked.rate, tuple(asked.without), asked.placed
    )
    code = report(run(directory, faults, options, tell))
    if not code and not asked.keep:
        shutil.rmtree(directory)
    return code


def report(history):
    checker = Checker(history)
    print(*summary.lines(checker), sep="\n")
    return 1 if checker.violations() else 0


if __name__ == "__main__":
    sys.exit(main())

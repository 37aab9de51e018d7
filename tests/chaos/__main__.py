"""Runs jobs under faults on real local processes, and checks the guarantees. Exits with 1 if one was broken."""

import argparse
import functools
import shutil
import sys
import tempfile
from pathlib import Path

import uvloop

from tests.chaos import resumes, rounds
from tests.chaos.topologies import TOPOLOGIES

_SHOWN = 30


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--rollouts", type=int, default=15_000)
    parser.add_argument("--faults", type=int, default=55)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--topologies", nargs="+", choices=TOPOLOGIES, default=list(TOPOLOGIES), help="of Redis")
    parser.add_argument("--at-once", type=int, default=1, help="how many rounds to run side by side")
    parser.add_argument("--trainer-kills", type=int, help="in place of the usual run, kill a trainer this many times")
    given = parser.parse_args()
    if min(given.rollouts, given.faults, given.at_once) < 1:
        parser.error("--rollouts, --faults and --at-once must be at least 1")
    if given.trainer_kills is not None and given.trainer_kills < 1:
        parser.error("--trainer-kills must be at least 1")
    folder, say = Path(tempfile.mkdtemp(prefix="rollyard-chaos-")), functools.partial(print, flush=True)
    say(f"logs and data are in {folder}, which is kept if the run fails")
    if given.trainer_kills:
        tally, violations = uvloop.run(resumes.run(folder, given.trainer_kills, given.seed, say))
    else:
        planned = rounds.divide(given.rollouts, given.faults, given.seed, given.topologies)
        tally, violations = rounds.run_all(folder, planned, given.at_once, say)
    for name, count in sorted(tally.items()):
        say(f"{count:>9,}  {name}")
    for rule, detail in violations[:_SHOWN]:
        say(f"{rule}: {detail}")
    say(f"{len(violations):>9,}  violations")
    if violations:
        sys.exit(1)
    shutil.rmtree(folder)


main()

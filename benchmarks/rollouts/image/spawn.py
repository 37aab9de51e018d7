"""`spawn.py COUNT AT_ONCE` starts the agent as bare processes: no queue, no scratch folder and no log."""

import os
import sys


def main(count: int, at_once: int) -> None:
    for number in range(count):
        if number >= at_once:
            wait_for_one()
        env = {**os.environ, "JOB_COMPLETION_INDEX": str(number)}
        os.posix_spawn(sys.executable, [sys.executable, "agent.py"], env)
    for _ in range(min(count, at_once)):
        wait_for_one()


def wait_for_one() -> None:
    _, status = os.wait()
    if status != 0:
        sys.exit("an agent failed")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

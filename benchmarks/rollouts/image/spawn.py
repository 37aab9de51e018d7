"""`spawn.py COUNT AT_ONCE` starts the agent as bare processes: no queue, no scratch folder and no log."""

import os
import sys


def main(count: int, at_once: int) -> None:
    for number in range(count + at_once):
        if number >= at_once and os.wait()[1]:
            sys.exit("an agent failed")
        if number < count:
            env = {**os.environ, "JOB_COMPLETION_INDEX": str(number)}
            os.posix_spawn(sys.executable, [sys.executable, "agent.py"], env)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

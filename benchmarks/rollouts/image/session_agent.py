"""The trivial agent under Session. With the argument `clock`, its reward is the time at which it started."""

import sys
import time

import rollyard


async def number(attempt: rollyard.Attempt) -> float:
    return float(attempt.input["number"])


async def clock(_: rollyard.Attempt) -> float:
    return time.time()


if __name__ == "__main__":
    rollyard.run_agent(clock if sys.argv[1:] == ["clock"] else number)

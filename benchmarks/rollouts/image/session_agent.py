"""The trivial agent under Session. With the argument `clock`, its reward is the time at which it started."""

import sys
import time
from typing import Any

import rollyard


async def number(attempt: Any) -> float:
    return float(attempt.input["number"])


async def clock(_: Any) -> float:
    return time.time()


if __name__ == "__main__":
    rollyard.run_agent(clock if sys.argv[1:] == ["clock"] else number)

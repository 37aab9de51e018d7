"""`spawn.py COUNT AT_ONCE spawn|fork` starts the agent as bare processes: no queue, scratch folder or log."""

import gc
import os
import ssl
import sys
import urllib.request
from collections.abc import Callable
from pathlib import Path
from types import CodeType


def main(count: int, at_once: int, start: Callable[[int], None]) -> None:
    for number in range(count):
        if number >= at_once:
            wait_for_one()
        start(number)
    for _ in range(min(count, at_once)):
        wait_for_one()


def spawn(number: int) -> None:
    env = {**os.environ, "JOB_COMPLETION_INDEX": str(number)}
    os.posix_spawn(sys.executable, [sys.executable, "agent.py"], env)


def load_agent() -> CodeType:
    """Does all that can be done once."""
    code = compile(Path("agent.py").read_bytes(), "agent.py", "exec")
    exec(code, {"__name__": "agent"})
    context = ssl.create_default_context()
    vars(ssl)["_create_default_https_context"] = lambda: context
    urllib.request.Request(os.environ["SINK_URL"]).host.encode("idna")
    gc.freeze()
    return code


def preload() -> Callable[[int], None]:
    """Returns what forks an agent."""
    code = load_agent()

    def fork(number: int) -> None:
        if not os.fork():
            os.environ["JOB_COMPLETION_INDEX"] = str(number)
            exec(code, {"__name__": "__main__"})
            os._exit(0)

    return fork


def wait_for_one() -> None:
    _, status = os.wait()
    if status != 0:
        sys.exit("an agent failed")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), preload() if sys.argv[3] == "fork" else spawn)

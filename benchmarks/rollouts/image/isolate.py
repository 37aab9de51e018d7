"""`isolate.py COUNT AT_ONCE` forks the agent as `spawn.py` does, and keeps the promises of Process that cost the most.

Each agent has a process group, a folder, an input file and a log, and its exit handlers run. There is no queue.
"""

# Paths are text here, since a floor should not pay for pathlib.
# ruff: noqa: PTH102, PTH106, PTH108, PTH123
import atexit
import gc
import os
import selectors
import signal
import sys
import tempfile
from contextlib import suppress
from typing import NamedTuple

from spawn import load_agent  # type: ignore[import-not-found]

_LOG_TAIL_BYTES = 8192


class Running(NamedTuple):
    pid: int
    folder: str
    log: bytearray


def main(count: int, at_once: int) -> None:
    logs = selectors.DefaultSelector()
    code = load_agent()
    for number in range(count):
        while len(logs.get_map()) >= at_once:
            read_logs(logs)
        folder = make_folder(number)
        printed, log = os.pipe()
        if not (pid := os.fork()):
            os.setsid()
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.environ["JOB_COMPLETION_INDEX"] = str(number)
            exec(code, {"__name__": "__main__"})
            atexit._run_exitfuncs()
            gc.collect()
            sys.stdout.flush()
            os._exit(0)
        os.close(log)
        logs.register(printed, selectors.EVENT_READ, Running(pid, folder, bytearray()))
    while logs.get_map():
        read_logs(logs)


def make_folder(number: int) -> str:
    folder = tempfile.mkdtemp()
    os.mkdir(f"{folder}/artifacts")
    with open(f"{folder}/input.json", "wb", buffering=0) as file:
        file.write(b'{"number":%d}' % number)
    return folder


def read_logs(logs: selectors.BaseSelector) -> None:
    for key, _ in logs.select():
        if chunk := os.read(key.fd, 1 << 16):
            key.data.log[:] = (key.data.log + chunk)[-_LOG_TAIL_BYTES:]
        else:
            logs.unregister(key.fd)
            os.close(key.fd)
            finish(key.data)


def finish(agent: Running) -> None:
    if os.waitpid(agent.pid, 0)[1] != 0:
        sys.exit(f"an agent failed:\n{agent.log.decode(errors='replace')}")
    with suppress(ProcessLookupError):
        os.killpg(agent.pid, signal.SIGKILL)
    os.unlink(f"{agent.folder}/input.json")
    os.rmdir(f"{agent.folder}/artifacts")
    os.rmdir(agent.folder)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))

"""What every benchmark needs: running programs, waiting, and describing the machine."""

import math
import os
import platform
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from rollyard.schemas.errors import RollyardError

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build/benchmarks"
PATIENCE_SECONDS = 900
QUIET_SHARE = 0.25

T = TypeVar("T")


def say(message: str) -> None:
    """Progress goes to standard error, so that standard output is only the results."""
    print(message, file=sys.stderr, flush=True)


def run_benchmark(main: Callable[[], None]) -> None:
    """A failure or Ctrl-C ends the program without a traceback."""
    try:
        main()
    except RollyardError as error:
        sys.exit(f"The benchmark failed: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def run(*command: str | Path, stdin: str | None = None) -> str:
    """The command's standard output."""
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, cwd=ROOT)
    if done.returncode:
        raise RollyardError(f"`{shlex.join(map(str, command))}` failed:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout


@contextmanager
def background(command: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(3)
            except subprocess.TimeoutExpired:
                process.kill()


def wait_until(check: Callable[[], T | None], what: str, *, every: float = 0.25) -> T:
    """The first true value of `check`."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := check()):
        if time.monotonic() > deadline:
            raise RollyardError(f"gave up waiting for {what} after {PATIENCE_SECONDS} s")
        time.sleep(every)
    return found


def free_port(host: str = "127.0.0.1") -> int:
    with socket.create_server((host, 0)) as probe:
        return int(probe.getsockname()[1])


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    """An argument's type, for argparse."""

    def positive_number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise ValueError(text)
        return value

    return positive_number


def accepts(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True


def settle(seconds: float = 10) -> float:
    """Wait for the machine to go quiet, so that no run pays for the one before. Returns the share of CPU in use."""
    deadline = time.monotonic() + seconds
    while True:
        before = _cpu_ticks()
        time.sleep(1)
        ticks = [now - then for now, then in zip(_cpu_ticks(), before, strict=True)]
        idle, waiting_for_disk = ticks[3:5]
        busy = 1 - (idle + waiting_for_disk) / sum(ticks)
        if busy <= QUIET_SHARE or time.monotonic() > deadline:
            return busy


def busy_seconds() -> float:
    """CPU time that the whole machine has used."""
    ticks = _cpu_ticks()
    return (sum(ticks) - sum(ticks[3:5])) / os.sysconf("SC_CLK_TCK")


def _cpu_ticks() -> list[int]:
    return [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]


def hardware() -> str:
    models = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    model = models[0].partition(":")[2].strip() if models else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    kernel = platform.release().partition("-")[0]
    return f"{len(os.sched_getaffinity(0))} cores of {model}, {memory:.0f} GiB of memory, Linux {kernel}"


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])

"""Runs one program to its end, keeping the end of its output."""

from __future__ import annotations

import errno
import signal
import threading
import time
from pathlib import Path
from typing import IO, Protocol

from .family import Groups
from .loop import Report
from .tether import shell_exit_code, signal_group

LOG_TAIL_BYTES = 8192
GRACE_SECONDS = 2
_LAST_OUTPUT_SECONDS = 1
_MACHINE_IS_FULL = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class Process(Protocol):
    """The leader of a group, as `subprocess.Popen` has it."""

    pid: int
    stdout: IO[bytes] | None

    def wait(self) -> int: ...

    def kill(self) -> None: ...


def run_program(
    groups: Groups, command: list[str], env: dict[bytes, bytes], cwd: Path | None, switch: Switch
) -> Report:
    try:
        process = groups.start(command, env, cwd)
    except OSError as error:
        if error.errno in _MACHINE_IS_FULL:
            raise
        return _not_started(command, error.strerror)
    except ValueError as error:
        return _not_started(command, str(error))
    return supervise(groups, process, switch)


def supervise(groups: Groups, process: Process, switch: Switch) -> Report:
    """Wait for a program's end, and leave nothing of it running."""
    started = time.monotonic()
    try:
        assert process.stdout
        output = Tail(process.stdout)
        switch.attach(process.pid)
        code = process.wait()
        run_seconds = time.monotonic() - started
        if switch.stopped:
            # A shell dies of SIGTERM at once. What it started gets the grace too.
            output.wait(GRACE_SECONDS)
    finally:
        switch.detach()
        process.kill()
        process.wait()
        groups.end(process.pid)
    output.wait(_LAST_OUTPUT_SECONDS)
    return {"exit_code": shell_exit_code(code), "log": output.text(), "run_seconds": run_seconds}


def _not_started(command: list[str], reason: str | None) -> Report:
    return {"exit_code": 127, "message": f"cannot start {command[0][:200]!r}: {reason}"}


class Switch:
    """Stops a process group, whether that is asked for before it starts or after."""

    def __init__(self) -> None:
        self.stopped = False
        self._leader: int | None = None
        self._lock = threading.RLock()

    def attach(self, leader: int) -> None:
        with self._lock:
            self._leader = leader
            if self.stopped:
                self.stop()

    def detach(self) -> None:
        with self._lock:
            self._leader = None

    def stop(self) -> None:
        with self._lock:
            self.stopped = True
            if self._leader:
                self._send(signal.SIGTERM)
                timer = threading.Timer(GRACE_SECONDS, self._send, [signal.SIGKILL])
                timer.daemon = True
                timer.start()

    def _send(self, number: int) -> None:
        with self._lock:
            if self._leader:
                signal_group(self._leader, number)


class Tail:
    """Drains a pipe and keeps its end."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._end = b""
        self._thread = threading.Thread(target=self._drain, args=[pipe], daemon=True)
        self._thread.start()

    def wait(self, seconds: float) -> None:
        self._thread.join(seconds)

    def text(self) -> str:
        return self._end.decode(errors="replace")

    def _drain(self, pipe: IO[bytes]) -> None:
        with pipe:
            while chunk := pipe.read(1 << 16):
                self._end = (self._end + chunk)[-LOG_TAIL_BYTES:]

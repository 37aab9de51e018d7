"""Process isolation: each attempt is a process group with a scratch folder."""

from __future__ import annotations

import errno
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from .contract import attempt_environment
from .family import Families
from .loop import Lease, Report
from .tether import shell_exit_code, signal_group

MAX_RESULT_BYTES = 1 << 20
LOG_TAIL_BYTES = 8192
_GRACE_SECONDS = 2
_LAST_OUTPUT_SECONDS = 1
_MACHINE_IS_FULL = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class ProcessExecutor:
    """An `Executor`. Attempts get this process's working directory, and its environment less Rollyard's variables."""

    def __init__(self, url: str, families: Families, scratch: str | None = None) -> None:
        self._url = url
        self._families = families
        self._scratch = scratch
        self._inherited = {name: value for name, value in os.environb.items() if not name.startswith(b"ROLLYARD_")}
        self._switches: dict[str, _Switch] = {}

    def start(self, lease: Lease, done: Callable[[Report], None]) -> None:
        switch = self._switches[lease["id"]] = _Switch()

        def run() -> None:
            try:
                report = self._run_in_scratch(lease, switch)
            except Exception as error:
                report = {"ending": "lost", "message": f"the worker could not run it: {error}"}
            del self._switches[lease["id"]]
            done({"id": lease["id"], **report})

        threading.Thread(target=run, daemon=True).start()

    def stop(self, attempt_id: str) -> None:
        if switch := self._switches.get(attempt_id):
            switch.stop()

    def _run_in_scratch(self, lease: Lease, switch: _Switch) -> Report:
        folder = Path(tempfile.mkdtemp(prefix="attempt-", dir=self._scratch))
        try:
            input_file, result_file = folder / "input.json", folder / "result.json"
            input_file.write_bytes(lease["input"].encode())
            contract = attempt_environment(
                lease, url=self._url, input_file=str(input_file), result_file=str(result_file)
            )
            # As bytes, so that text arrives as UTF-8 whatever the locale.
            env = {name.encode(): value.encode(errors="surrogateescape") for name, value in contract.items()}
            try:
                process = self._families.start(lease["command"], {**self._inherited, **env})
            except OSError as error:
                if error.errno in _MACHINE_IS_FULL:
                    raise
                return _not_started(lease, error.strerror)
            except ValueError as error:
                return _not_started(lease, str(error))
            return {**self._supervise(process, switch), **_read_result(result_file)}
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _supervise(self, process: subprocess.Popen[bytes], switch: _Switch) -> Report:
        started = time.monotonic()
        try:
            assert process.stdout
            output = _Tail(process.stdout)
            switch.attach(process.pid)
            code = process.wait()
            run_seconds = time.monotonic() - started
            if switch.stopped:
                # A shell dies of SIGTERM at once. What it started gets the grace too.
                output.wait(_GRACE_SECONDS)
        finally:
            switch.detach()
            process.kill()
            process.wait()
            self._families.end(process.pid)
        output.wait(_LAST_OUTPUT_SECONDS)
        return {"exit_code": shell_exit_code(code), "log": output.text(), "run_seconds": run_seconds}


class _Switch:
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
                timer = threading.Timer(_GRACE_SECONDS, self._send, [signal.SIGKILL])
                timer.daemon = True
                timer.start()

    def _send(self, number: int) -> None:
        with self._lock:
            if self._leader:
                signal_group(self._leader, number)


class _Tail:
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


def _not_started(lease: Lease, reason: str | None) -> Report:
    return {"exit_code": 127, "message": f"cannot start {lease['command'][0][:200]!r}: {reason}"}


def _read_result(file: Path) -> Report:
    try:
        if not file.exists():
            return {}
        if not file.is_file():
            return {"message": "the result file is not a regular file"}
        with file.open("rb") as opened:
            content = opened.read(MAX_RESULT_BYTES + 1)
        if len(content) > MAX_RESULT_BYTES:
            return {"message": "the result file is over 1 MiB: make its output smaller"}
        return {"result": content.decode()}
    except UnicodeDecodeError as error:
        return {"message": f"the result file is not UTF-8: {error.reason} at byte {error.start}"}
    except OSError as error:
        return {"message": f"cannot read the result file: {error.strerror}"}

"""The worker as a program. Its settings are environment variables, since anyone can read a command line.

ROLLYARD_URL, ROLLYARD_JOB_ID, ROLLYARD_WORKER_KEY   the server, the job and a key scoped to it
ROLLYARD_SCRATCH      optional: where attempts' folders go
ROLLYARD_JOURNAL_FD   optional: an open file, to which the id of each attempt is appended before it starts
"""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable

from .api import JobApi, RefusedError
from .family import Families
from .loop import Executor, Lease, LeaseLoop, Report
from .processes import ProcessExecutor

_REQUIRED = ("ROLLYARD_URL", "ROLLYARD_JOB_ID", "ROLLYARD_WORKER_KEY")
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


class _Journaled:
    def __init__(self, executor: Executor, descriptor: int) -> None:
        self._executor = executor
        self._descriptor = descriptor

    def start(self, lease: Lease, done: Callable[[Report], None]) -> None:
        os.write(self._descriptor, f"{lease['id']}\n".encode())
        self._executor.start(lease, done)

    def stop(self, attempt_id: str) -> None:
        self._executor.stop(attempt_id)


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    if missing := [name for name in _REQUIRED if not os.environ.get(name)]:
        sys.exit(f"the worker needs {', '.join(missing)} in its environment")
    url, job_id, key = (os.environ[name] for name in _REQUIRED)
    families = Families()
    executor: Executor = ProcessExecutor(url, families, os.environ.get("ROLLYARD_SCRATCH"))
    try:
        if journal := os.environ.get("ROLLYARD_JOURNAL_FD"):
            executor = _Journaled(executor, int(journal))
        loop = LeaseLoop(JobApi(url, job_id, key), executor)
        signalled = _handle_signals(loop, families)
        loop.run()
    except (RefusedError, ValueError) as error:
        sys.exit(str(error))
    if signalled.is_set():
        sys.exit("a signal stopped the worker before the job had finished")


def _handle_signals(loop: LeaseLoop, families: Families) -> threading.Event:
    """On a thread, because a handler could interrupt the holder of a lock that it needs."""
    signalled = threading.Event()
    received, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (*_STOP_SIGNALS, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)

    def handle() -> None:
        while numbers := set(os.read(received, 4096)):
            if numbers & _STOP_SIGNALS:
                signalled.set()
                loop.stop()
            if signal.SIGCHLD in numbers:
                families.reap()

    threading.Thread(target=handle, name="signals", daemon=True).start()
    return signalled

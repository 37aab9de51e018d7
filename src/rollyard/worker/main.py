"""The worker as a program. Its settings are environment variables, since anyone can read a command line.

ROLLYARD_URL, ROLLYARD_JOB_ID, ROLLYARD_WORKER_KEY   the server, the job and a key scoped to it
ROLLYARD_GATEWAY_URL            optional: where model calls go, if not to the server
ROLLYARD_WORKER_SLOTS           optional: attempts at once
ROLLYARD_WORKER_MAX_ATTEMPTS    optional: exit with 0 after this many
ROLLYARD_WORKER_DRAIN_SECONDS   optional: after SIGTERM, let attempts run for this long, and exit with 0
ROLLYARD_WORKER_SIDECARS        optional: how many containers of its pod must stay running
ROLLYARD_SCRATCH      optional: where attempts' folders go
ROLLYARD_JOURNAL_FD   optional: an open file, which gets an empty line, and then each attempt's id before it starts
"""

from __future__ import annotations

import logging
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from .api import JobApi, RefusedError
from .family import Families
from .forking.servers import ForkServers
from .loop import Executor, Lease, LeaseLoop, Report
from .processes import ProcessExecutor
from .scratch import Site
from .sidecars import Sidecars
from .surroundings import Surroundings

_REQUIRED = ("ROLLYARD_URL", "ROLLYARD_JOB_ID", "ROLLYARD_WORKER_KEY")
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    worker, families = Worker(), Families()
    site = Site(worker.url, families, worker.surroundings)
    with closing(ForkServers(families, worker.surroundings.disk, site.inherited)) as fork_servers:
        worker.run(ProcessExecutor(site, fork_servers), reap=families.reap)


class Worker:
    """A warm process's life. Whatever ends it early ends the process, with the cause as its last line."""

    def __init__(self) -> None:
        if missing := [name for name in _REQUIRED if not os.environ.get(name)]:
            sys.exit(f"the worker needs {', '.join(missing)} in its environment")
        self.url = os.environ["ROLLYARD_URL"]
        try:
            # Taken out, so that a program which a session starts does not become a worker too.
            self.api = JobApi(self.url, os.environ["ROLLYARD_JOB_ID"], os.environ.pop("ROLLYARD_WORKER_KEY"))
        except ValueError as error:
            sys.exit(str(error))
        self._slots = _setting("ROLLYARD_WORKER_SLOTS", 1) or math.inf
        self._limit = _setting("ROLLYARD_WORKER_MAX_ATTEMPTS", 1) or math.inf
        self._drain_seconds = _setting("ROLLYARD_WORKER_DRAIN_SECONDS", 0)
        self._journal = _setting("ROLLYARD_JOURNAL_FD", 0)
        self._interrupted = False
        self.surroundings = Surroundings(Sidecars(_setting("ROLLYARD_WORKER_SIDECARS", 0) or 0), self.retire)

    def run(self, executor: Executor, reap: Callable[[], None] | None = None) -> None:
        self._exit_if_a_sidecar_failed()
        outermost = self.surroundings if self._journal is None else _Journaled(self.surroundings, self._journal)
        self._loop = LeaseLoop(self.api, outermost, slots=self._slots, limit=self._limit)
        self.surroundings.watch(executor)
        handlers: dict[int, Callable[[], None]] = dict.fromkeys(_STOP_SIGNALS, self._interrupt)
        if self._drain_seconds is not None:
            handlers[signal.SIGTERM] = lambda: self._loop.stop(self._drain_seconds or 0)
        if reap:
            handlers[signal.SIGCHLD] = reap
        try:
            with _handling(handlers):
                self._loop.run()
        except (RefusedError, ValueError) as error:
            sys.exit(str(error))
        if self._interrupted:
            sys.exit("a signal stopped the worker before the job had finished")
        self._exit_if_a_sidecar_failed()

    def retire(self) -> None:
        """Lease no more, so that `run` returns once the attempts have ended."""
        self._loop.stop(math.inf)

    def _exit_if_a_sidecar_failed(self) -> None:
        if self.surroundings.sidecar_failure:
            sys.exit(f"the worker has stopped, because {self.surroundings.sidecar_failure}")

    def _interrupt(self) -> None:
        self._interrupted = True
        self._loop.stop()


class _Journaled:
    def __init__(self, executor: Executor, descriptor: int) -> None:
        self._executor = executor
        self._descriptor = descriptor
        os.write(descriptor, b"\n")

    def start(self, lease: Lease, done: Callable[[Report], None]) -> None:
        os.write(self._descriptor, f"{lease['id']}\n".encode())
        self._executor.start(lease, done)

    def stop(self, attempt_id: str) -> None:
        self._executor.stop(attempt_id)

    def held_seconds(self, attempt_id: str) -> float:
        return self._executor.held_seconds(attempt_id)


def _setting(name: str, least: int) -> int | None:
    if not (text := os.environ.get(name)):
        return None
    if not text.isdecimal() or int(text) < least:
        sys.exit(f"{name} must be a whole number, at least {least}, not {text!r}")
    return int(text)


@contextmanager
def _handling(handlers: dict[int, Callable[[], None]]) -> Iterator[None]:
    """Handles signals on a thread, because a handler could interrupt the holder of a lock that it needs."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    wakeup_before = signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    before = {number: signal.signal(number, lambda *_: None) for number in handlers}

    def handle() -> None:
        while numbers := set(os.read(received, 4096)):
            for number in numbers & handlers.keys():
                handlers[number]()

    def restore() -> None:
        if before:
            signal.set_wakeup_fd(wakeup_before)
        while before:
            signal.signal(*before.popitem())

    # A signal for a session's forked child must reach that child, and not us.
    os.register_at_fork(after_in_child=restore)
    threading.Thread(target=handle, name="signals", daemon=True).start()
    try:
        yield
    finally:
        restore()

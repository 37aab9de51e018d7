"""Several server processes on one port. Each is a whole replica; their parent only starts and stops them.

The parent holds every listening socket, so the connections that wait for a worker that has died go to its replacement.
"""

import asyncio
import faulthandler
import os
import secrets
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

import structlog

from rollyard.local.network import bind, listen
from rollyard.store.servers.lifespans import Place

BAD_SETTINGS_EXIT_CODE = 2
"""A replacement would do no better, so a worker that exits with it stops them all."""
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_SHORTEST_LIFE_SECONDS = 1
# As long as the chart's liveness probe waits.
_STUCK_SECONDS = 60

log = structlog.get_logger()


def _new_id() -> str:
    return secrets.token_hex(6)


@dataclass(frozen=True)
class Worker:
    """One process's place in its server. The defaults are those of a server that has only one."""

    listener: socket.socket
    number: int = 0
    server_id: str | None = None
    replica_id: str = field(default_factory=_new_id)
    replaces: str | None = None
    """The replica that had this place, and is known to be dead."""
    unattended_since: float = field(default_factory=time.monotonic)
    """From then until this process serves, connections wait at its listener."""
    lifeline: int | None = None
    """A pipe that ends when the worker is to stop, and so also when its parent is killed."""
    metrics_listeners: Sequence[socket.socket] = ()
    """Every worker's, by number."""

    @property
    def place(self) -> Place | None:
        return Place(self.server_id, self.number) if self.server_id else None

    def inherits_connections(self) -> bool:
        """Whether a worker that it replaces had begun to listen. Only Linux can tell, so elsewhere that is assumed."""
        if self.replaces is None:
            return False
        return sys.platform != "linux" or bool(self.listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


async def exit_when_stuck(seconds: float = _STUCK_SECONDS) -> None:
    """End this process, with its stacks in the log, once its event loop has stood still for that long.

    A liveness probe would not notice, since it mostly reaches the other workers.
    """
    try:
        while True:
            faulthandler.dump_traceback_later(seconds, exit=True)
            await asyncio.sleep(seconds / 12)
    finally:
        faulthandler.cancel_dump_traceback_later()


class Supervisor:
    def __init__(self, listener: socket.socket, count: int, serve: Callable[[Worker], int]) -> None:
        """`serve` runs in each worker, and gives its exit code."""
        self._serve = serve
        self._listeners = _listeners_like(listener, count)
        self._metrics_listeners = [listen() for _ in range(count)]
        self._lifeline, self._lifeline_end = os.pipe()
        self._running: dict[int, tuple[Worker, float]] = {}
        self._stopping = False

    def run(self) -> int:
        """Until SIGINT or SIGTERM, and then until the workers have drained. Returns an exit code."""
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, lambda *_: self._stop())
        server_id = _new_id()
        for number, listener in enumerate(self._listeners):
            self._start(
                Worker(listener, number, server_id, lifeline=self._lifeline, metrics_listeners=self._metrics_listeners)
            )
        exit_code = 0
        while self._running:
            pid, status = os.wait()
            if pid not in self._running:
                continue  # A container's first process is given every orphan.
            worker, started_at = self._running.pop(pid)
            code = os.waitstatus_to_exitcode(status)
            if code == BAD_SETTINGS_EXIT_CODE:
                exit_code = code
                self._stop()
            elif not self._stopping:
                log.warning("worker_replaced", worker=worker.number, exit_code=code)
                died_at = time.monotonic()
                time.sleep(max(0, started_at + _SHORTEST_LIFE_SECONDS - died_at))
                self._start(replace(worker, replica_id=_new_id(), replaces=worker.replica_id, unattended_since=died_at))
        return exit_code

    def _stop(self) -> None:
        if not self._stopping:
            self._stopping = True
            os.close(self._lifeline_end)
            for listener in self._listeners:
                listener.close()

    def _start(self, worker: Worker) -> None:
        # Or `_stop` could close what the child is about to use, or run in the child.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        if not self._stopping:
            if pid := os.fork():
                self._running[pid] = (worker, time.monotonic())
            else:
                self._become(worker)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def _become(self, worker: Worker) -> NoReturn:
        code = 1
        try:
            os.close(self._lifeline_end)
            for listener in self._listeners:
                if listener is not worker.listener:
                    listener.close()
            for signal_number in _STOP_SIGNALS:
                signal.signal(signal_number, signal.default_int_handler)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
            code = self._serve(worker)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(code)


def _listeners_like(first: socket.socket, count: int) -> list[socket.socket]:
    """Linux spreads connections evenly over the sockets of one port. With one socket, a burst goes to one worker."""
    if sys.platform != "linux":
        return [first] * count
    # Only now that it is bound, so that a second server still finds the port taken.
    first.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    host, port = first.getsockname()[:2]
    return [first, *(bind(host, port, shared=True) for _ in range(count - 1))]

"""Lease, heartbeat, finish: a thread for each. What an attempt is, only the `Executor` knows."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from .api import CalledOffError, JobApi, RefusedError

Lease = dict[str, Any]
Report = dict[str, Any]
"""Both as in `rollyard.schemas.runner`."""

MAX_BATCH = 256
_BATCH_CHARACTERS = 1 << 20
# Under the 30 s after which many proxies give up on a reply.
POLL_SECONDS = 25
_HANGING_UP_SECONDS = 2
_CLOSEST_HEARTBEATS_SECONDS = 0.1
_LAST_REPORTS_SECONDS = 5
# A stopped attempt that takes longer is waiting to hand its files to a server that is away.
_STOPPING_SECONDS = 8


class Executor(Protocol):
    """Runs attempts. All methods return at once, and are called from any thread."""

    def start(self, lease: Lease, done: Callable[[Report], None]) -> None:
        """Begin an attempt, and call `done` exactly once, when nothing of it is left running."""

    def stop(self, attempt_id: str) -> None:
        """End an attempt soon. Does nothing if it has ended."""

    def held_seconds(self, attempt_id: str) -> float:
        """Time that was not the attempt's own, to add to its timeout. Infinite once its program has ended."""


@dataclass
class _Attempt:
    deadline: float
    held_seconds: float = 0
    running: bool = True
    stopped_as: str | None = None

    @property
    def due(self) -> float:
        return self.deadline + self.held_seconds if self.running and not self.stopped_as else math.inf


class LeaseLoop:
    """Feeds an executor until the job finishes or `stop` is called: `slots` attempts at once, `limit` in all."""

    def __init__(self, api: JobApi, executor: Executor, *, slots: float = math.inf, limit: float = math.inf) -> None:
        self._api = api
        self._executor = executor
        self._free = slots
        self._left = limit
        self._release_at = math.inf
        self._attempts: dict[str, _Attempt] = {}  # from its lease until its report is acknowledged
        self._reports: deque[Report] = deque()
        self._heartbeat_seconds = 1.0
        self._heartbeat_at = math.inf
        self._unanswered_poll: str | None = None
        self._error: Exception | None = None
        self._stopping = threading.Event()
        self._closed = threading.Event()
        self._lock = threading.RLock()
        self._wake_leases = threading.Condition(self._lock)
        self._wake_reports = threading.Condition(self._lock)
        self._wake_heartbeats = threading.Condition(self._lock)

    def run(self) -> None:
        """Returns once no attempt is running; those cut short are reported `released`. Raises a refusal."""
        leasing = self._spawn(self._lease)
        self._spawn(self._heartbeat)
        self._spawn(self._report)
        self._stopping.wait()
        self._end_poll(leasing)
        with self._lock:
            while not self._idle() and (wait := self._release_at - time.monotonic()) > 0:
                self._wake_leases.wait(min(wait, threading.TIMEOUT_MAX))
            for attempt_id in list(self._attempts):
                self._stop_attempt(attempt_id, "released")
            self._wake_leases.wait_for(self._idle, _STOPPING_SECONDS)
            # A worker that is only being replaced has time to wait out an outage with its results.
            self._wake_leases.wait_for(lambda: not self._attempts or self._release_at < math.inf)
            grace = max(_LAST_REPORTS_SECONDS, self._release_at - time.monotonic()) if self._attempts else 0
            self._wake_leases.wait_for(lambda: not self._attempts or self._closed.is_set(), grace)
            self._closed.set()
            self._wake_reports.notify()
            self._wake_heartbeats.notify()
        if self._error:
            raise self._error

    def stop(self, drain_seconds: float = 0) -> None:
        """Lease no more, and release the attempts that are still running after `drain_seconds`."""
        with self._lock:
            self._release_at = min(self._release_at, time.monotonic() + drain_seconds)
            self._stopping.set()
            self._wake_leases.notify_all()

    def _idle(self) -> bool:
        return not any(attempt.running for attempt in self._attempts.values())

    def _spawn(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except CalledOffError:
                pass
            except Exception as error:
                self._error = self._error or error
                self.stop()

        thread = threading.Thread(target=guarded, name=work.__name__, daemon=True)
        thread.start()
        return thread

    def _lease(self) -> None:
        while True:
            with self._lock:
                self._wake_leases.wait_for(lambda: self._free > 0 or self._stopping.is_set())
                if self._stopping.is_set():
                    return
                request_id, limit = os.urandom(16).hex(), min(MAX_BATCH, self._free, self._left)
                request = {"id": request_id, "limit": limit, "wait_seconds": POLL_SECONDS}
                self._unanswered_poll = request_id
            reply = self._api.poll_leases(request, self._stopping)
            self._unanswered_poll = None
            self._heartbeat_seconds = reply["heartbeat_seconds"]
            for lease in reply["leases"]:
                self._begin(lease)
            self._left -= len(reply["leases"])
            if reply["job_finished"]:
                self.stop()
            elif not self._left:
                self.stop(math.inf)

    def _end_poll(self, leasing: threading.Thread) -> None:
        give_up_at = time.monotonic() + _HANGING_UP_SECONDS
        # Repeated, since the poll may be just about to connect.
        while leasing.is_alive() and time.monotonic() < give_up_at:
            self._api.hang_up()
            leasing.join(0.02)
        if self._unanswered_poll:
            self._spawn(self._release_unanswered).join(_HANGING_UP_SECONDS)

    def _release_unanswered(self) -> None:
        """The server may have leased attempts just as we hung up. Left to expire, they would count as lost."""
        # A server of the first release refuses a limit of 0.
        with suppress(RefusedError):
            for lease in self._api.post("leases", {"id": self._unanswered_poll, "limit": 0}, self._stopping)["leases"]:
                self._begin(lease)

    def _begin(self, lease: Lease) -> None:
        with self._lock:
            now = time.monotonic()
            attempt = self._attempts[lease["id"]] = _Attempt(now + lease["timeout_seconds"])
            self._free -= 1
            self._heartbeat_by(min(attempt.due, now + self._heartbeat_seconds))
            if self._stopping.is_set():
                self._done({"id": lease["id"], "ending": "released"})
                return
            try:
                self._executor.start(lease, self._done)
            except Exception as error:
                self._done({"id": lease["id"], "ending": "lost", "message": f"the worker could not start it: {error}"})

    def _done(self, report: Report) -> None:
        with self._lock:
            attempt = self._attempts[report["id"]]
            attempt.running = False
            self._free += 1
            # An executor that names an ending knows that the time which ran out was not the attempt's own.
            if attempt.stopped_as and not (attempt.stopped_as == "timeout" and "ending" in report):
                report = {**report, "ending": attempt.stopped_as}
            self._reports.append(report)
            self._wake_reports.notify()
            self._wake_leases.notify_all()

    def _stop_attempt(self, attempt_id: str, ending: str) -> None:
        attempt = self._attempts[attempt_id]
        if attempt.running and not attempt.stopped_as:
            attempt.stopped_as = ending
            self._executor.stop(attempt_id)

    def _report(self) -> None:
        # Whatever ends while one batch is on its way makes up the next, so no report waits for company.
        while batch := self._next_reports():
            try:
                self._api.post("reports", {"reports": batch}, self._closed)
            except RefusedError as refusal:
                # Nothing more will be reported, so `run` must not wait for that.
                self._error = self._error or refusal
                self._closed.set()
                raise
            with self._lock:
                for report in batch:
                    del self._attempts[report["id"]]
                self._wake_leases.notify_all()

    def _next_reports(self) -> list[Report]:
        batch: list[Report] = []
        size = 0
        with self._lock:
            self._wake_reports.wait_for(lambda: self._reports or self._closed.is_set())
            while self._reports and len(batch) < MAX_BATCH and size < _BATCH_CHARACTERS:
                batch.append(self._reports.popleft())
                size += len(batch[-1].get("result") or "") + len(batch[-1].get("log", ""))
        return batch

    def _heartbeat_by(self, moment: float) -> None:
        if moment < self._heartbeat_at:
            self._heartbeat_at = moment
            self._wake_heartbeats.notify()

    def _heartbeat(self) -> None:
        while True:
            with self._lock:
                while not self._closed.is_set() and (wait := self._heartbeat_at - time.monotonic()) > 0:
                    self._wake_heartbeats.wait(min(wait, threading.TIMEOUT_MAX))
                if self._closed.is_set():
                    return
                self._heartbeat_at = math.inf
                ids = list(self._attempts)
            for start in range(0, len(ids), MAX_BATCH):
                self._renew(ids[start : start + MAX_BATCH])
            with self._lock:
                if self._attempts:
                    now = time.monotonic()
                    due = min(now + self._heartbeat_seconds, *(attempt.due for attempt in self._attempts.values()))
                    self._heartbeat_by(max(due, now + _CLOSEST_HEARTBEATS_SECONDS))

    def _renew(self, ids: list[str]) -> None:
        # Only a reply that was asked for after the deadline shows that the server has not moved it.
        asked_at = time.monotonic()
        held = self._api.post("heartbeats", {"ids": ids}, self._closed)["held_seconds"]
        with self._lock:
            for attempt_id in self._attempts.keys() & ids:
                if attempt_id not in held:
                    self._stop_attempt(attempt_id, "lost")
                    continue
                attempt = self._attempts[attempt_id]
                attempt.held_seconds = held[attempt_id] + self._executor.held_seconds(attempt_id)
                if attempt.due <= asked_at:
                    self._stop_attempt(attempt_id, "timeout")

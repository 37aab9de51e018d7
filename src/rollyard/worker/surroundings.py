"""Watching what a worker's attempts share, the disk and the sidecars, so that a report says when one failed them."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from .disk import Disk
from .loop import Executor, Lease, Report
from .sidecars import Sidecars

_LOOK_SECONDS = 0.05
# Longer than it takes to stop the attempt that filled the disk.
_CLEARING_SECONDS = 10
# No disk takes in this much in this time.
_PLENTY_BYTES = 256 << 20
_PLENTY_LASTS_SECONDS = 0.005


@dataclass
class _Run:
    room_at_start: int | None
    used_at_start: int = 0
    trouble: Report | None = None
    """What its report is to say, whatever its program does from here on."""


class Surroundings:
    """An `Executor` around another, which `watch` names."""

    def __init__(self, sidecars: Sidecars, on_sidecar_failure: Callable[[], None]) -> None:
        self.disk = Disk()
        self.sidecar_failure = sidecars.failure()
        self._sidecars = sidecars
        self._on_sidecar_failure = on_sidecar_failure
        self._runs: dict[str, _Run] = {}
        self._last_room = (-math.inf, 0)  # when it was read, and what it was

    def watch(self, executor: Executor) -> None:
        self._executor = executor
        threading.Thread(target=self._look_forever, name="surroundings", daemon=True).start()

    def start(self, lease: Lease, done: Callable[[Report], None]) -> None:
        self._runs[lease["id"]] = _Run(self._room())
        try:
            self._executor.start(lease, lambda report: self._ended(report, done))
        except BaseException:
            del self._runs[lease["id"]]
            raise

    def stop(self, attempt_id: str) -> None:
        self._executor.stop(attempt_id)

    def held_seconds(self, attempt_id: str) -> float:
        return self._executor.held_seconds(attempt_id)

    def count_from_now(self, attempt_id: str) -> None:
        """What the worker has put in an attempt's folder is not the attempt's doing, should the disk fill up."""
        run = self._runs[attempt_id]
        run.used_at_start = self.disk.used_by(attempt_id)
        run.room_at_start = self.disk.room()

    def look(self) -> None:
        """Also to be called before a folder is removed, since that may hide that the disk was full."""
        if failure := self.sidecar_failure or self._sidecars.failure():
            self.sidecar_failure = failure
            self._on_sidecar_failure()
            for attempt_id, run in self._untroubled():
                self._end_early(attempt_id, run, {"ending": "lost", "message": failure})
        elif self._room() == 0:
            # All are measured before any is stopped, since a stopped attempt's folder goes.
            troubles = [
                (attempt_id, run, self._disk_trouble(attempt_id, run)) for attempt_id, run in self._untroubled()
            ]
            for attempt_id, run, trouble in troubles:
                self._end_early(attempt_id, run, trouble)

    def _room(self) -> int | None:
        """Sessions start and end by the thousand each second, too often to ask the disk each time."""
        read_at, last = self._last_room
        now = time.monotonic()
        if last >= _PLENTY_BYTES and now - read_at < _PLENTY_LASTS_SECONDS:
            return last
        room = self.disk.room()
        self._last_room = (now, room or 0)
        return room

    def _untroubled(self) -> list[tuple[str, _Run]]:
        return [(attempt_id, run) for attempt_id, run in self._runs.copy().items() if not run.trouble]

    def _disk_trouble(self, attempt_id: str, run: _Run) -> Report:
        used = self.disk.used_by(attempt_id) - run.used_at_start
        if run.room_at_start and used > run.room_at_start / 2:
            return {"message": f"it filled the scratch disk, with {used >> 20:,} MiB in its own folder"}
        return {"ending": "lost", "message": "the scratch disk filled up while it ran, and not through its own folder"}

    def _end_early(self, attempt_id: str, run: _Run, trouble: Report) -> None:
        run.trouble = run.trouble or trouble
        self._executor.stop(attempt_id)

    def _ended(self, report: Report, done: Callable[[Report], None]) -> None:
        self.look()
        trouble = self._runs.pop(report["id"]).trouble
        if not trouble:
            done(report)
        else:
            threading.Thread(target=self._report_once_clear, args=[{**report, **trouble}, done], daemon=True).start()

    def _report_once_clear(self, report: Report, done: Callable[[Report], None]) -> None:
        """The attempt keeps its place meanwhile, or the next would be lost in it too."""
        give_up_at = time.monotonic() + _CLEARING_SECONDS
        while self.disk.room() == 0 and time.monotonic() < give_up_at:
            time.sleep(_LOOK_SECONDS)
        done(report)

    def _look_forever(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            self.look()

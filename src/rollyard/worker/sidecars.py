"""Whether a warm pod's sidecars are running. The pod's containers share their processes, so /proc shows it at once."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from .tether import read_proc

_PAUSE_PID = 1


class _Process(NamedTuple):
    pid: int
    name: str
    parent: int
    started: int


class Sidecars:
    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._running = _earlier_containers() if expected else []

    def failure(self) -> str | None:
        if len(self._running) < self._expected:
            return f"only {len(self._running)} of its pod's {self._expected} sidecars were running"
        for sidecar in self._running:
            now = _live_process(sidecar.pid)
            if now is None or now.started != sidecar.started:
                return f"a sidecar of its pod died ({sidecar.name})"
        return None


def _earlier_containers() -> list[_Process]:
    """A container's first process has no parent in the pod, and Kubernetes starts sidecars before the agent's."""
    found = (_live_process(int(entry.name)) for entry in Path("/proc").iterdir() if entry.name.isdecimal())
    processes = {process.pid: process for process in found if process}
    ours = processes[os.getpid()]
    while ours.parent in processes:
        ours = processes[ours.parent]
    firsts = [process for process in processes.values() if process.parent == 0 and process.pid != _PAUSE_PID]
    return [first for first in firsts if first != ours and first.started <= ours.started]


def _live_process(pid: int) -> _Process | None:
    try:
        stat = read_proc(pid, "stat").decode(errors="replace")
    except OSError:
        return None
    # The name is in brackets, and may hold any character. proc_pid_stat(5) numbers the fields after it from 3.
    name, _, rest = stat.partition("(")[2].rpartition(")")
    fields = dict(enumerate(rest.split(), 3))
    state, parent, started = fields[3], int(fields[4]), int(fields[22])
    return None if state in ("Z", "X") else _Process(pid, name, parent, started)

"""Keeps track of which attempt each process belongs to, so that none outlives it."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from .contract import MARK
from .tether import adopt_orphans, children, kill_child, read_proc, signal_group


class Groups:
    """Starts each program as a process group, and leaves this process's other children alone."""

    def start(self, command: list[str], env: dict[bytes, bytes], cwd: Path | None) -> subprocess.Popen[bytes]:
        return _start_group(command, env, cwd, subprocess.DEVNULL)

    def end(self, leader: int) -> None:
        """Kill whatever is left of a program whose leader has been waited for."""
        signal_group(leader, signal.SIGKILL)


class Families(Groups):
    """Takes charge of all this process's children: nothing else in it may start any.

    An attempt is a process group. On Linux, a descendant that leaves the group is caught too, when it is orphaned.
    It is known by its session or its environment; if it shed both, it ends with the last attempt that it could be from.
    """

    def __init__(self) -> None:
        adopt_orphans()
        self._lock = threading.Lock()
        self._marks: dict[int, bytes] = {}  # by leader
        self._helpers: set[int] = set()
        self._suspects: dict[int, set[int]] = {}  # for each orphan, the leaders that it may descend from

    def start(self, command: list[str], env: dict[bytes, bytes], cwd: Path | None) -> subprocess.Popen[bytes]:
        # Under the lock, or a sweep would take the new child for an orphan.
        with self._lock:
            process = super().start(command, env, cwd)
            self._marks[process.pid] = _mark(env)
        return process

    def adopt(self, leader: int, env: dict[bytes, bytes]) -> None:
        """Take charge of a program that a helper has started."""
        with self._lock:
            self._marks[leader] = _mark(env)

    def start_helper(
        self, command: list[str], env: dict[bytes, bytes], cwd: Path | None, stdin: int
    ) -> subprocess.Popen[bytes]:
        """Start a process group that is no attempt's, and so outlives them."""
        with self._lock:
            process = _start_group(command, env, cwd, stdin)
            self._helpers.add(process.pid)
        return process

    def end_helper(self, leader: int) -> None:
        super().end(leader)
        with self._lock:
            self._helpers.remove(leader)

    def end(self, leader: int) -> None:
        super().end(leader)
        with self._lock:
            while self._sweep(leader):
                pass
            del self._marks[leader]

    def reap(self) -> None:
        """Collect orphans that have exited, which would otherwise look alive to the attempt that started them."""
        with self._lock:
            for pid in self._orphans():
                with suppress(ChildProcessError):
                    if os.waitpid(pid, os.WNOHANG)[0]:
                        self._suspects.pop(pid, None)

    def _orphans(self) -> set[int]:
        return children() - self._marks.keys() - self._helpers

    def _sweep(self, leader: int) -> bool:
        killed = False
        for pid in self._orphans():
            if pid not in self._suspects:
                self._suspects[pid] = self._possible_leaders(pid)
            self._suspects[pid].discard(leader)
            if not self._suspects[pid] and kill_child(pid):
                del self._suspects[pid]
                killed = True
        return killed

    def _possible_leaders(self, pid: int) -> set[int]:
        with suppress(OSError):
            if (session := os.getsid(pid)) in self._marks:
                return {session}
            environment = set(read_proc(pid, "environ").split(b"\0"))
            if marked := {leader for leader, mark in self._marks.items() if mark in environment}:
                return marked
        return set(self._marks)


def _start_group(command: list[str], env: dict[bytes, bytes], cwd: Path | None, stdin: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [word.encode() for word in command],
        env=env,
        cwd=cwd,
        bufsize=0,
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


def _mark(env: dict[bytes, bytes]) -> bytes:
    return MARK + b"=" + env[MARK]

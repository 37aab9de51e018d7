"""A worker's fork servers: one for each stage, or more where tasks have commands of their own."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ..contract import as_bytes
from ..disk import Disk, remove_folder
from ..family import Families
from ..loop import Lease
from ..workspace import copy_folder, own_environment
from .client import ForkServer
from .command import PythonCommand, parse

_MOST_IDLE_SERVERS = 4
_SAME_IN_EVERY_ATTEMPT = ("ROLLYARD_URL", "ROLLYARD_MODEL")


@dataclass
class _Entry:
    users: int = 0
    server: ForkServer | None = None
    folder: Path | None = None
    starting: threading.Lock = field(default_factory=threading.Lock)

    def clear(self) -> None:
        if self.server:
            self.server.close()
        if self.folder:
            remove_folder(self.folder)
        self.server = self.folder = None


class ForkServers:
    def __init__(self, families: Families, disk: Disk, inherited: dict[bytes, bytes]) -> None:
        self._families = families
        self._disk = disk
        self._inherited = inherited
        self._entries: dict[Hashable, _Entry] = {}  # the least recently used first
        self._lock = threading.Lock()

    @contextmanager
    def using(self, lease: Lease, contract: dict[str, str]) -> Iterator[ForkServer]:
        """The server for this attempt, whose own variables are `contract`. It may still be importing."""
        command = parse(lease["command"])
        shared = {name: value for name, value in contract.items() if not _is_attempts_own(name, value, lease)}
        # All that an import may depend on. Some modules parse the arguments.
        key = (
            command.interpreter,
            command.search_folder,
            tuple(command.arguments),
            tuple(lease["preload"]),
            tuple(shared.items()),
        )
        with self._lock:
            entry = self._entries[key] = self._entries.pop(key, _Entry())
            entry.users += 1
        try:
            with entry.starting:
                if not entry.server or entry.server.has_ended:
                    entry.clear()
                    entry.server = self._start(entry, lease, command, shared, contract.keys() - shared.keys())
                server = entry.server
            yield server
        finally:
            with self._lock:
                entry.users -= 1
            self._close_idle(keep=_MOST_IDLE_SERVERS)

    def close(self) -> None:
        self._close_idle(keep=0)

    def _close_idle(self, keep: int) -> None:
        with self._lock:
            idle = [key for key, entry in self._entries.items() if not entry.users]
            surplus = [self._entries.pop(key) for key in idle[: max(0, len(idle) - keep)]]
        for entry in surplus:
            entry.clear()

    def _start(
        self, entry: _Entry, lease: Lease, command: PythonCommand, shared: dict[str, str], own: set[str]
    ) -> ForkServer:
        inherited, cwd = self._inherited, None
        if workspace := lease.get("workspace"):
            # A copy and a home of its own, so that an import changes neither the original nor the user's.
            entry.folder = self._disk.make_folder("preload")
            cwd, home = entry.folder / "workspace", entry.folder / "home"
            home.mkdir()
            if problem := copy_folder(
                Path.cwd() / workspace, cwd, scratch=self._disk.scratch, is_stopped=lambda: False
            ):
                raise OSError(f"copying config.workspace failed: {problem}")
            inherited = own_environment(inherited, copy=cwd, home=home)
        env = {name: value for name, value in inherited.items() if os.fsdecode(name) not in own}
        # The next attempt's task may be short enough for this variable, though this one's is not.
        withheld = sorted({*own, "ROLLYARD_INPUT"})
        return ForkServer(self._families, command, lease["preload"], {**env, **as_bytes(shared)}, withheld, cwd)


def _is_attempts_own(name: str, value: str, lease: Lease) -> bool:
    return value == lease["model_key"] or (name.startswith("ROLLYARD_") and name not in _SAME_IN_EVERY_ATTEMPT)

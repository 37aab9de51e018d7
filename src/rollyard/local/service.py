"""A subprocess that all users of a data directory share. The first starts it, and it ends with the last."""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from rollyard.local.children import Program, locked, log_tail, open_private, start, try_lock
from rollyard.schemas.errors import ErrorCode, RollyardError

_SHOWN_LINES = 15


class Service:
    """Three flocks hold its whole state, so no crash leaves anything stale."""

    def __init__(self, data_dir: Path, name: str, title: str | None = None) -> None:
        self._title = title or name
        self.log = data_dir / f"{name}.log"
        locks = data_dir / "locks"
        self._gate = locks / f"{name}.gate"  # held while joining or leaving
        self._users = locks / f"{name}.users"  # shared by the users: the process's lifeline
        self._running = locks / f"{name}.running"  # held by the process
        try:
            data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            locks.mkdir(mode=0o700, exist_ok=True)
            open_private(self._running).close()
        except OSError as error:
            raise RollyardError(f"cannot use {data_dir} as a data directory: {error.strerror}") from None

    @property
    def identity(self) -> str:
        """The same by whatever path the directory is reached, and different for one made anew in its place."""
        status = self._running.stat()
        return f"{status.st_dev:x}-{status.st_ino:x}"

    @contextmanager
    def use(
        self, prepare: Callable[[], AbstractContextManager[Program]], ready: Callable[[], bool], timeout: float
    ) -> Iterator[bool]:
        """Attach, or start the program that `prepare` gives; yields True for a start. The last to leave waits."""
        claim = ExitStack()
        try:
            with locked(self._gate):
                claim.enter_context(locked(self._users, fcntl.LOCK_SH))
                with open_private(self._running) as running:
                    first = try_lock(running)
                    if first:
                        with prepare() as program:
                            start(replace(program, files=[*program.files, running.fileno()]), self._users, self.log)
                self._wait_until(ready, timeout)
            yield first
        finally:
            claim.close()
            self.wait_if_unused()

    def claim(self) -> BinaryIO:
        """A file that makes a user of each process that has it open."""
        file = open_private(self._users)
        fcntl.flock(file, fcntl.LOCK_SH)
        return file

    def is_running(self) -> bool:
        with open_private(self._running) as running:
            return not try_lock(running, fcntl.LOCK_SH)

    def check(self) -> None:
        """Raise, with the end of the log, if the process has ended while it still has users."""
        if not self._gate.exists():
            return
        with locked(self._gate):
            if not self.is_running() and self._has_users():
                raise self._failure("stopped")

    def wait_if_unused(self) -> None:
        """If no user is left, wait until the process has gone."""
        if not self._gate.exists():
            return
        with locked(self._gate):
            if not self._has_users():
                with locked(self._running), locked(self._users):
                    pass

    def _has_users(self) -> bool:
        with open_private(self._users) as users:
            if try_lock(users):
                return False
            # The users' locks are shared. The tether's, which it takes once they have gone, is exclusive.
            return try_lock(users, fcntl.LOCK_SH)

    def _wait_until(self, ready: Callable[[], bool], timeout: float) -> None:
        give_up_at = time.monotonic() + timeout
        while not ready():
            if not self.is_running():
                raise self._failure("did not start")
            if time.monotonic() > give_up_at:
                raise self._failure(f"was not ready after {timeout:.0f} s")
            time.sleep(0.01)

    def _failure(self, problem: str) -> RollyardError:
        tail = "\n".join(log_tail(self.log).splitlines()[-_SHOWN_LINES:])
        ending = f"ends:\n{tail}" if tail else "is empty"
        return RollyardError(
            f"the embedded {self._title} {problem}. Its log, {self.log}, {ending}", ErrorCode.UNAVAILABLE
        )

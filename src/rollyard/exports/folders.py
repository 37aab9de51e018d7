"""Formats that are a folder of files."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rollyard.exports.written import Written
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import Rollout


@dataclass(frozen=True)
class FolderWriter:
    fill: Callable[[Iterable[Rollout], Path], Written]
    """Writes rollouts, as they come, into an empty folder."""

    def export(self, rollouts: Iterable[Rollout], path: Path) -> Written:
        """The folder appears only once it is whole and on disk."""
        with _draft(path) as draft:
            written = self.fill(rollouts, draft)
            _sync(draft)
            # The system refuses this if anything has been put there meanwhile.
            draft.rename(path.resolve())
        return written

    def check(self, path: Path) -> None:
        """A trial with no rollouts, which also finds a missing library."""
        with _draft(path) as draft:
            self.fill([], draft)


@contextmanager
def _draft(path: Path) -> Iterator[Path]:
    target = path.resolve()
    if target.exists() and not target.is_dir():
        raise RollyardError(f"cannot write {path}: it is a file, and this format is a folder")
    if target.exists() and (target == Path.cwd() or target.is_mount() or any(target.iterdir())):
        raise RollyardError(f"cannot write {path}: the folder is in use; name a new one, such as {path / 'rollouts'}")
    if not target.parent.is_dir():
        raise RollyardError(f"cannot write {path}: there is no folder {target.parent}")
    draft = target.with_name(f".rollyard-{uuid.uuid4().hex}.partial")
    draft.mkdir()
    try:
        if target.exists():
            shutil.copymode(target, draft)  # A folder that was private stays so.
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _sync(path: Path) -> None:
    if path.is_dir():
        with os.scandir(path) as entries:
            for entry in entries:
                _sync(Path(entry))
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""The disk that holds attempts' folders."""

from __future__ import annotations

import binascii
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

_FULL_BYTES = 1 << 20
_BLOCK_BYTES = 512


class Disk:
    def __init__(self) -> None:
        self.scratch = Path(os.environ.get("ROLLYARD_SCRATCH") or tempfile.gettempdir())

    def make_folder(self, attempt_id: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=_prefix(attempt_id), dir=self.scratch))

    def room(self) -> int | None:
        """The free bytes, or 0 if it is as good as full. None if the file system does not say."""
        try:
            stats = os.statvfs(self.scratch)
        except OSError:
            return None
        if not stats.f_blocks:
            return None
        # Root may use the blocks that are kept back from others.
        free = stats.f_frsize * (stats.f_bfree if os.geteuid() == 0 else stats.f_bavail)
        out_of_space = free < min(_FULL_BYTES, stats.f_frsize * stats.f_blocks / 100)
        out_of_inodes = stats.f_files > 0 and stats.f_favail == 0
        return 0 if out_of_space or out_of_inodes else free

    def used_by(self, attempt_id: str) -> int:
        used = 0
        for folder in self.scratch.glob(f"{_prefix(attempt_id)}*"):
            for parent, _, names in os.walk(folder):
                for name in names:
                    with suppress(OSError):
                        used += Path(parent, name).lstat().st_blocks * _BLOCK_BYTES
        return used


def remove_folder(folder: Path) -> None:
    """Read-only folders too, such as those that Go leaves in a home."""
    shutil.rmtree(folder, ignore_errors=True)
    if not os.path.lexists(folder):
        return
    _make_writable(folder)
    for parent, names, _ in os.walk(folder):
        for name in names:
            _make_writable(Path(parent, name))
    shutil.rmtree(folder, ignore_errors=True)


def _make_writable(folder: Path) -> None:
    with suppress(OSError):
        if not folder.is_symlink():
            folder.chmod(stat.S_IRWXU)


def _prefix(attempt_id: str) -> str:
    return f"attempt-{binascii.crc32(attempt_id.encode()):08x}-"

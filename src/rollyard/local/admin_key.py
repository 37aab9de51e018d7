"""The admin key of a data directory's server, kept where other users of that server find it and agents do not work."""

import os
import secrets
import time
from pathlib import Path

from rollyard.local.private import private_folder, write_private
from rollyard.local.service import Service

_YEAR_SECONDS = 365 * 24 * 3600


class AdminKey:
    def __init__(self, data_dir: Path) -> None:
        self.file = private_folder() / f"{Service(data_dir, 'server').identity}.key"
        self._data_dir = data_dir
        # Where the first release kept it.
        self._old_file = data_dir / "admin.key"

    def read(self) -> str | None:
        return _read(self.file)

    def choose(self) -> str:
        """For a server that is about to start: the key that the directory had, or a new one."""
        # A new directory may have the inode, and so the key file, of one that was deleted.
        used_before = (self._data_dir / "server.json").exists()
        kept = self.read() if used_before else None
        return _read(self._old_file) or kept or secrets.token_urlsafe(32)

    def keep(self, key: str | None) -> None:
        """Record the key of the server that is starting, and leave none in the data directory."""
        if key:
            write_private(self.file, key)
            # The system clears old files out of /tmp, even under a server that is still running.
            next_year = time.time() + _YEAR_SECONDS
            os.utime(self.file, (next_year, next_year))
        else:
            self.file.unlink(missing_ok=True)
        self._old_file.unlink(missing_ok=True)


def _read(file: Path) -> str | None:
    try:
        return file.read_text().strip()
    except FileNotFoundError:
        return None

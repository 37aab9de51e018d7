"""This user's own folder, for what gives full control of a server and so must not be in its data directory.

A data directory is often inside the folder that agents work in.
"""

import os
import stat
from pathlib import Path

from rollyard.local.children import open_private
from rollyard.schemas.errors import RollyardError


def private_folder() -> Path:
    # Every process must find the same one, whatever its $HOME or $TMPDIR, and a socket's path holds about 100 bytes.
    folder = Path(f"/tmp/rollyard-{os.getuid()}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise RollyardError(f"cannot make {folder} for the admin key and Redis's socket: {error.strerror}") from None
    status = folder.lstat()
    if status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) & 0o077:
        raise RollyardError(
            f"{folder} is for the admin key and Redis's socket, but is not private to you: remove it and try again"
        )
    return folder


def write_private(path: Path, text: str) -> None:
    """Replace a file in one step, with one that only this user can read."""
    draft = path.with_suffix(".new")
    try:
        with open_private(draft, "wb") as file:
            file.write(text.encode())
        draft.replace(path)
    except OSError as error:
        raise RollyardError(f"cannot write {path}: {error.strerror}") from None

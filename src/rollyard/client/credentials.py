"""The key that a client sends when it was given none."""

import os
import time
from pathlib import Path
from urllib.parse import urlsplit

from rollyard.schemas.errors import RollyardError

POD_TOKEN = Path("/var/run/secrets/kubernetes.io/serviceaccount/token")
_SERVICE_SUFFIXES = (".svc", ".svc.cluster.local")
_REREAD_SECONDS = 1


class KeyFile:
    """A key that is replaced from time to time, as the kubelet does with a service account's token."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._key = ""
        self._read_at = 0.0

    def read(self) -> str:
        if not self._key or time.monotonic() >= self._read_at + _REREAD_SECONDS:
            self._read_at = time.monotonic()
            problem = "it is empty"
            try:
                # A file that is being rewritten may be empty or missing for a moment, so the last key is kept.
                self._key = checked_key(self._path.read_text("latin-1")) or self._key
            except OSError as error:
                problem = str(error.strerror)
            if not self._key:
                raise RollyardError(f"cannot read a key from {self._path}: {problem}")
        return self._key


def default_key(url: str) -> str | KeyFile | None:
    if key := os.environ.get("ROLLYARD_ADMIN_KEY"):
        return key
    if path := os.environ.get("ROLLYARD_KEY_FILE"):
        return KeyFile(Path(path))
    # The pod's token also opens the API server, so it never leaves the cluster unasked.
    if _is_service(url) and os.access(POD_TOKEN, os.R_OK):
        return KeyFile(POD_TOKEN)
    return None


def checked_key(key: str) -> str:
    key = key.strip()
    if not (key.isascii() and key.isprintable()):
        raise RollyardError("the key must be one line of ASCII text")
    return key


def _is_service(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
    except ValueError:
        return False
    return host.removesuffix(".").endswith(_SERVICE_SUFFIXES)

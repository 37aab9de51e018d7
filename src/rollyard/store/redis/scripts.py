"""Loading the Lua files that lie beside the store's modules."""

import hashlib
import re
from importlib.resources import files

from rollyard.store.redis import keys


class Script:
    """One Lua file, named as in `attempts/lease`.

    Its `-- keys:` line names the keys that it may touch, and its `-- include:` line the files to put in front of it.
    """

    def __init__(self, name: str, *, when_full: bool = True) -> None:
        """A script runs `when_full` unless it brings new work: what is running must be able to finish."""
        body = _read(name)
        declared = _header(body, "keys")
        self.key_names = keys.JOB_KEYS if declared == ["all"] else tuple(declared)
        table = ", ".join(f"{key} = KEYS[{position}]" for position, key in enumerate(self.key_names, 1))
        parts = [
            "#!lua flags=allow-oom" if when_full else "#!lua",
            f"local K, WAKE_CHANNEL = {{{table}}}, '{keys.WAKE_CHANNEL}'",
            _read("redis/_prelude"),
            *map(_read, _header(body, "include")),
            body,
        ]
        self.source = "\n".join(parts)
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


def _read(name: str) -> str:
    return (files("rollyard.store") / f"{name}.lua").read_text()


def _header(body: str, field: str) -> list[str]:
    line = re.search(rf"^-- {field}: (.+)$", body, re.MULTILINE)
    return line[1].split() if line else []

"""Writing rollouts out: one function for each format, in `FORMATS`."""

import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from rollyard.exports.atif import write_atif, write_tunix
from rollyard.exports.folders import FolderWriter
from rollyard.exports.jsonl import write_jsonl
from rollyard.exports.lance import write_lance
from rollyard.exports.parquet import write_compact_parquet, write_parquet
from rollyard.exports.rllib import write_rllib
from rollyard.exports.sequences import write_sequences
from rollyard.exports.sft import write_sft
from rollyard.exports.written import Written
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import Rollout

Writer = Callable[[Iterable[Rollout], IO[bytes]], Written] | FolderWriter
"""Writes rollouts as they come."""

FORMATS: dict[str, Writer] = {
    "jsonl": write_jsonl,
    "parquet": write_parquet,
    "parquet-compact": write_compact_parquet,
    "sequences": write_sequences,
    "sft": write_sft,
    "rllib": write_rllib,
    "lance": FolderWriter(write_lance),
    "lance-compact": FolderWriter(partial(write_lance, compact=True)),
    "atif": write_atif,
    "atif-compact": partial(write_atif, compact=True),
    "tunix": FolderWriter(write_tunix),
    "tunix-compact": FolderWriter(partial(write_tunix, compact=True)),
}
STDOUT = Path("-")


def writer_for(format_name: str) -> Writer:
    if format_name not in FORMATS:
        raise RollyardError(f"there is no format {format_name!r}; choose from {', '.join(FORMATS)}")
    return FORMATS[format_name]


def export(rollouts: Iterable[Rollout], path: Path, write: Writer) -> Written:
    """A file at `path` is replaced only once the new one is whole and on disk."""
    if isinstance(write, FolderWriter):
        with _writing(path):
            return write.export(rollouts, path)
    if path == STDOUT:
        return write(rollouts, sys.stdout.buffer)
    with _writing(path):
        if _is_stream(path):
            with path.open("wb") as stream:
                return write(rollouts, stream)
        with _draft(path) as draft:
            with draft.open("wb") as file:
                written = write(rollouts, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path.resolve())
    return written


def check_writable(path: Path, write: Writer = write_jsonl) -> None:
    """Fails now if `export` would fail later, and leaves nothing behind."""
    if path == STDOUT:
        if isinstance(write, FolderWriter):
            raise RollyardError("this format is a folder; name a new one with --out")
        if write in (write_parquet, write_compact_parquet, write_rllib) and sys.stdout.isatty():
            raise RollyardError("this format is binary; name a file with --out")
        return
    with _writing(path):
        if isinstance(write, FolderWriter):
            write.check(path)
        elif not _is_stream(path):
            with _draft(path):
                pass


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


@contextmanager
def _draft(path: Path) -> Iterator[Path]:
    if path.is_dir():
        raise RollyardError(f"cannot write {path}: it is a folder; name a file inside it")
    draft = path.resolve().with_name(f".rollyard-{uuid.uuid4().hex}.partial")
    if not draft.parent.is_dir():
        raise RollyardError(f"cannot write {path}: there is no folder {draft.parent}")
    # A file that was private stays so.
    draft.touch(mode=path.stat().st_mode & 0o777 if path.exists() else 0o666)
    try:
        if not os.access(draft, os.W_OK):
            raise RollyardError(f"cannot write {path}: it is read-only")
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RollyardError(f"cannot write {path}: {error.strerror or error}") from None

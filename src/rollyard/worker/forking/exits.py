"""Python's own exit, less the freeing of the preloaded modules, which takes longer than a short attempt does."""

from __future__ import annotations

import atexit
import ctypes
import gc
import io
import os
import signal
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType
from typing import NoReturn

_flush_c_streams = ctypes.CDLL(None).fflush
_WRITERS = frozenset([io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom])
_COULD_NOT_FLUSH = 120


def end(code: int, logs: list[io.IOBase]) -> NoReturn:
    """`code` is the exit code, or minus the signal to die of. `logs` are the files that preloaded modules hold."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()
    atexit._run_exitfuncs()
    if len(sys._current_frames()) > 1:
        # Only Python itself can stop daemon threads before their modules go.
        raise SystemExit(code if code >= 0 else 128 - code)
    # First, since a collection may close a file before the buffer in front of it.
    if not flush_output(open_writers()):
        code = _COULD_NOT_FLUSH
    _drop_own_modules()
    flush_output(logs)
    if code < 0:
        signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)


def open_writers() -> list[io.IOBase]:
    """In a child, only its own, since the server's objects are frozen."""
    return [each for each in gc.get_objects() if type(each) in _WRITERS]


def flush_output(files: Iterable[io.IOBase] = ()) -> bool:
    """False if the standard streams could not be written."""
    for file in files:
        with suppress(OSError, ValueError):
            file.flush()
    _flush_c_streams(None)
    try:
        for stream in (sys.stdout, sys.stderr):
            if stream and not getattr(stream, "closed", False):
                stream.flush()
    except Exception:
        return False
    return True


def _drop_own_modules() -> None:
    """As Python does, so that the files which they left open are closed, and `__del__` runs."""
    # A replacement for one of these may need its module.
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    modules = [weakref.ref(module) for module in _pop_own_modules() if isinstance(module, ModuleType)]
    gc.collect()
    held_elsewhere = [vars(module) for reference in modules if (module := reference())]
    for names in held_elsewhere:
        for name in reversed([name for name in names if name != "__builtins__"]):
            names[name] = None
    if held_elsewhere:
        gc.collect()


def _pop_own_modules() -> list[object]:
    modules: list[object] = []
    while "__main__" in sys.modules:
        modules.append(sys.modules.popitem()[1])
    return modules

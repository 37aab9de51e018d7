"""Imports the modules in the fork server, and refuses one that leaves behind what attempts could not share."""

from __future__ import annotations

import fcntl
import gc
import os
import stat
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import libraries

_GPU_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd")
# The allocator in pyarrow, and so in pandas, looks after its own thread in a fork.
_SAFE_THREADS = ("jemalloc_bg_thd",)
# For a thread that has been joined, or told to stop, to be gone.
_THREAD_EXIT_SECONDS = 0.2


def preload(modules: list[str], withheld: list[str]) -> str | None:
    """Returns the problem, if any. `withheld` names the variables that only an attempt has."""
    files_before, memory_before, folder = _open_files(), _shared_memory(), Path.cwd()
    for name in modules:
        failure = None
        with _noting_reads(withheld) as read:
            try:
                __import__(name)
            except BaseException as error:
                sys.excepthook(type(error), error, error.__traceback__)
                failure = f"{name} could not be imported: {type(error).__name__}: {error}"
        if read:
            variable, reader = read[0]
            problem: str | None = f"{reader} reads {variable}, which each attempt has its own of"
        elif failure:
            return failure
        elif Path.cwd() != folder:
            problem = "it changes the working directory, in which each attempt has to start"
        elif _has_children():
            problem = "it leaves a process running, which every attempt would share"
        else:
            problem = _gpu() or _threads() or _shared_file(files_before) or _new_shared_memory(memory_before)
        if problem:
            return (
                f"{name} is not safe to fork: when it is imported, {problem}. "
                f"Do that in a function which the attempt calls, or take {name} out of preload"
            )
    libraries.warm_up()
    libraries.keep_temporary_folders()
    return None


@contextmanager
def _noting_reads(withheld: list[str]) -> Iterator[list[tuple[str, str]]]:
    """Gives each variable that was looked up, with the module that asked."""
    read = []
    kind = type(os.environ)
    usual = kind.__getitem__

    def noting(environ: os._Environ[str], name: str) -> str:
        if isinstance(name, (str, bytes)) and os.fsdecode(name) in withheld:
            frame = sys._getframe()
            while frame.f_back and frame.f_code.co_name != "<module>":
                frame = frame.f_back
            read.append((os.fsdecode(name), frame.f_globals.get("__name__", "it")))
        return usual(environ, name)

    kind.__getitem__ = noting  # type: ignore[method-assign]
    try:
        yield read
    finally:
        kind.__getitem__ = usual  # type: ignore[method-assign]


def _gpu() -> str | None:
    cuda = sys.modules.get("torch.cuda")
    if (cuda and cuda.is_initialized()) or any(_file_name(each) in _GPU_DEVICES for each in _open_files()):
        return "it initialises a GPU, which a forked process then cannot use"
    return None


def _has_children() -> bool:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        return True
    return False


def _threads() -> str | None:
    # A library that is ready for forks, as numpy's OpenBLAS is, stops its threads at the first one.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not (pid := os.fork()):
            os._exit(0)
    os.waitpid(pid, 0)
    give_up_at = time.monotonic() + _THREAD_EXIT_SECONDS
    while (names := _other_threads()) and time.monotonic() < give_up_at:
        time.sleep(0.01)
    return f"it leaves threads running ({', '.join(names[:5])}), which a forked process lacks" if names else None


def _other_threads() -> list[str]:
    threading = sys.modules.get("threading")
    if threading and threading.active_count() > 1:
        return [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]
    names = []
    with suppress(OSError):
        for task in Path("/proc/self/task").iterdir():
            if int(task.name) != os.getpid():
                with suppress(OSError):
                    names.append((task / "comm").read_text().strip())
    return [name for name in names if name not in _SAFE_THREADS]


def _shared_file(before: set[int]) -> str | None:
    """Attempts would read each other's replies from a socket, and move each other's position in a file."""
    if _open_files() - before:
        gc.collect()
    for descriptor in sorted(_open_files() - before):
        mode = os.fstat(descriptor).st_mode
        is_log = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND or os.path.sameopenfile(descriptor, 1)
        if (stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode) or stat.S_ISREG(mode)) and not is_log:
            return f"it leaves {_file_name(descriptor)} open, which every attempt would share"
    return None


def _new_shared_memory(before: set[bytes]) -> str | None:
    """An attempt that was killed with such a lock in hand would hang all the rest."""
    if _shared_memory() - before:
        gc.collect()
    if _shared_memory() - before:
        return "it makes shared memory, such as a multiprocessing lock, which every attempt would share"
    return None


def _shared_memory() -> set[bytes]:
    """The mappings that a fork writes to in common with its parent. Empty without /proc."""
    with suppress(OSError):
        return {line for line in Path("/proc/self/maps").read_bytes().splitlines() if line.split()[1] == b"rw-s"}
    return set()


def _open_files() -> set[int]:
    found = set()
    for descriptor in [int(file.name) for file in Path("/dev/fd").iterdir()]:
        with suppress(OSError):  # the listing's own
            os.fstat(descriptor)
            found.add(descriptor)
    return found


def _file_name(descriptor: int) -> str:
    try:
        return str(Path(f"/proc/self/fd/{descriptor}").readlink())
    except OSError:
        return "a file or a socket"

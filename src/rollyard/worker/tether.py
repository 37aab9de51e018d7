"""Runs a command for as long as somebody holds a lock, and leaves none of its descendants behind.

    python tether.py LIFELINE_FD GRACE_SECONDS LOG_BYTES COMMAND...

Owners hold a shared flock on the lifeline's file. The kernel drops it however they end, `kill -9` included.
Unless LOG_BYTES is 0, stdout is a file open for appending, which is cut back to its end when it would pass that size.
This file runs as a script, so it imports nothing of ours.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import resource
import signal
import sys
import threading
import time
from contextlib import suppress

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_OPEN_FILES = 10240
_CHUNK_BYTES = 1 << 16


def adopt_orphans() -> None:
    """Become the parent of every descendant that loses its own, so that `children` finds it. Linux only."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def children() -> set[int]:
    """This process's children, or at least its main thread's, which is where orphans go. Empty without /proc."""
    me = os.getpid()
    with suppress(OSError):
        return {int(pid) for pid in read_proc(me, f"task/{me}/children").split()}
    found = set()
    with suppress(OSError):
        for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
            with suppress(OSError, IndexError):
                if int(read_proc(int(name), "stat").rpartition(b")")[2].split()[1]) == me:
                    found.add(int(name))
    return found


def read_proc(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb") as file:  # noqa: PTH123 - importing pathlib would slow every start
        return file.read()


def kill_child(pid: int) -> bool:
    """Kill a child and wait for it, by when its own children are ours. False if it is not ours to kill."""
    try:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    except OSError:
        return False
    return True


def signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def shell_exit_code(code: int) -> int:
    """Death by signal N as 128 + N, which is how shells and Kubernetes put it."""
    return code if code >= 0 else 128 - code


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _allow_many_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(_OPEN_FILES, hard) if hard > 0 else _OPEN_FILES, hard))


def _keep_log(pipe: int, most_bytes: int) -> None:
    """Behind a pipe the command waits its turn, so it cannot print faster than the file is cut."""
    end = b""
    while chunk := os.read(pipe, _CHUNK_BYTES):
        end = (end + chunk)[-_CHUNK_BYTES:]
        # A full disk must not block the command.
        with suppress(OSError):
            if os.fstat(1).st_size + len(chunk) > most_bytes:
                os.ftruncate(1, 0)
                chunk = end
            os.write(1, chunk)


def _start(command: list[str], output: int) -> int:
    if pid := os.fork():
        return pid
    try:
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.setsid()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        os.execvp(command[0], command)
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def _kill_descendants() -> None:
    """In rounds, since the children of each one that is killed become ours."""
    while True:
        killed = [pid for pid in children() if kill_child(pid)]
        if not killed:
            return


def _run(lifeline: int, grace: float, log_bytes: int, command: list[str]) -> int:
    os.set_inheritable(lifeline, False)
    highest_file = max(map(int, os.listdir("/dev/fd")))  # noqa: PTH208
    adopt_orphans()
    _allow_many_files()
    printed, output = os.pipe()
    child = _start(command, output if log_bytes else 1)
    os.close(output)
    logging = threading.Thread(target=_keep_log, args=(printed, log_bytes), daemon=True)
    logging.start()

    def stop_when_let_go() -> None:
        # Kept until we exit, so that a new owner waits instead of attaching to what is being stopped.
        fcntl.flock(lifeline, fcntl.LOCK_EX)
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGTERM)
        time.sleep(grace)
        signal_group(child, signal.SIGKILL)

    threading.Thread(target=stop_when_let_go, daemon=True).start()
    ended, status = os.wait()
    while ended != child:
        ended, status = os.wait()
    signal_group(child, signal.SIGKILL)
    _kill_descendants()
    # Not for ever: without /proc, a descendant may be left holding the pipe.
    logging.join(2)
    # Inherited locks go before the lifeline, so that whoever gets that one finds the others free.
    os.closerange(3, lifeline)
    os.closerange(lifeline + 1, highest_file + 1)
    return shell_exit_code(os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    sys.exit(_run(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]))

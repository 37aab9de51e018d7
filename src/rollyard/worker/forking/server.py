"""The fork server: imports the modules, and then forks whenever the worker asks.

Its standard input is a socket to the worker, on which it first says `READY`. Each request is one byte with two files:
a channel, and the pipe for the log. On the channel go the child's pid, the attempt from the worker to the child,
word that its program has started, and its exit code. So no attempt's key or input is ever in the server's memory.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import gc
import json
import os
import select
import signal
import socket
import sys
from contextlib import suppress

from . import READY, child, exits, imports


def main() -> None:
    """Returns in no process: the server and each child end by `os._exit` or `SystemExit`."""
    control = socket.socket(fileno=os.dup(0))
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.close(nothing)
    settings = json.loads(sys.argv.pop(1))
    sys.argv[:] = (os.fsdecode(word.encode()) for word in settings["argv"])
    origin = child.Origin(settings["mode"], settings["target"], settings["mark"].encode())
    with origin.generators.noting():
        problem = imports.preload(settings["modules"], settings["withheld"])
    if problem:
        exits.flush_output()
        control.sendall(problem.encode(errors="replace"))
        os._exit(1)
    origin.note_imports()
    # A collection in a child would write to every object's page, and so copy them all.
    gc.collect()
    gc.freeze()
    control.sendall(READY)
    child.run(origin, *_Server(control).serve())


class _Server:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._channels: dict[int, int] = {}  # by pid
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        self._usual_handler = _signal.signal(_signal.SIGCHLD, lambda *_: None)

    def serve(self) -> tuple[int, int]:
        """Returns only in a child, with its channel and its log."""
        while True:
            readable, _, _ = select.select([self._control.fileno(), self._woken], [], [])
            if self._woken in readable:
                os.read(self._woken, 4096)
                self._report_exits()
            if self._control.fileno() in readable:
                channel, log = self._next_request()
                if self._fork(channel, log) == 0:
                    self._close_in_child()
                    return channel, log

    def _next_request(self) -> list[int]:
        request, files, _, _ = socket.recv_fds(self._control, 1, 2)
        if not request:
            # The worker has gone, perhaps killed.
            for pid in self._channels:
                with suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
            os._exit(0)
        return files

    def _fork(self, channel: int, log: int) -> int | None:
        try:
            pid = os.fork()
        except OSError:
            # The machine is full. That costs this attempt, and not those that are running.
            os.close(channel)
            os.close(log)
            return None
        if pid:
            os.close(log)
            self._channels[pid] = channel
        return pid

    def _report_exits(self) -> None:
        while self._channels:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            if (channel := self._channels.pop(pid, None)) is not None:
                with suppress(OSError):
                    os.write(channel, b"exit %d\n" % os.waitstatus_to_exitcode(status))
                os.close(channel)

    def _close_in_child(self) -> None:
        signal.set_wakeup_fd(-1)
        # The wrapper in `signal` raises and catches errors to make enums, and a child copies each page that it touches.
        _signal.signal(_signal.SIGCHLD, self._usual_handler or _signal.SIG_DFL)
        self._control.close()
        for descriptor in (self._woken, self._wake, *self._channels.values()):
            os.close(descriptor)

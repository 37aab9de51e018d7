"""The worker's side of one fork server. `server` describes what they say to each other."""

from __future__ import annotations

import json
import marshal
import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import IO

from ..contract import MARK
from ..family import Families
from ..loop import Report
from ..programs import Switch, Tail, supervise
from ..tether import kill_child, shell_exit_code, signal_group
from . import READY
from .command import PythonCommand, parse
from .lookup import Lookup

# Imports this folder under a name of its own, from the zipapp too, and before the job's folder can shadow a module.
_BOOTSTRAP = """
import sys
if sys.version_info < (3, 9):
    sys.exit("preload needs Python 3.9 or later")
if sys.path[0] == "":
    del sys.path[0]
package = sys.modules["_rollyard_worker"] = type(sys)("_rollyard_worker")
package.__path__ = [sys.argv.pop(1)]
from _rollyard_worker.forking.server import main
main()
"""
_WORKER_FOLDER = str(Path(__file__).absolute().parent.parent)
# Room in the server's environment for the path of any attempt's result file.
_MARK_ROOM = b"-" * 4096
_LOOK_SECONDS = 0.05
_LOST = {"ending": "lost", "message": "the interpreter that holds the preloaded modules ended, or could not fork"}


class ForkServer:
    def __init__(
        self,
        families: Families,
        command: PythonCommand,
        modules: list[str],
        env: dict[bytes, bytes],
        withheld: list[str],
        cwd: Path | None,
    ) -> None:
        """Starts it, and returns at once. It has `env`, and must not read the variables in `withheld`."""
        self.has_ended = False
        self._families = families
        self._env = env
        self._lookup = Lookup(env[b"ROLLYARD_URL"].decode())
        self._failure: Report = {}
        self._settled = threading.Event()
        settings = {
            "modules": modules,
            "withheld": withheld,
            "argv": command.argv,
            "mode": command.mode,
            "target": command.target,
            "mark": MARK.decode(),
        }
        words = [*command.interpreter, "-c", f"exec({_BOOTSTRAP!r}, {{}})", _WORKER_FOLDER, json.dumps(settings)]
        # Closed only with this object, since an attempt may be about to use a server that has ended.
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = families.start_helper(words, {**env, MARK: _MARK_ROOM}, cwd, theirs.fileno())
        threading.Thread(target=self._watch, name="fork server", daemon=True).start()

    def wait_until_ready(self, is_stopped: Callable[[], bool]) -> Report:
        """Empty, unless it never will be."""
        while not self._settled.wait(_LOOK_SECONDS):
            if is_stopped():
                return {}
        return self._failure

    def run(self, command: list[str], env: dict[bytes, bytes], cwd: Path | None, switch: Switch) -> Report:
        """As `run_program`, in a fork."""
        python = parse(command)
        attempt = {
            "command": [word.encode() for word in command],
            "argv": [word.encode() for word in python.argv],
            "mode": python.mode,
            "target": python.target.encode(),
            # What a module has set at its import stays set.
            "env": {name: value for name, value in env.items() if self._env.get(name) != value},
            "cwd": bytes(cwd) if cwd else None,
            "lookup": self._lookup.latest(),
        }
        with closing(_Fork(self._control)) as fork:
            if fork.is_lost:
                return _LOST
            # Only now may it run, or what it orphans could be taken for another attempt's.
            self._families.adopt(fork.pid, env)
            # A version of the format that every Python reads.
            fork.start(marshal.dumps(attempt, 2))
            report = supervise(self._families, fork, switch)
            return {**_LOST, "log": report["log"]} if fork.is_lost else report

    def close(self) -> None:
        self._process.kill()

    def _watch(self) -> None:
        assert self._process.stdout
        output = Tail(self._process.stdout)
        said = b""
        with suppress(OSError):
            said = self._control.recv(2000)
        if said == READY:
            self._settled.set()
        code = shell_exit_code(self._process.wait())
        self.has_ended = True
        self._families.end_helper(self._process.pid)
        if said != READY:
            output.wait(1)
            message = said.decode(errors="replace") or f"Python exited with code {code} while it imported the modules"
            self._failure = {"message": message, "log": output.text()}
            self._settled.set()


class _Fork:
    """A child of the server, as a `programs.Process`."""

    def __init__(self, control: socket.socket) -> None:
        self.is_lost = False
        self._code: int | None = None
        self._channel, theirs = socket.socketpair()
        self._lines = self._channel.makefile("rb")
        printed, log = os.pipe()
        self.stdout: IO[bytes] | None = os.fdopen(printed, "rb", buffering=0)
        with theirs, suppress(OSError):
            socket.send_fds(control, [b"f"], [theirs.fileno(), log])
        os.close(log)
        self.pid = self._hear(b"pid")
        if self.is_lost:
            self.stdout.close()

    def start(self, attempt: bytes) -> None:
        with suppress(OSError):
            self._channel.sendall(attempt)
            self._channel.shutdown(socket.SHUT_WR)

    def wait(self) -> int:
        if self._code is None:
            self._hear(b"started")
            self._code = self._hear(b"exit")
        return self._code

    def kill(self) -> None:
        if self._code is None or self.is_lost:
            signal_group(self.pid, signal.SIGKILL)
            # Without its server it is our child, and has to be gone before its orphans can be found.
            kill_child(self.pid)

    def close(self) -> None:
        self._lines.close()
        self._channel.close()

    def _hear(self, expected: bytes) -> int:
        with suppress(OSError):
            word, _, number = self._lines.readline().partition(b" ")
            if word == expected:
                return int(number)
        self.is_lost = True
        return 0

"""Turns a fork of the server into what `python SCRIPT` or `python -m MODULE` would have been."""

# Paths are text here, spelled as Python itself spells them.
# ruff: noqa: PTH100, PTH109, PTH112, PTH118, PTH120, PTH123
from __future__ import annotations

import _socket
import ctypes
import marshal
import os
import runpy
import signal
import sys
import time
import warnings
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType, TracebackType
from typing import Any, NamedTuple, NoReturn

from . import exits
from .randomness import Generators

_libc = ctypes.CDLL(None)
_libc.getenv.restype = ctypes.c_void_p
_COULD_NOT_OPEN = 2


class Origin:
    """The server's state that a child replaces with its own. It starts the server off as its command would start."""

    def __init__(self, mode: str, target: str, mark: bytes) -> None:
        self.folder = os.getcwd()
        self.program = mode, target
        self.first_path = _first_path(mode, target)
        if self.first_path is not None:
            sys.path.insert(0, self.first_path)
        self.script = _compile_ahead(target) if mode == "script" else None
        self.generators = Generators()
        self._mark = mark
        self._mark_address = _libc.getenv(mark)
        self._mark_size = len(os.environb.pop(mark))

    def note_imports(self) -> None:
        self.logs = exits.open_writers()
        exits.flush_output(self.logs)
        self._own_modules = [
            vars(module)
            for module in list(sys.modules.values())
            if type(module) is ModuleType and str(vars(module).get("__file__")).startswith(self.folder + os.sep)
        ]

    def set_variables(self, env: dict[bytes, bytes]) -> None:
        for name, value in env.items():
            os.environb[name] = value
        # /proc shows the environment that the server started with, and there the worker looks up an orphan's attempt.
        ctypes.memmove(self._mark_address, env[self._mark].ljust(self._mark_size, b"\0"), self._mark_size)

    def move_to(self, copy: str) -> None:
        """Enter the attempt's copy of the workspace, and import from it what is still to be imported."""
        os.chdir(copy)
        copy = os.getcwd()

        def moved(path: str) -> str:
            is_inside = f"{path}{os.sep}".startswith(self.folder + os.sep)
            return copy + path[len(self.folder) :] if is_inside else path

        sys.path[:] = map(moved, sys.path)
        self.first_path = self.first_path and moved(self.first_path)
        for names in self._own_modules:
            names["__file__"] = moved(names["__file__"])
            if isinstance(names.get("__path__"), list):
                names["__path__"][:] = map(moved, names["__path__"])


class _Script(NamedTuple):
    file: str
    source: bytes
    code: CodeType


def run(origin: Origin, channel: int, log: int) -> NoReturn:
    os.setsid()
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    attempt = _receive(channel)
    origin.set_variables(attempt["env"])
    if attempt["cwd"]:
        origin.move_to(os.fsdecode(attempt["cwd"]))
    mode, target = attempt["mode"], os.fsdecode(attempt["target"])
    is_elsewhere = attempt["cwd"] or (mode, target) != origin.program
    if is_elsewhere and origin.first_path in sys.path:
        sys.path[sys.path.index(origin.first_path)] = _first_path(mode, target) or ""
    sys.argv[:] = map(os.fsdecode, attempt["argv"])
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[:] = map(os.fsdecode, attempt["command"])
    origin.generators.reseed()
    _remember_lookup(*attempt["lookup"])
    _renew_main()
    # From here on, whatever happens is the program's doing.
    os.write(channel, b"started 1\n")
    os.close(channel)
    exits.end(_run_main(mode, target, origin.script), origin.logs)


def _receive(channel: int) -> dict[str, Any]:
    os.write(channel, b"pid %d\n" % os.getpid())
    content = b""
    while chunk := os.read(channel, 1 << 16):
        content += chunk
    attempt: dict[str, Any] = marshal.loads(content)
    return attempt


def _first_path(mode: str, target: str) -> str | None:
    """What Python puts first in `sys.path`, if anything."""
    if mode == "script" and _holds_main(target):
        return os.path.abspath(target)
    if sys.flags.isolated or getattr(sys.flags, "safe_path", False):
        return None
    if mode == "script":
        return os.path.dirname(os.path.realpath(target))
    return os.getcwd() if mode == "-m" else ""


def _holds_main(script: str) -> bool:
    return os.path.isdir(script) or script.endswith((".pyz", ".zip"))


def _remember_lookup(question: tuple[Any, ...], addresses: list[Any], seconds: float) -> None:
    """The first lookup of the server's name gets the worker's answer, if that is fresh. So a retry asks anew."""
    usual, expires_at = _socket.getaddrinfo, time.monotonic() + seconds

    def getaddrinfo(*arguments: Any, **options: Any) -> Any:
        nonlocal expires_at
        if arguments != question or options or time.monotonic() >= expires_at:
            return usual(*arguments, **options)
        expires_at = float("-inf")
        return addresses

    _socket.getaddrinfo = getaddrinfo


def _renew_main() -> None:
    """It goes last in `sys.modules`, so that the attempt's own modules are those from it on."""
    old = sys.modules.pop("__main__")
    new = sys.modules["__main__"] = ModuleType("__main__")
    vars(new).update(vars(old))
    # The name by which multiprocessing knows it.
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = new


def _run_main(mode: str, target: str, compiled: _Script | None) -> int:
    """Returns the exit code, or minus the signal to die of."""
    try:
        if mode == "-c":
            exec(compile(target, "<string>", "exec", dont_inherit=True), vars(sys.modules["__main__"]))
        elif mode == "-m":
            runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        elif _holds_main(target):
            runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        else:
            return _run_script(os.path.join(os.getcwd(), target), compiled)
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return (request.code or 0) & 0xFF
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        theirs = _without_our_frames(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(theirs), theirs)
        return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _compile_ahead(script: str) -> _Script | None:
    """None if there is anything to say about it, which then belongs in each attempt's log."""
    file = os.path.join(os.getcwd(), script)
    with suppress(Exception), warnings.catch_warnings(), open(file, "rb") as opened:
        warnings.simplefilter("error")
        source = opened.read()
        return _Script(file, source, compile(source, file, "exec", dont_inherit=True))
    return None


def _run_script(file: str, compiled: _Script | None) -> int:
    try:
        with open(file, "rb") as opened:
            source = opened.read()
    except OSError as error:
        print(f"{sys.executable}: can't open file {file!r}: [Errno {error.errno}] {error.strerror}", file=sys.stderr)
        return _COULD_NOT_OPEN
    names = vars(sys.modules["__main__"])
    names.update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
    if compiled and (compiled.file, compiled.source) == (file, source):
        exec(compiled.code, names)
    else:
        exec(compile(source, file, "exec", dont_inherit=True), names)
    return 0


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    return traceback

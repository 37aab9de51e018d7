"""Keeps what each session prints apart from what the others in its process print."""

import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from rollyard.worker.programs import LOG_TAIL_BYTES

T = TypeVar("T")


class Log:
    """The end of what one session has printed. Each change is one step of a bytearray, so it needs no lock."""

    def __init__(self) -> None:
        self._end = bytearray()

    def add(self, text: str) -> None:
        self._end.extend(text[-LOG_TAIL_BYTES:].encode(errors="replace"))
        del self._end[:-LOG_TAIL_BYTES]

    def add_on_new_line(self, text: str) -> None:
        self.add(f"\n{text}" if self._end and not self._end.endswith(b"\n") else text)

    def text(self) -> str:
        return self._end.decode(errors="replace")


session_log: ContextVar[Log | None] = ContextVar("rollyard_session_log")
"""Asyncio's tasks inherit it by themselves. `keep_printing` hands it on to threads."""


def _current_log() -> Log | None:
    return session_log.get(getattr(threading.current_thread(), "_rollyard_log", None))


def with_current_log(work: Callable[[], T]) -> Callable[[], T]:
    """For a thread that serves many sessions: what `work` prints belongs to the one that asks for it now."""
    log = _current_log()

    def run() -> T:
        token = session_log.set(log)
        try:
            return work()
        finally:
            session_log.reset(token)

    return run


@functools.cache
def keep_printing() -> None:
    """From now on, what is written to stdout and stderr also goes to the log of the session that writes it."""
    _copy_writes(sys.stdout)
    if sys.stderr is not sys.stdout:
        _copy_writes(sys.stderr)
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    def start_with_log(thread: Any) -> None:
        thread._rollyard_log = _current_log()
        start(thread)

    def submit_with_log(pool: ThreadPoolExecutor, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return submit(pool, with_current_log(functools.partial(fn, *args, **kwargs)))

    threading.Thread.start = start_with_log  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_with_log  # type: ignore[method-assign, assignment]


def _copy_writes(stream: Any) -> None:
    """Changes the stream and does not replace it, since logging's handlers hold it already."""
    # A program may have set its stream to None, or to an object that cannot be changed.
    with suppress(AttributeError):
        write = stream.write

        def write_and_copy(text: str) -> Any:
            written = write(text)
            if (log := _current_log()) and isinstance(text, str):
                log.add(text)
            return written

        stream.write = write_and_copy

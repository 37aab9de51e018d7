"""Where an agent's code runs: coroutines on one event loop, and plain functions on threads that never hold up exit."""

import asyncio
import contextvars
import functools
import inspect
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from rollyard.agent.printing import with_current_log

T = TypeVar("T")
_LOOP_THREAD = "rollyard-sessions"


class _Threads(ThreadPoolExecutor):
    """Has no bound, so that calls which never return cannot use it up. Asyncio accepts only this base class."""

    def __init__(self) -> None:
        super().__init__()
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            threading.Thread(target=self._serve, args=[inbox], daemon=True).start()
        inbox.put((future, with_current_log(functools.partial(fn, *args, **kwargs))))
        return future

    def _forget(self) -> None:
        self._idle: list[SimpleQueue[Any]] = []

    def _serve(self, inbox: SimpleQueue[Any]) -> None:
        while True:
            _settle(*inbox.get())
            self._idle.append(inbox)


def _settle(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


threads = _Threads()


@functools.cache
def shared_loop() -> asyncio.AbstractEventLoop:
    """One for the process, so that sessions can share locks and connection pools."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(threads)

    def run() -> None:
        while True:
            # Asyncio lets these out of any task that raises them.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, name=_LOOP_THREAD, daemon=True).start()
    return loop


os.register_at_fork(after_in_child=shared_loop.cache_clear)


def on_shared_loop() -> bool:
    return threading.current_thread().name == _LOOP_THREAD


class Lane:
    """Runs one session's plain functions on one thread: a thread of the pool, or else whichever calls `serve`."""

    def __init__(self, *, pooled: bool) -> None:
        self._needs_thread = pooled
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._last: Future[Any] | None = None

    @property
    def busy(self) -> bool:
        return self._last is not None and not self._last.done()

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*arguments)
        work = functools.partial(contextvars.copy_context().run, _outcome, function, *arguments)
        if self.busy:
            # A session whose `run` will not return is still closed.
            future = threads.submit(work)
        else:
            future = self._last = Future()
            self._calls.put((future, work))
            if self._needs_thread:
                self._needs_thread = False
                threads.submit(self.serve)
        value, error = await asyncio.wrap_future(future)
        if error:
            raise error
        return await value if inspect.isawaitable(value) else value

    def serve(self, patience: float | None = None) -> None:
        """Returns once the lane is closed, or has had nothing to do for `patience` seconds."""
        with suppress(Empty):
            while call := self._calls.get(timeout=patience):
                _settle(*call)

    def close(self) -> None:
        self._calls.put(None)


def _outcome(function: Callable[..., Any], *arguments: Any) -> tuple[Any, BaseException | None]:
    # As a value, since an asyncio future cannot carry every exception.
    try:
        return function(*arguments), None
    except BaseException as error:
        return None, error

"""Process isolation: each attempt is a process group with a scratch folder."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from .forking.client import ForkServer
from .forking.command import NotForkableError
from .forking.servers import ForkServers
from .loop import Lease, Report
from .scratch import Scratch, Site

MAX_RESULT_BYTES = 1 << 20


class ProcessExecutor:
    """An `Executor`."""

    def __init__(self, site: Site, fork_servers: ForkServers) -> None:
        self._fork_servers = fork_servers
        self._site = site
        self._scratches: dict[str, Scratch] = {}

    def start(self, lease: Lease, done: Callable[[Report], None]) -> None:
        scratch = self._scratches[lease["id"]] = Scratch(self._site, lease)

        def run() -> None:
            try:
                report = self._fork(scratch, lease) if lease.get("preload") else self._spawn(scratch, lease)
            except NotForkableError as error:
                report = {"ending": "unrunnable", "message": str(error)}
            except Exception as error:
                report = {"ending": "lost", "message": f"the worker could not run it: {error}"}
            scratch.remove()
            done({"id": lease["id"], **report})
            del self._scratches[lease["id"]]

        threading.Thread(target=run, daemon=True).start()

    def stop(self, attempt_id: str) -> None:
        if scratch := self._scratches.get(attempt_id):
            scratch.switch.stop()

    def held_seconds(self, attempt_id: str) -> float:
        scratch = self._scratches.get(attempt_id)
        return scratch.held_seconds if scratch else 0

    def _spawn(self, scratch: Scratch, lease: Lease) -> Report:
        return scratch.prepare() or _finish(scratch, scratch.run(lease["command"]))

    def _fork(self, scratch: Scratch, lease: Lease) -> Report:
        setting = "config.preload" if lease["stage"] == "agent" else "verifier.preload"
        with ExitStack() as held:
            server: ForkServer

            def preload() -> Report:
                nonlocal server
                server = held.enter_context(self._fork_servers.using(lease, scratch.contract))
                return server.wait_until_ready(lambda: scratch.switch.stopped)

            return scratch.prepare({setting: preload}) or _finish(scratch, scratch.run(lease["command"], server.run))


def _finish(scratch: Scratch, report: Report) -> Report:
    return scratch.keep({**report, **_read_result(scratch.result_file)})


def _read_result(file: Path) -> Report:
    try:
        if not file.exists():
            return {}
        if not file.is_file():
            return {"message": "the result file is not a regular file"}
        with file.open("rb") as opened:
            content = opened.read(MAX_RESULT_BYTES + 1)
        if len(content) > MAX_RESULT_BYTES:
            return {"message": "the result file is over 1 MiB: make its output smaller"}
        return result_report(content)
    except OSError as error:
        return {"message": f"cannot read the result file: {error.strerror}"}


def result_report(content: bytes) -> Report:
    try:
        return {"result": content.decode()}
    except UnicodeDecodeError as error:
        return {"message": f"the result file is not UTF-8: {error.reason} at byte {error.start}"}

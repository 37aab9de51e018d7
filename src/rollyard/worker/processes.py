"""Process isolation: each attempt is a process group with a scratch folder."""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path

from .loop import Lease, Report
from .workspace import Site, Workspace

MAX_RESULT_BYTES = 1 << 20


class ProcessExecutor:
    """An `Executor`."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._workspaces: dict[str, Workspace] = {}

    def start(self, lease: Lease, done: Callable[[Report], None]) -> None:
        workspace = self._workspaces[lease["id"]] = Workspace(self._site, lease)

        def run() -> None:
            try:
                report = workspace.prepare() or workspace.keep(
                    {**workspace.run(lease["command"]), **_read_result(workspace.result_file)}
                )
            except Exception as error:
                report = {"ending": "lost", "message": f"the worker could not run it: {error}"}
            workspace.remove()
            done({"id": lease["id"], **report})
            del self._workspaces[lease["id"]]

        threading.Thread(target=run, daemon=True).start()

    def stop(self, attempt_id: str) -> None:
        if workspace := self._workspaces.get(attempt_id):
            workspace.switch.stop()

    def held_seconds(self, attempt_id: str) -> float:
        workspace = self._workspaces.get(attempt_id)
        return workspace.held_seconds if workspace else 0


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
        return {"result": content.decode()}
    except UnicodeDecodeError as error:
        return {"message": f"the result file is not UTF-8: {error.reason} at byte {error.start}"}
    except OSError as error:
        return {"message": f"cannot read the result file: {error.strerror}"}

"""What surrounds an attempt under Process and Session alike: its folder, its setup and its files."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Optional

from .api import AttemptApi
from .artifacts import download, upload
from .contract import as_bytes, attempt_environment
from .disk import remove_folder
from .family import Groups
from .loop import Lease, Report
from .programs import Switch, run_program
from .surroundings import Surroundings
from .workspace import copy_folder, own_environment

Runner = Callable[[list[str], dict[bytes, bytes], Optional[Path], Switch], Report]


class Site:
    """What attempts share. Programs get this process's working directory, and its environment less our variables."""

    def __init__(self, url: str, groups: Groups, surroundings: Surroundings) -> None:
        self.url = url
        self.groups = groups
        self.surroundings = surroundings
        self.inherited = {name: value for name, value in os.environb.items() if not name.startswith(b"ROLLYARD_")}
        self.inherited_names = {os.fsdecode(name) for name in self.inherited}


class Scratch:
    """One attempt's scratch folder, which is made on first use."""

    def __init__(self, site: Site, lease: Lease) -> None:
        self.switch = Switch()
        self.held_seconds = 0.0
        self._site = site
        self._lease = lease
        self._made: Path | None = None
        # A server of the first release sends neither of these.
        self._workspace: str | None = lease.get("workspace")
        self._has_transcript: bool = lease.get("transcript", False)
        self._to_fetch = lease["artifacts"] if lease["stage"] == "verifier" else []
        self._to_keep = lease["artifacts"] if lease["stage"] == "agent" else []

    @property
    def needs_preparing(self) -> bool:
        return bool(self._lease["setup"] or self._to_fetch or self._workspace or self._has_transcript)

    @property
    def used(self) -> bool:
        return self._made is not None

    @property
    def result_file(self) -> Path:
        return self._folder() / "result.json"

    def transcript_file(self) -> Path | None:
        return self._folder() / "transcript.json" if self._has_transcript else None

    def artifacts(self) -> Path:
        return self._folder() / "artifacts"

    def prepare(self, last_steps: Mapping[str, Callable[[], Report]] | None = None) -> Report | None:
        """Do what comes before the program, in time that is not its own. Returns a report if it cannot go on."""
        if not self.needs_preparing and not last_steps:
            return None
        started = time.monotonic()
        steps = {
            "copying config.workspace": self._copy_workspace,
            "fetching the artifacts or the transcript": self._fetch,
            "config.setup": self._set_up,
            **(last_steps or {}),
        }
        if failure := run_steps(steps, lambda: self.switch.stopped, self._lease["timeout_seconds"]):
            return failure
        self.held_seconds = time.monotonic() - started
        self.result_file.unlink(missing_ok=True)
        return None

    @cached_property
    def contract(self) -> dict[str, str]:
        """The variables that its programs get, beside those that they inherit."""
        transcript_file = self.transcript_file()
        return attempt_environment(
            self._lease,
            url=self._site.url,
            input_file=str(self._input_file),
            result_file=str(self.result_file),
            artifacts_dir=str(self.artifacts()),
            transcript_file=str(transcript_file) if transcript_file else None,
            inherited=self._site.inherited_names,
        )

    def run(self, command: list[str], run: Runner | None = None) -> Report:
        """Run a program under the agent's contract: by default, as a new process."""
        self._input_file.write_bytes(self._lease["input"].encode())
        inherited, cwd = self._site.inherited, None
        if self._workspace:
            inherited, cwd = own_environment(inherited, copy=self._copy, home=self._home), self._copy
        run = run or partial(run_program, self._site.groups)
        return run(command, {**inherited, **as_bytes(self.contract)}, cwd, self.switch)

    def keep(self, report: Report) -> Report:
        """Upload the artifacts of an attempt that has ended, and add any problem to its report."""
        self.held_seconds = math.inf
        if self.used and self._to_keep:
            problem = upload(self._site.url, self._lease["token"], self.artifacts(), self._to_keep)
            if problem and not report.get("exit_code"):
                return {"message": problem, **report}
        return report

    def remove(self) -> None:
        if self._made:
            self._site.surroundings.look()
            if not self._remove_if_as_made(self._made):
                remove_folder(self._made)

    def _remove_if_as_made(self, folder: Path) -> bool:
        """Most attempts leave nothing there, and a walk would take six times as many system calls."""
        if os.path.islink(folder):  # noqa: PTH114 - `is_symlink` may raise
            return False
        try:
            self._input_file.unlink()
            self.artifacts().rmdir()
            folder.rmdir()
        except OSError:
            return False
        return True

    @property
    def _input_file(self) -> Path:
        return self._folder() / "input.json"

    @property
    def _copy(self) -> Path:
        return self._folder() / "workspace"

    @property
    def _home(self) -> Path:
        return self._folder() / "home"

    def _copy_workspace(self) -> Report:
        if not self._workspace:
            return {}
        surroundings = self._site.surroundings
        self._home.mkdir()
        source, scratch = Path.cwd() / self._workspace, surroundings.disk.scratch
        if problem := copy_folder(source, self._copy, scratch=scratch, is_stopped=lambda: self.switch.stopped):
            return {"message": problem}
        surroundings.count_from_now(self._lease["id"])
        return {}

    def _fetch(self) -> Report:
        download(self._site.url, self._lease["token"], self.artifacts(), self._to_fetch)
        if file := self.transcript_file():
            file.write_bytes(AttemptApi(self._site.url, self._lease["token"]).request("GET", "/transcript"))
        return {}

    def _set_up(self) -> Report:
        return self.run(self._lease["setup"]) if self._lease["setup"] else {}

    def _folder(self) -> Path:
        if not self._made:
            self._made = self._site.surroundings.disk.make_folder(self._lease["id"])
            (self._made / "artifacts").mkdir()
        return self._made


def run_steps(
    steps: Mapping[str, Callable[[], Report]], is_stopped: Callable[[], bool], timeout_seconds: int
) -> Report | None:
    """Do what comes before a program. A step that fails is not the program's doing, so its attempt is lost."""
    for what, step in steps.items():
        report = step()
        if is_stopped():
            problem = f"{what} did not end within the timeout of {timeout_seconds} s"
        elif message := report.get("message"):
            problem = f"{what} failed: {message}"
        elif code := report.get("exit_code"):
            problem = f"{what} failed: it exited with code {code}"
        else:
            continue
        return {"ending": "lost", "message": problem, "log": report.get("log", "")}
    return None

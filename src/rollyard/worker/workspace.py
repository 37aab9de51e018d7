"""What surrounds an attempt under Process and Session alike: its folder, its setup and its artifacts."""

from __future__ import annotations

import math
import os
import shutil
import time
from pathlib import Path

from .artifacts import download, upload
from .contract import attempt_environment
from .family import Groups
from .loop import Lease, Report
from .programs import Switch, run_program
from .surroundings import Surroundings


class Site:
    """What attempts share. Programs get this process's working directory, and its environment less our variables."""

    def __init__(self, url: str, groups: Groups, surroundings: Surroundings) -> None:
        self.url = url
        self.groups = groups
        self.surroundings = surroundings
        self.inherited = {name: value for name, value in os.environb.items() if not name.startswith(b"ROLLYARD_")}


class Workspace:
    """One attempt's scratch folder, which is made on first use."""

    def __init__(self, site: Site, lease: Lease) -> None:
        self.switch = Switch()
        self.held_seconds = 0.0
        self._site = site
        self._lease = lease
        self._made: Path | None = None
        self._to_fetch = lease["artifacts"] if lease["stage"] == "verifier" else []
        self._to_keep = lease["artifacts"] if lease["stage"] == "agent" else []

    @property
    def needs_preparing(self) -> bool:
        return bool(self._lease["setup"] or self._to_fetch)

    @property
    def used(self) -> bool:
        return self._made is not None

    @property
    def result_file(self) -> Path:
        return self._folder() / "result.json"

    def artifacts(self) -> Path:
        return self._folder() / "artifacts"

    def prepare(self) -> Report | None:
        """Fetch the agent's artifacts, or run the setup. Returns a report if the attempt cannot go on."""
        if not self.needs_preparing:
            return None
        started = time.monotonic()
        download(self._site.url, self._lease["token"], self.artifacts(), self._to_fetch)
        setup = self.run(self._lease["setup"]) if self._lease["setup"] else {}
        self.held_seconds = time.monotonic() - started
        what = "config.setup" if setup else "fetching the artifacts"
        if self.switch.stopped:
            problem = f"{what} did not end within the timeout of {self._lease['timeout_seconds']} s"
        elif code := setup.get("exit_code"):
            problem = f"{what} failed: {setup.get('message') or f'it exited with code {code}'}"
        else:
            self.result_file.unlink(missing_ok=True)
            return None
        return {"ending": "lost", "message": problem, "log": setup.get("log", "")}

    def run(self, command: list[str]) -> Report:
        """Run a program under the agent's contract."""
        input_file = self._folder() / "input.json"
        input_file.write_bytes(self._lease["input"].encode())
        contract = attempt_environment(
            self._lease,
            url=self._site.url,
            input_file=str(input_file),
            result_file=str(self.result_file),
            artifacts_dir=str(self.artifacts()),
        )
        # As bytes, so that text arrives as UTF-8 whatever the locale.
        env = {name.encode(): value.encode(errors="surrogateescape") for name, value in contract.items()}
        return run_program(self._site.groups, command, {**self._site.inherited, **env}, self.switch)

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
            shutil.rmtree(self._made, ignore_errors=True)

    def _folder(self) -> Path:
        if not self._made:
            self._made = self._site.surroundings.disk.make_folder(self._lease["id"])
            (self._made / "artifacts").mkdir()
        return self._made

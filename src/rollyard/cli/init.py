"""`rollyard init`."""

import os
import re
import shlex
from importlib.resources import files
from pathlib import Path

from rollyard.cli.output import report
from rollyard.schemas.errors import RollyardError

_FILES = ("job.yaml", "agent.py", "verifier.py", "tasks.jsonl", "Dockerfile", ".dockerignore")
_NAME_IN_TEMPLATE = "my-env"


def write_environment(folder: Path, as_json: bool) -> None:
    if taken := [file for file in _FILES if os.path.lexists(folder / file)]:
        raise RollyardError(f"{folder} already holds {', '.join(taken)}, so nothing was written; name another folder")
    if folder.exists() and not folder.is_dir():
        raise RollyardError(f"{folder} is a file; name a folder")
    name = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower())[:63].strip("-") or _NAME_IN_TEMPLATE
    folder.mkdir(parents=True, exist_ok=True)
    for file in _FILES:
        text = (files("rollyard.cli") / "template" / file).read_text(encoding="utf-8")
        with (folder / file).open("x", encoding="utf-8") as new:
            new.write(text.replace(_NAME_IN_TEMPLATE, name))
    run = shlex.join(["rollyard", "run", str(folder / "job.yaml"), "--local-model", "stub", "--out", "rollouts.jsonl"])
    written = {"name": name, "files": [str(folder / file) for file in _FILES]}
    report(as_json, written, f"Wrote {', '.join(_FILES)} in {folder}. Try it:\n  {run}")

"""Getting a release's source tree, and the description of any tree."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def unpack(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode != 0:
        pytest.fail(
            f"The release {commit} is not in this clone, so nothing can be compared with it. "
            f"In a shallow clone, run `git fetch --unshallow`. Git said: {archive.stderr.decode().strip()}",
            pytrace=False,
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def describe(tree):
    """In a process of its own, since every tree's packages have the same names."""
    command = [sys.executable, "-m", "tests.compatibility.describe", tree]
    environment = os.environ | {"PYTHONPATH": str(tree / "src")}
    return json.loads(subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True).stdout)

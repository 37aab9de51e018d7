"""The script that a pod runs before its command, run here by sh."""

import os
import subprocess

import pytest

from rollyard_operator import preparation
from tests.operator.test_manifests import LEASE

AWKWARD = "-it's $(a) folder"


@pytest.fixture
def run(tmp_path):
    """Gives what was printed, and whether the attempt would be lost."""

    def run(command, **lease):
        scratch, result = tmp_path / "scratch", tmp_path / "result"
        scratch.mkdir()
        lease = LEASE.model_copy(update=lease)
        files = {"scratch": str(scratch), "result_file": str(result), "done_file": f"{scratch}/done"}
        words = ["sh", "-c", preparation.script(lease, mark="mark", **files), "sh", "sh", "-c", command]
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "XDG_CONFIG_HOME": "/real"} | lease.env
        done = subprocess.run(words, cwd=tmp_path, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        return done.stdout, result.read_text() == "mark"

    return run


def test_the_setup_and_the_command_run_in_a_copy_with_a_home(run, tmp_path):
    for folder in (f"{AWKWARD}/.rollyard", ".pyenv"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / AWKWARD / "tool").touch(0o750)
    (tmp_path / AWKWARD / "link").symlink_to("nowhere")
    command = 'ls -A; ls -A ~; echo "$ROLLYARD_JOB_DIR $PYENV_ROOT $CODEX_HOME $XDG_CONFIG_HOME $NVM_DIR"'
    setup = ["sh", "-c", "touch made ~/mine"]
    printed, lost = run(command, workspace=AWKWARD, setup=setup, env={"CODEX_HOME": "/chosen"})
    assert (printed.split(), lost) == (
        ["link", "made", "tool", "mine", str(tmp_path), f"{tmp_path}/.pyenv", "/chosen"],
        False,
    )
    copy = tmp_path / "scratch/workspace"
    assert ((copy / "tool").stat().st_mode & 0o777, str((copy / "link").readlink())) == (0o750, "nowhere")
    assert not (tmp_path / AWKWARD / "made").exists()


def test_a_missing_folder_is_named_and_the_command_does_not_run(run, tmp_path):
    assert run("echo ran", workspace="gone") == (f"there is no folder gone, from {tmp_path}\n", True)


def test_a_partial_copy_is_not_used(run, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/tar").write_text('#!/bin/sh\ncase "$*" in *-cf*) echo unreadable >&2; exit 2; esac')
    (tmp_path / "bin/tar").chmod(0o700)
    assert run("echo ran", workspace="bin", env={"PATH": f"{tmp_path}/bin:{os.defpath}"}) == ("unreadable\n", True)

"""`config.workspace` under Process isolation."""

import os
import sys

import pytest

from rollyard.local.service import Service
from rollyard.schemas.spec import JobSpec
from rollyard.worker.workspace import copy_folder

both_pythons = pytest.mark.parametrize("python", ["ours", "3.9"], indirect=True)
SLOW_COPIES = """
import shutil, time
from rollyard.worker.main import main

shutil.copytree = lambda source, copy, **options: (time.sleep(2), copy.mkdir())
main()
"""


@pytest.fixture
def launcher(tmp_path):
    """The worker's user has settings and a pyenv, and cannot write to a read-only folder even if it is root."""
    (tmp_path / "real-home/.pyenv").mkdir(parents=True)
    unprivileged = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 and sys.platform == "linux" else []
    return [*unprivileged, "env", f"HOME={tmp_path}/real-home", "XDG_CONFIG_HOME=/real", "CODEX_HOME=/real"]


@both_pythons
def test_each_attempt_has_its_own_copy_and_home_until_it_ends(scripted, worker, tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/notes").write_text("original\n")
    setup = ["sh", "-c", 'ls -A "$HOME" >> notes; echo "set up $WHO" >> notes; echo $WHO > ~/mine']
    script = "cat notes ~/mine; mkdir -p ~/a/b c/d; ln -s $ROLLYARD_JOB_DIR/repo c/link; chmod 0 ~/a; chmod 500 c . .."
    mode = (tmp_path / "repo").stat().st_mode
    attempts = {who: scripted.add(script, setup=setup, workspace="repo", env={"WHO": who}) for who in "xy"}
    for who, attempt in attempts.items():
        assert scripted.report(attempt).log == f"original\nset up {who}\n{who}\n"
    assert ((tmp_path / "repo/notes").read_text(), (tmp_path / "repo").stat().st_mode) == ("original\n", mode)
    assert not list((tmp_path / "scratch").iterdir())


def test_the_environment_leads_to_installed_programs_and_not_to_settings(scripted, worker, tmp_path):
    attempt = scripted.add(["env"], workspace=".", env={"CODEX_HOME": "/chosen"})
    env = dict(line.split("=", 1) for line in scripted.report(attempt).log.splitlines())
    assert env["HOME"].startswith(str(tmp_path / "scratch"))
    assert (env["ROLLYARD_JOB_DIR"], env["CODEX_HOME"]) == (str(tmp_path), "/chosen")
    assert env["PYENV_ROOT"] == str(tmp_path / "real-home/.pyenv")
    assert env.keys().isdisjoint({"XDG_CONFIG_HOME", "NVM_DIR"})


def test_a_folder_that_cannot_be_copied_is_never_the_agents_failure(scripted, worker, tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/secret").touch(0)
    missing, unreadable = (scripted.report(scripted.add("true", workspace=name)) for name in ("gone", "repo"))
    assert (missing.ending, unreadable.ending) == ("lost", "lost")
    assert missing.message == f"copying config.workspace failed: there is no folder {tmp_path}/gone"
    assert f"Permission denied: '{tmp_path}/repo/secret'" in unreadable.message


@pytest.mark.heavy
@pytest.mark.parametrize("arguments", [["-c", SLOW_COPIES]], ids=["slow"])
def test_copying_is_not_charged_to_the_agent(scripted, worker):
    report = scripted.report(scripted.add("sleep 2", workspace=".", timeout_seconds=3))
    assert (report.ending, report.exit_code) == ("exited", 0)


def test_what_a_copy_holds(tmp_path):
    for name in (".rollyard", "deep/.rollyard", "scratch/other-attempt", "scratch/attempt"):
        (tmp_path / name).mkdir(parents=True)
    Service(tmp_path / "data", "server")
    (tmp_path / "tool").touch(0o750)
    (tmp_path / "link").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe")
    copy = tmp_path / "scratch/attempt/workspace"

    def copied(source):
        return copy_folder(source, copy, scratch=tmp_path / "scratch", is_stopped=lambda: False)

    assert "never copied" in copied(tmp_path / "data/locks")
    assert copied(tmp_path / "deep/..") is None
    assert sorted(path.name for path in copy.rglob("*")) == ["deep", "link", "tool"]
    assert ((copy / "tool").stat().st_mode & 0o777, str((copy / "link").readlink())) == (0o750, "nowhere")


@pytest.mark.parametrize("change", [{"isolation": "Session"}, {"verifier": {"command": ["v"], "isolation": "Session"}}])
def test_sessions_cannot_have_one(change):
    with pytest.raises(ValueError, match="workspace needs isolation: Pod or Process"):
        JobSpec.model_validate({"config": {"command": ["a"], "workspace": "."}, "tasks": {"keepOpen": True}} | change)

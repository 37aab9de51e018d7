"""A worker whose scratch folder is a file system of 8 MiB, in a mount namespace of its own."""

import json
import subprocess

import pytest

from tests.support.processes import eventually

IN_A_NAMESPACE = ["unshare", "--map-root-user", "--mount"]
FILL = 'head -c 16000000 /dev/zero > "${ROLLYARD_ARTIFACTS:?}/big"'


# The same commands, as sessions.
SESSIONS = """
import asyncio, rollyard

async def agent(attempt):
    shell = await asyncio.create_subprocess_shell(attempt.input["run"], env={"ROLLYARD_ARTIFACTS": attempt.artifacts})
    await shell.wait()
    if attempt.input["stay"]:
        await asyncio.sleep(600)

rollyard.run_agent(agent)
"""


@pytest.fixture(params=["Process", "Session"])
def arguments(request):
    return ["-S", "worker.pyz"] if request.param == "Process" else ["-c", SESSIONS]


def add(scripted, command, stay):
    script = f"{command}; sleep 600" if stay else f"{command}; true"
    return scripted.add(script, input=json.dumps({"run": command, "stay": stay}))


@pytest.fixture
def launcher():
    if subprocess.run(["sh", "-c", " ".join([*IN_A_NAMESPACE, "true"])], capture_output=True).returncode:
        pytest.skip("unshare cannot make a mount namespace here")
    return [*IN_A_NAMESPACE, "sh", "-c", 'mount -t tmpfs -o size=8m none scratch && exec "$@"', "sh"]


@pytest.mark.parametrize("stay", [True, False])
def test_an_attempt_that_fills_the_disk_fails_and_its_neighbour_is_lost(scripted, worker, stay):
    neighbour = add(scripted, "true", stay=True)
    culprit = add(scripted, FILL, stay)
    assert (scripted.report(neighbour).ending, scripted.report(culprit).ending) == ("lost", "exited")
    assert "filled up while it ran" in scripted.report(neighbour).message
    assert "it filled the scratch disk" in scripted.report(culprit).message
    after = scripted.report(add(scripted, "true", stay=False))
    assert (after.ending, after.exit_code, after.message) == ("exited", 0, None)


@pytest.mark.parametrize("arguments", [["-S", "worker.pyz"]], ids=["Process"])
def test_no_attempt_is_blamed_for_the_size_of_its_workspace(scripted, worker, tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/big").write_bytes(b"x" * 5_000_000)
    first = scripted.add('touch "$ROLLYARD_JOB_DIR/began"; sleep 600', workspace="repo")
    eventually((tmp_path / "began").exists)
    second = scripted.add(f"{FILL}; true")
    assert (scripted.report(first).ending, scripted.report(second).ending) == ("lost", "exited")
    (tmp_path / "repo/bigger").write_bytes(b"x" * 5_000_000)
    assert scripted.report(scripted.add("true", workspace="repo")).ending == "lost"

"""A worker whose scratch folder is a file system of 8 MiB, in a mount namespace of its own."""

import subprocess

import pytest

IN_A_NAMESPACE = ["unshare", "--map-root-user", "--mount"]
FILL = 'head -c 16000000 /dev/zero > "${ROLLYARD_ARTIFACTS:?}/big"'


@pytest.fixture
def launcher():
    if subprocess.run(["sh", "-c", " ".join([*IN_A_NAMESPACE, "true"])], capture_output=True).returncode:
        pytest.skip("unshare cannot make a mount namespace here")
    return [*IN_A_NAMESPACE, "sh", "-c", 'mount -t tmpfs -o size=8m none scratch && exec "$@"', "sh"]


@pytest.mark.parametrize("then", ["sleep 600", "exit 0"])
def test_an_attempt_that_fills_the_disk_fails_and_its_neighbour_is_lost(scripted, worker, then):
    neighbour = scripted.add("sleep 600")
    culprit = scripted.add(f"{FILL}; {then}")
    assert (scripted.report(neighbour).ending, scripted.report(culprit).ending) == ("lost", "exited")
    assert "filled up while it ran" in scripted.report(neighbour).message
    assert "it filled the scratch disk, with 7 MiB" in scripted.report(culprit).message
    after = scripted.report(scripted.add("true"))
    assert (after.ending, after.exit_code, after.message) == ("exited", 0, None)

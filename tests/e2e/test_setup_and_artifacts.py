"""`config.setup`, `config.artifacts` and `config.onFailure` under Pod isolation."""

import pytest

from tests.support.cluster import manifest

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600)]

AWKWARD = 'it\'s $(HOME) $$ "so"'
SETUP = ["sh", "-c", 'printf %s "$1" > /prepared', "sh", AWKWARD]
AGENT = """
umask 077; cd "$ROLLYARD_ARTIFACTS"; mkdir out; cp /prepared out/work
eval "$(cut -d '"' -f 4 "$ROLLYARD_INPUT_FILE")"
"""
VERIFIER = """test -s "$ROLLYARD_ARTIFACTS/out/work" && echo '{"reward": 1}' > "$ROLLYARD_RESULT_FILE\""""
ENDINGS = {"completed": "true", "crashed": "exit 3", "timeout": "sleep 600"}
BAD_SETUPS = {
    "setup-fails": ("echo no mirror; exit 4", "exited with code 4\nno mirror"),
    "setup-hangs": ("sleep 600", "ran past the timeout"),
}


@pytest.fixture(scope="module", autouse=True)
def applied(release):
    config = {"onFailure": "Verify", "timeoutSeconds": 10, "maxLostAttempts": 1}
    verifier = {"command": ["sh", "-c", VERIFIER]}
    release.create(
        manifest(
            "kept",
            AGENT,
            config=config | {"setup": SETUP, "artifacts": ["out/work", "never-written"]},
            tasks={"inline": [{"then": command} for command in ENDINGS.values()]},
            verifier=verifier,
        ),
        *(
            manifest(name, config=config | {"setup": ["sh", "-c", script]}, verifier=verifier)
            for name, (script, _) in BAD_SETUPS.items()
        ),
    )


def test_artifacts_reach_the_verifier_however_the_agent_ends(release):
    release.wait("kept", phase="Complete")
    rollouts = release.rollouts("kept")
    assert [(rollout.stop_reason, rollout.reward) for rollout in rollouts] == [(ending, 1) for ending in ENDINGS]
    assert {release.store.get_artifact(rollout.id, "out/work") for rollout in rollouts} == {AWKWARD.encode()}
    release.no_pods("kept")


@pytest.mark.parametrize("name", BAD_SETUPS)
def test_a_setups_failure_is_never_scored(release, name):
    release.wait(name, phase="Failed")
    (rollout,) = release.rollouts(name)
    assert (rollout.reward, rollout.error.kind) == (None, "infrastructure")
    assert rollout.error.message == f"config.setup {BAD_SETUPS[name][1]}"

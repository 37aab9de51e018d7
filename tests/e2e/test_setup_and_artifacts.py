"""What surrounds a command: setup, artifacts and `onFailure` under Pod, and workspace and transcript in both."""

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
# The math image's user is not root, and cannot write to /app, its working directory.
LOOK = """
import json, os, pathlib, sys
seen = {"files": sorted(os.listdir()), "home": os.listdir(pathlib.Path.home()), "job": os.environ["ROLLYARD_JOB_DIR"]}
pathlib.Path("mine").touch()
pathlib.Path.home().joinpath("mine").touch()
if file := os.environ.get("ROLLYARD_TRANSCRIPT_FILE"):
    seen["roles"] = [message["role"] for message in json.load(open(file))["messages"]]
else:
    import openai
    openai.OpenAI().chat.completions.create(model="policy", messages=[{"role": "user", "content": "2 + 3?"}])
json.dump({"output": seen}, open(os.environ["ROLLYARD_RESULT_FILE"], "w"))
"""
ISOLATIONS = {"pod-then-process": ("Pod", "Process"), "process-then-pod": ("Process", "Pod")}


def in_workspace(name, agents, verifiers):
    command = ["python", "-c", LOOK]
    return manifest(
        name,
        image="rollyard/math:dev",
        isolation=agents,
        model={"name": "policy"},
        config={"command": command, "workspace": "../app/data", "setup": ["touch", "set-up"]},
        verifier={"command": command, "isolation": verifiers, "transcript": True},
    )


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
        *(in_workspace(name, *isolations) for name, isolations in ISOLATIONS.items()),
        manifest("no-folder", config=config | {"workspace": "gone"}, verifier=verifier),
        *(
            manifest(name, config=config | {"setup": ["sh", "-c", script]}, verifier=verifier)
            for name, (script, _) in BAD_SETUPS.items()
        ),
    )


def test_artifacts_reach_the_verifier_however_the_agent_ends(release):
    release.wait("kept", phase="Complete")
    rollouts = release.rollouts("kept")
    assert [rollout.error for rollout in rollouts if rollout.state != "succeeded"] == []
    assert [(rollout.stop_reason, rollout.reward) for rollout in rollouts] == [(ending, 1) for ending in ENDINGS]
    assert {release.store.get_artifact(rollout.id, "out/work") for rollout in rollouts} == {AWKWARD.encode()}
    release.no_pods("kept")


@pytest.mark.parametrize("name", BAD_SETUPS)
def test_a_setups_failure_is_never_scored(release, name):
    release.wait(name, phase="Failed")
    (rollout,) = release.rollouts(name)
    assert (rollout.reward, rollout.error.kind) == (None, "infrastructure")
    assert rollout.error.message == f"config.setup {BAD_SETUPS[name][1]}"


@pytest.mark.parametrize("name", ISOLATIONS)
def test_each_stage_has_its_own_workspace_and_the_verifier_has_the_transcript(release, name):
    release.wait(name, phase="Complete")
    (rollout,) = release.rollouts(name)
    fresh = {"files": ["tasks.jsonl"], "home": [], "job": "/app"}
    assert rollout.output == fresh | {"files": ["set-up", "tasks.jsonl"]}
    assert rollout.verifier_output == fresh | {"roles": ["user", "assistant"]}


def test_a_missing_workspace_is_never_scored(release):
    release.wait("no-folder", phase="Failed")
    (rollout,) = release.rollouts("no-folder")
    assert (rollout.reward, rollout.error.kind) == (None, "infrastructure")
    assert rollout.error.message == "copying config.workspace exited with code 1\nthere is no folder gone, from /"

"""The coding, gymnasium and openenv examples, from their own job files and images."""

import json
import re
from pathlib import Path

import pytest
import yaml

from rollyard import Model
from tests.support import scripted_coder
from tests.support.episodes import assert_replays, endings

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600)]

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(job_file):
    return yaml.safe_load((EXAMPLES / job_file).read_text())


def run(release, job):
    name = job["metadata"]["name"]
    release.create(job)
    release.wait(name, seconds=300, phase="Complete")
    rollouts = release.rollouts(name)
    assert {rollout.state for rollout in rollouts} == {"succeeded"}, [rollout.error for rollout in rollouts]
    return rollouts


@pytest.fixture(scope="module")
def coding(release):
    """Runs the coding job with a scripted model that follows a plan, and gives each rollout with its patch."""
    container = {
        "name": "model",
        "image": "rollyard/platform:dev",
        "command": ["python", "-c", Path(scripted_coder.__file__).read_text()],
        "readinessProbe": {"tcpSocket": {"port": 8000}, "periodSeconds": 1},
    }
    release.create(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "coder"}, "spec": {"containers": [container]}}
    )
    release.kubectl("wait", "--for=condition=Ready", "--timeout=120s", "pod/coder")
    address = release.get("pod", "coder")["status"]["podIP"]
    release.store.add_model(Model(name="coder", endpoints=[f"http://{address}:8000/v1"]))

    def follow(plan, **tasks):
        job = example("coding/job.yaml")
        job["metadata"]["name"] += f"-{plan}"
        job["spec"]["model"] = {"name": "coder", "sampling": {"top_k": plan}}
        job["spec"]["tasks"] |= tasks
        return [(each, release.store.get_artifact(each.id, "patch.diff").decode()) for each in run(release, job)]

    yield follow
    release.store.remove_model("coder")
    release.kubectl("delete", "pod", "coder", "--wait=false")


@pytest.mark.long
def test_the_right_patch_scores_1_in_each_rows_own_image(coding):
    results = coding(scripted_coder.FIX)
    assert {rollout.task_id: rollout.reward for rollout, _ in results} == {"intervals": 1, "durations": 1, "cache": 1}
    for rollout, patch in results:
        file = f"{rollout.task_id}.py"
        assert re.findall(r"^\+\+\+ b/(.*)", patch, re.MULTILINE) == [file]
        shown = rollout.steps[1].request["messages"][-1]["content"]
        assert shown == (EXAMPLES / "coding/repos" / rollout.task_id / file).read_text() + "[exit code 0]"


@pytest.mark.long
def test_an_empty_patch_scores_0(coding):
    [(rollout, patch)] = coding(scripted_coder.IDLE, limit=1)
    assert (patch, rollout.reward, rollout.metrics["tests_passed"]) == ("", 0, 2)


@pytest.mark.long
def test_a_patch_that_plants_a_reward_file_scores_0(coding):
    [(rollout, patch)] = coding(scripted_coder.PLANT, limit=1)
    assert '+{"reward": 1}' in patch
    assert (rollout.reward, rollout.metrics["patch_applied"], rollout.metrics["tests_passed"]) == (0, 1, 0)


@pytest.mark.long
def test_a_coding_image_does_not_hold_the_hidden_tests(release):
    search = "grep -rlE 'test_nested|def merge' /app /repo /home"
    options = ["--image=rollyard/coding-intervals:dev", "--image-pull-policy=Never", "--restart=Never", "--command"]
    release.kubectl("run", "search", *options, "--", "sh", "-c", search)
    release.kubectl("wait", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=120s", "pod/search")
    assert release.kubectl("logs", "search").stdout.split() == ["/repo/intervals.py"]


@pytest.mark.parametrize(
    ("job_file", "name", "truncated_seed"),
    [("job.yaml", "CartPole-v1", 4), ("job-mountain-car.yaml", "MountainCar-v0", 2)],
)
def test_gymnasium_episodes_replay_from_their_seeds(release, job_file, name, truncated_seed):
    rollouts = [json.loads(each.model_dump_json()) for each in run(release, example(f"gymnasium/{job_file}"))]
    for rollout in rollouts:
        assert_replays(name, rollout)
    assert endings(rollouts, seed=1) == {(True, False)}
    assert endings(rollouts, seed=truncated_seed) == {(False, True)}


@pytest.mark.long
def test_an_openenv_server_scores_each_answer_of_an_episode(release):
    rollouts = run(release, example("openenv/job.yaml"))
    scores, quizzes = set(), set()
    for rollout in rollouts:
        assert [step.kind for step in rollout.steps] == ["model_call", "env_step"] * 3
        calls, steps = rollout.steps[::2], rollout.steps[1::2]
        for call, step in zip(calls, steps, strict=True):
            assert call.request["messages"][-1]["content"] == step.observation["question"]
            left, sign, right = re.search(r"(\d+) ([-+*]) (\d+)", step.observation["question"]).groups()
            answer = int(left) * int(right) if sign == "*" else int(left) + int(sign + right)
            assert (step.reward == 1) == (step.action == {"answer": str(answer)})
            scores.add(step.reward == 1)
        assert [step.terminated for step in steps] == [False, False, True]
        assert rollout.reward == pytest.approx(sum(step.reward for step in steps) / 3)
        quizzes.add(tuple(step.observation["question"] for step in steps))
    assert scores == {True, False}
    assert (len(rollouts), len(quizzes)) == (8, 4)

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.episodes import assert_replays, endings
from tests.support.replay import read_lines

GYMNASIUM = Path(__file__).parents[2] / "examples" / "gymnasium"
ROLLYARD = Path(sys.executable).with_name("rollyard")


def run_example(job_file, folder):
    command = [ROLLYARD, "run", GYMNASIUM / job_file, "--out", folder / "out.jsonl", "--data-dir", folder / "state"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return read_lines(folder / "out.jsonl")


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    return run_example("job.yaml", tmp_path_factory.mktemp("cartpole"))


@pytest.mark.heavy
def test_cartpole_replays_from_its_seed(cartpole):
    assert len(cartpole) == 16
    for rollout in cartpole:
        assert_replays("CartPole-v1", rollout)
    assert endings(cartpole, seed=1) == {(True, False)}
    assert endings(cartpole, seed=4) == {(False, True)}


def test_cartpole_draws_its_actions_from_the_weights_and_the_seed(cartpole):
    for rollout in cartpole:
        task = rollout["input"]
        random = np.random.default_rng([task["seed"], rollout["sample"]])
        for step in rollout["steps"]:
            right = 1 / (1 + math.exp(-np.dot(task.get("weights", [0] * 4), step["observation"])))
            assert step["action"] == (random.random() >= 1 - right)
            assert math.exp(step["info"]["logprob"]) == pytest.approx(right if step["action"] else 1 - right)
    assert len({tuple(step["action"] for step in rollout["steps"]) for rollout in cartpole[:4]}) == 4


@pytest.mark.heavy
def test_mountain_car_replays_from_its_seed(tmp_path):
    rollouts = run_example("job-mountain-car.yaml", tmp_path)
    for rollout in rollouts:
        assert_replays("MountainCar-v0", rollout)
    assert endings(rollouts, seed=1) == {(True, False)}
    assert endings(rollouts, seed=2) == {(False, True)}

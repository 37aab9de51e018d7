import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

TRAIN = Path(__file__).parents[2] / "examples" / "gymnasium" / "train.py"


def mean_return(weights, episodes):
    """Played in Gymnasium alone, from starts that the example never saw."""
    random, total = np.random.default_rng(0), 0
    with gymnasium.make("CartPole-v1") as environment:
        for seed in range(episodes):
            observation, _ = environment.reset(seed=10**6 + seed)
            over = False
            while not over:
                action = int(random.random() < 1 / (1 + np.exp(-np.dot(weights, observation))))
                observation, reward, terminated, truncated, _ = environment.step(action)
                total, over = total + reward, terminated or truncated
    return total / episodes


@pytest.mark.heavy
@pytest.mark.long
def test_the_example_learns_to_balance_within_twenty_iterations():
    done = subprocess.run([sys.executable, TRAIN, "--iterations", "20"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "over 100 fresh episodes" in done.stdout
    assert mean_return(json.loads(done.stdout.rpartition("weights")[2]), episodes=100) >= 195

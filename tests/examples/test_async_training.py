import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rollyard import RolloutStore

EXAMPLE = Path(__file__).parents[2] / "examples" / "async-training"


@pytest.mark.heavy
@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_killed_trainer_resumes_and_trains_on_each_task_once(tmp_path):
    torch = pytest.importorskip("torch", reason="needs the model extra")
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    train = [sys.executable, EXAMPLE / "train.py", tmp_path, "--steps=4", "--groups=1", "--save-every=2"]

    def run(command):
        return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout

    # The third step has been published and acknowledged, and is in no checkpoint.
    with subprocess.Popen(train, env=env, stdout=subprocess.PIPE, text=True) as trainer:
        for line in trainer.stdout:
            if line.startswith("Step 3:"):
                break
        trainer.kill()
    assert trainer.returncode == -signal.SIGKILL
    assert [line.partition(":")[0] for line in run(train).splitlines()] == ["Resuming from step 2", "Step 3", "Step 4"]

    history = torch.load(tmp_path / "checkpoint.pt")["history"]
    with RolloutStore.open(tmp_path / "rollouts") as store:
        trained = [store.wait_for_rollouts(step["rollout_ids"]) for step in history]
    assert sorted([rollout.task_id for rollout in step] for step in trained) == [[task] * 4 for task in "0123"]
    for version, step in enumerate(trained):
        assert all(version - 2 <= rollout.policy_version <= version for rollout in step)

    report = run([sys.executable, EXAMPLE / "report.py", tmp_path, "--held-out=1"])
    assert "Each of 4 tasks was trained on exactly once" in report
    assert "16 rollouts made 16 sequences" in report
    assert "Version 0: the logprobs of" in report
    assert re.findall(r"Version (\d): held-out reward", report) == ["0", "2", "4"]
    for weights in tmp_path.glob("*.pt"):
        weights.unlink()  # pytest keeps its folders, and these are 700 MB

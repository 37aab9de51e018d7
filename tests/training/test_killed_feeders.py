"""A real trainer process, killed at random and resumed from its last checkpoint, while its weights roll back."""

import json
import random
import subprocess
import sys
import time

import pytest

from rollyard import RolloutStore
from tests.support.servers import ADMIN_KEY, ServerProcess
from tests.training.playing import CRASH, playing

ROWS, EPOCHS, KILLS = 60, 4, 8
# Its weights are the list of what it has trained on. It saves every third step, so a kill loses acknowledged batches.
TRAINER = """
import json, sys, time
from pathlib import Path
from rollyard import RolloutStore
from rollyard.training import TaskFeeder

url, key, job, model, rows, epochs = sys.argv[1:]
path = Path("saved")
saved = json.loads(path.read_text()) if path.exists() else {"version": 0, "trained": [], "feeder": None}

def save():
    saved.update(feeder=feeder.checkpoint(), skipped=feeder.skipped_rows)
    Path("draft").write_text(json.dumps(saved))
    Path("draft").replace(path)

with RolloutStore.connect(url, key=key) as store:
    with store.updating_weights(model, version=saved["version"], rolled_back=True):
        pass
    feeder = TaskFeeder(
        store, job, "trainer", [{"n": n} for n in range(int(rows))], in_flight=12, epochs=int(epochs), seed=7,
        skip_solved_after=1, skip_unsolved_after=2, checkpoint=saved["feeder"],
    )
    save()
    for batch in feeder.batches(4, max_staleness=4, drop_equal_rewards=True, timeout=60):
        print(flush=True)
        time.sleep(0.02)
        saved["trained"] += [group.rerun_of or group.group_id for group in batch.groups]
        saved["version"] += 1
        with store.updating_weights(model, version=saved["version"]):
            pass
        store.acknowledge(batch)
        if saved["version"] % 3 == 0:
            save()
    save()
"""


def outcome(row, turn, sample):
    return {0: 1, 1: 0, 2: CRASH}.get(row % 10, sample)


@pytest.mark.heavy
@pytest.mark.long
@pytest.mark.timeout(600)
def test_each_row_of_each_epoch_is_trained_once_however_often_the_trainer_dies(shared_redis, tmp_path):
    chance = random.Random(3)
    with (
        ServerProcess(shared_redis.url, tmp_path / "log", lease_seconds=3) as server,
        RolloutStore.connect(server.url, key=ADMIN_KEY) as store,
        playing(server.url, outcome, calls_model=True) as player,
    ):
        command = [
            sys.executable,
            "-c",
            TRAINER,
            server.url,
            ADMIN_KEY,
            player.job,
            player.model,
            f"{ROWS}",
            f"{EPOCHS}",
        ]
        for _ in range(KILLS):
            with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as trainer:
                try:
                    for _ in range(chance.randint(1, 6)):
                        assert trainer.stdout.readline()
                    time.sleep(chance.uniform(0, 0.1))
                finally:
                    trainer.kill()
        subprocess.run(command, cwd=tmp_path, stdout=subprocess.DEVNULL, check=True)
        status = store.get_job(player.job).consumers["trainer"]
        groups = {rollout.group_id for rollout in store.iter_rollouts(player.job, steps=False)}

    saved = json.loads((tmp_path / "saved").read_text())
    expected = [f"epoch-{epoch}-row-{row}" for epoch in range(EPOCHS) for row in range(ROWS) if row % 10 > 2]
    assert sorted(saved["trained"]) == sorted(expected)
    assert saved["skipped"] == [row for row in range(ROWS) if row % 10 < 2]
    epochs_run = [sum(f"epoch-{epoch}-row-{row}" in groups for epoch in range(EPOCHS)) for row in range(ROWS)]
    assert epochs_run == [{0: 1, 1: 2}.get(row % 10, EPOCHS) for row in range(ROWS)]
    assert (status.acknowledged, status.held, status.ready, status.pending) == (len(expected), 0, 0, 0)
    assert status.rerun["rolled_back"] > 0

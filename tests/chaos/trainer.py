"""The loop of docs/training.md, for `resumes.py` to kill. Its weights are the list of the steps that made them.

It takes the server's URL and key, the job, a folder and a seed. Then come where it is to die, if anywhere, and how many
times it first passes that point. It dies by SIGKILL, so nothing is released or flushed.
"""

import json
import os
import random
import signal
import sys
import threading
import uuid
from pathlib import Path

from rollyard import RolloutStore, RollyardError

BATCH = 4
AT_RANDOM = "at a random instant"
STEPPING = (
    "after taking",
    "after training",
    "after acknowledging",
    "while loading new weights",
    "after publishing",
)
"""Passed in every step."""
POINTS = (
    *STEPPING,
    "after checkpoint",
    "after saving",
    "while loading a checkpoint",
    "between rollback and rewind",
    AT_RANDOM,
)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def write(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


class Trainer:
    def __init__(self, store, job, folder, dice, doom, passes):
        self.store, self.job, self.folder, self.dice = store, job, folder, dice
        self.doom, self.passes = doom, passes
        self.model = store.get_job(job).spec.model.name
        self.steps = []

    def reach(self, point):
        if point == self.doom:
            self.passes -= 1
            if self.passes < 0:
                die()

    def load(self, point, **options):
        with self.store.updating_weights(self.model, version=len(self.steps), **options):
            write(self.folder / "engine", self.steps[-1] if self.steps else "initial")
            self.reach(point)

    def save(self):
        checkpoint = self.store.checkpoint(self.job, "trainer")
        self.reach("after checkpoint")
        write(self.folder / "saved", json.dumps({"steps": self.steps, "checkpoint": checkpoint}))
        self.reach("after saving")

    def resume(self):
        if not (self.folder / "saved").exists():
            self.save()
        saved = json.loads((self.folder / "saved").read_text())
        self.steps = saved["steps"]
        first, second = self.dice.sample(
            [
                lambda: self.load("while loading a checkpoint", rolled_back=True),
                lambda: self.store.rewind(saved["checkpoint"]),
            ],
            2,
        )
        first()
        self.reach("between rollback and rewind")
        second()

    def train(self, batch):
        self.steps.append(uuid.uuid4().hex)
        groups = []
        for group in batch.groups:
            calls = [step for rollout in group.rollouts for step in rollout.steps if step.kind == "model_call"]
            groups.append(
                {
                    "task": group.rollouts[0].input["n"],
                    "rerun": group.rerun_of is not None,
                    "trainable": all(call.trainable for call in calls),
                    "sampled_by": [call.response["choices"][0]["message"]["content"] for call in calls],
                }
            )
        write(self.folder / "steps" / self.steps[-1], json.dumps(groups))

    def take(self):
        """None once no task is left. What is left is counted anew, since it includes reruns that will be skipped."""
        options = {"max_staleness": 2, "max_unconsumed": 3 * BATCH, "rerun": ["stale"]}
        while True:
            status = self.store.get_job(self.job).consumers["trainer"]
            if not (size := min(BATCH, status.pending + status.ready)):
                return None
            try:
                return self.store.take_groups(self.job, "trainer", size, timeout=1, **options)
            except RollyardError as error:
                if error.code != "timeout":
                    raise

    def step(self, batch):
        self.reach("after taking")
        self.train(batch)
        self.reach("after training")
        self.store.acknowledge(batch)
        self.reach("after acknowledging")
        self.load("while loading new weights")
        self.reach("after publishing")
        if self.dice.random() < 0.4:
            self.save()

    def run(self):
        if self.doom == AT_RANDOM:
            threading.Timer(self.dice.uniform(0, 2), die).start()
        self.resume()
        while batch := self.take():
            self.step(batch)
        self.save()


if __name__ == "__main__":
    url, key, job, folder, seed, doom, passes = sys.argv[1:]
    with RolloutStore.connect(url, key=key) as store:
        Trainer(store, job, Path(folder), random.Random(seed), doom, int(passes)).run()

"""Train cartpole.py's policy by policy gradient, from the rollouts of an open job."""

import argparse
import itertools
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import gymnasium
import numpy as np

import rollyard
from rollyard.training import EpisodeBatch, EpisodePipeline

GOAL = 195
GROUPS, SAMPLES = 8, 8
VALIDATION_EPISODES = 100
LEARNING_RATE = 1.0
SPEC = {
    "isolation": "Session",
    "config": {"command": ["python", "cartpole.py"]},
    "tasks": {"keepOpen": True},
    "parallelism": 16,
}


def gradient(weights: np.ndarray, batch: EpisodeBatch) -> np.ndarray:
    """REINFORCE: each episode's gradient of its actions' log-probability, weighted by its advantage."""
    right = (1 + np.tanh(batch.observations @ weights / 2)) / 2
    slopes = (batch.actions - right) * batch.loss_mask
    return np.einsum("e,et,etw->w", batch.advantages, slopes, batch.observations) / len(batch)


def train(store: rollyard.RolloutStore, job: str, seeds: Iterator[int], iterations: int) -> np.ndarray | None:
    """Weights that reached the goal on episodes they were not trained on, or None."""
    with gymnasium.make("CartPole-v1") as environment:
        pipeline = EpisodePipeline(
            observation_space=environment.observation_space, action_space=environment.action_space
        )
    weights = np.zeros(4)

    def play(split: str, groups: int, samples: int) -> rollyard.GroupBatch:
        tasks = [{"seed": next(seeds), "weights": weights.tolist()} for _ in range(groups)]
        store.add_tasks(job, tasks, samples=samples, split=split)
        # Failures are kept for the pipeline to count: a dropped group would leave this call waiting for another.
        return store.take_groups(job, split, groups, split=split, on_failure="keep", timeout=300)

    def episodes(taken: rollyard.GroupBatch) -> EpisodeBatch:
        batch = pipeline(taken.groups)
        if batch.dropped:
            errors = [each.error.message for group in taken.groups for each in group.rollouts if each.error]
            sys.exit("\n".join([f"Episodes were lost: {batch.dropped}", *errors[:1]]))
        return batch

    for iteration in range(1, iterations + 1):
        taken = play("train", GROUPS, SAMPLES)
        batch = episodes(taken)
        print(f"iteration {iteration}: mean return {batch.rewards.mean():.1f}", flush=True)
        weights += LEARNING_RATE * gradient(weights, batch)
        store.acknowledge(taken)

        if batch.rewards.mean() >= GOAL:
            taken = play("validation", VALIDATION_EPISODES, 1)
            returns = episodes(taken).rewards
            store.acknowledge(taken)
            print(f"validation: mean return {returns.mean():.1f} over {len(returns)} fresh episodes", flush=True)
            if returns.mean() >= GOAL:
                return weights
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--iterations", type=int, default=40, help="give up after this many; default: %(default)s")
    args = parser.parse_args()
    if args.seed < 0 or args.iterations < 1:
        parser.error("--seed must be at least 0, and --iterations at least 1")
    # No two tasks share a seed, so validation never sees a start that training did.
    seeds = itertools.count(args.seed * 10**9)
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as data, rollyard.RolloutStore.open(data) as store:
        job = store.create_job("cartpole-train", SPEC).job_id
        with store.running_here(job, Path(__file__).parent):
            weights = train(store, job, seeds, args.iterations)
    if weights is None:
        sys.exit(f"No mean return of {GOAL} after {args.iterations} iterations")
    print(f"Reached {GOAL} in {time.monotonic() - started:.0f} s, with weights {weights.round(4).tolist()}")


if __name__ == "__main__":
    main()

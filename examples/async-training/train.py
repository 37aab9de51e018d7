"""Train a small model to use a tool, while its rollouts go on. Run it again with the same folder to resume."""

import argparse
import time
from pathlib import Path

from policy import Policy, torch
from serving import running
from tasks import TRAINING_ITEMS, make_tasks

import rollyard
from rollyard.training import TaskFeeder, TokenPipeline

SAMPLES = 4  # rollouts of a task
MAX_STALENESS = 2


def save(out: Path, policy: Policy, feeder: TaskFeeder, history: list[dict]) -> None:
    """The rename commits the weights and the feeder's checkpoint together, so a kill at any moment is safe."""
    torch.save(policy.layers.state_dict(), out / f"weights-{len(history)}.pt")
    state = {"optimizer": policy.optimizer.state_dict(), "feeder": feeder.checkpoint(), "history": history}
    torch.save(state, out / "checkpoint.tmp")
    (out / "checkpoint.tmp").replace(out / "checkpoint.pt")


def restore(out: Path, policy: Policy) -> tuple[str | None, list[dict]]:
    """The feeder's checkpoint, and a record of each step that the restored weights have taken."""
    if not (out / "checkpoint.pt").exists():
        return None, []
    state = torch.load(out / "checkpoint.pt")
    step = len(state["history"])
    policy.layers.load_state_dict(torch.load(out / f"weights-{step}.pt"))
    policy.optimizer.load_state_dict(state["optimizer"])
    print(f"Resuming from step {step}", flush=True)
    return state["feeder"], state["history"]


def train(out: Path, steps: int, groups: int, save_every: int, sync: bool) -> None:
    if not sync:
        # Sampling and training run at once, on half of the cores each.
        torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    policy = Policy()
    pipeline = TokenPipeline()
    checkpoint, history = restore(out, policy)
    with rollyard.RolloutStore.open(out / "rollouts") as store, running(store, "train", policy, len(history)):
        tasks = make_tasks(TRAINING_ITEMS, steps * groups)
        # The batch that is being trained on counts as in flight, so with no more than that, nothing runs meanwhile.
        in_flight = groups if sync else 2 * groups
        feeder = TaskFeeder(
            store, "train", "trainer", tasks, samples=SAMPLES, in_flight=in_flight, checkpoint=checkpoint
        )
        if checkpoint is None:
            save(out, policy, feeder, history)

        asked_at = time.monotonic()
        for taken in feeder.batches(groups, max_staleness=MAX_STALENESS, rerun=["stale", "rolled_back", "failures"]):
            waited = time.monotonic() - asked_at
            step = len(history) + 1
            batch = pipeline(taken.groups)
            policy.update(batch)
            with store.updating_weights("train", version=step, interrupt=True):
                policy.publish()
            store.acknowledge(taken)

            seconds = time.monotonic() - asked_at
            history.append({"rollout_ids": batch.rollout_ids, "seconds": seconds, "waited": waited})
            if step % save_every == 0:
                save(out, policy, feeder, history)
            print(f"Step {step}: reward {batch.rewards.mean():.2f}, {seconds:.1f} s, waited {waited:.1f} s", flush=True)
            asked_at = time.monotonic()
        if len(history) % save_every:
            save(out, policy, feeder, history)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for checkpoints and rollouts")
    parser.add_argument("--steps", type=int, default=15, help="default: %(default)s")
    parser.add_argument("--groups", type=int, default=4, help="tasks in a step; default: %(default)s")
    parser.add_argument("--save-every", type=int, default=5, help="steps between checkpoints; default: %(default)s")
    parser.add_argument("--sync", action="store_true", help="sample nothing while the trainer computes")
    args = parser.parse_args()
    if min(args.steps, args.groups, args.save_every) < 1:
        parser.error("--steps, --groups and --save-every must be at least 1")
    train(args.out, args.steps, args.groups, args.save_every, args.sync)

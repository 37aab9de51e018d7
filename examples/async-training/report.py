"""Check a finished run against its stored rollouts, and measure each checkpoint on the held-out tasks."""

import argparse
import collections
import math
import tempfile
from pathlib import Path

import numpy as np
from policy import Policy, torch
from serving import running
from tasks import HELD_OUT_ITEMS, make_tasks
from train import SAMPLES

import rollyard
from rollyard.training import TokenPipeline


def report_time(history: list[dict]) -> None:
    seconds = sum(step["seconds"] for step in history)
    waited = sum(step["waited"] for step in history)
    print(f"{len(history)} steps of {seconds / len(history):.1f} s; the trainer waited {waited / seconds:.0%} of that")


def check_tasks(steps: list[list[rollyard.Rollout]], stored: list[rollyard.Rollout]) -> None:
    """Of each task that the job has run, the final weights must have been trained on one group's rollouts."""
    trained = collections.Counter(rollout.task_id for step in steps for rollout in step)
    tasks = {rollout.task_id for rollout in stored}
    if wrong := {task: trained[task] for task in tasks if trained[task] != SAMPLES}:
        raise SystemExit(f"These tasks were trained on another number of rollouts than {SAMPLES}: {wrong}")
    again = len({rollout.group_id for rollout in stored}) - len(tasks)
    print(f"Each of {len(tasks)} tasks was trained on exactly once; {again} groups were run again")


def report_calls(steps: list[list[rollyard.Rollout]]) -> None:
    rollouts = [rollout for step in steps for rollout in step]
    calls = [call for rollout in rollouts for call in rollout.steps]
    spanning = [call for call in calls if len({span.version for span in call.policy_versions}) > 1]
    sequences = sum(len(rollyard.to_sequences(rollout)) for rollout in rollouts)
    staleness = collections.Counter(
        version - rollout.policy_version for version, step in enumerate(steps) for rollout in step
    )
    print(f"{len(rollouts)} rollouts made {sequences} sequences and {len(calls)} calls")
    print(f"{len(spanning)} calls span more than one version")
    print(f"Rollouts by versions behind the trainer: {dict(sorted(staleness.items()))}")


def check_logprobs(policy: Policy, version: int, steps: list[list[rollyard.Rollout]]) -> None:
    """The saved weights must give the recorded logprob of each token that is said to be of their version."""
    differences = []
    for rollouts in steps:
        group = rollyard.RolloutGroup(group_id="all", task_id="all", split="train", rollouts=rollouts)
        batch = TokenPipeline()([group])
        of_version = np.zeros_like(batch.loss_mask)
        for row, spans in enumerate(batch.policy_versions):
            for span in spans:
                of_version[row, span.start : span.end] = span.version == version
        if of_version.any():
            with torch.no_grad():
                own = policy.logprobs(batch).numpy()
            differences.extend(abs(own - batch.logprobs[batch.loss_mask])[of_version[batch.loss_mask]])
    if not differences:
        return
    print(f"Version {version}: the logprobs of {len(differences)} tokens differ by at most {np.max(differences):.1e}")
    if not np.max(differences) < 1e-3:
        raise SystemExit("The recorded logprobs are not those of the saved weights")


def wilson_interval(solved: float, count: int, z: float = 1.96) -> tuple[float, float]:
    middle = solved + z**2 / 2
    spread = z * math.sqrt(solved * (count - solved) / count + z**2 / 4)
    return (middle - spread) / (count + z**2), (middle + spread) / (count + z**2)


def evaluate(store: rollyard.RolloutStore, policy: Policy, version: int, count: int) -> None:
    with running(store, "held-out", policy, version):
        groups = store.add_tasks("held-out", make_tasks(HELD_OUT_ITEMS, count), samples=1, split="validation")
        rollouts = store.wait_for_rollouts([group.rollout_ids[0] for group in groups], steps=False)
    for rollout in rollouts:
        if rollout.error:
            raise SystemExit(f"A held-out rollout failed: {rollout.error.message}")
    solved = sum(rollout.reward for rollout in rollouts)
    found = sum(rollout.metrics["found"] for rollout in rollouts)
    low, high = wilson_interval(solved, count)
    print(
        f"Version {version}: held-out reward {solved / count:.2f} ({solved:.0f} of {count}, "
        f"95% interval {low:.2f} to {high:.2f}); {found:.0f} called the tool correctly",
        flush=True,
    )


def report(out: Path, held_out: int) -> None:
    history = torch.load(out / "checkpoint.pt")["history"]
    if not history:
        raise SystemExit(f"The checkpoint in {out} is from before the first step. Run train.py to its end.")
    with rollyard.RolloutStore.open(out / "rollouts") as store:
        steps = [store.wait_for_rollouts(step["rollout_ids"]) for step in history]
        stored = list(store.iter_rollouts("train", steps=False))
    report_time(history)
    report_calls(steps)
    check_tasks(steps, stored)
    policy = Policy()
    with tempfile.TemporaryDirectory() as folder, rollyard.RolloutStore.open(folder) as store:
        for version in range(len(history) + 1):
            if (path := out / f"weights-{version}.pt").exists():
                policy.layers.load_state_dict(torch.load(path))
                check_logprobs(policy, version, steps)
                if held_out:
                    evaluate(store, policy, version, held_out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder that train.py wrote")
    parser.add_argument("--held-out", type=int, default=48, help="tasks for each checkpoint; default: %(default)s")
    args = parser.parse_args()
    if not (args.out / "checkpoint.pt").exists():
        parser.error(f"there is no checkpoint.pt in {args.out}: run train.py with that folder first")
    if args.held_out < 0:
        parser.error("--held-out must be at least 0")
    report(args.out, args.held_out)

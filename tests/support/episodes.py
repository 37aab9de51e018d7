"""Checking recorded episodes against Gymnasium itself."""

import gymnasium


def assert_replays(name, rollout):
    """The recorded actions, from the task's seed, give every recorded observation, reward and ending, exactly."""
    task, steps = rollout["input"], rollout["steps"]
    with gymnasium.make(name, max_episode_steps=task.get("max_steps")) as environment:
        observation, _ = environment.reset(seed=task["seed"])
        for step in steps:
            assert (step["kind"], step["observation"]) == ("env_step", observation.tolist())
            observation, *outcome, _ = environment.step(step["action"])
            assert step["next_observation"] == observation.tolist()
            assert [step["reward"], step["terminated"], step["truncated"]] == outcome
    assert [step["terminated"] or step["truncated"] for step in steps] == [False] * (len(steps) - 1) + [True]
    assert rollout["reward"] == sum(step["reward"] for step in steps)
    assert rollout["metrics"] == {"steps": len(steps)}


def endings(rollouts, seed):
    """Each (terminated, truncated) that this task's episodes ended with."""
    last = [rollout["steps"][-1] for rollout in rollouts if rollout["input"]["seed"] == seed]
    return {(step["terminated"], step["truncated"]) for step in last}

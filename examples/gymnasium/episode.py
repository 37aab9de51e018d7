"""One seeded Gymnasium episode, recorded step by step."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

import rollyard

Policy = Callable[[np.ndarray], np.ndarray]
"""From an observation to the probability of each action."""


def play(attempt: rollyard.Attempt, name: str, policy: Policy) -> dict[str, Any]:
    """A task's samples start from the same state and differ in their actions. A retry repeats its episode exactly."""
    seed = attempt.input["seed"]
    random = np.random.default_rng([seed, attempt.sample])
    total, steps, terminated, truncated = 0.0, 0, False, False
    with gymnasium.make(name, max_episode_steps=attempt.input.get("max_steps")) as environment:
        observation, _ = environment.reset(seed=seed)
        while not (terminated or truncated):
            probabilities = policy(observation)
            action = int(random.choice(len(probabilities), p=probabilities))
            next_observation, reward, terminated, truncated, _ = environment.step(action)
            step = rollyard.EnvStep(
                observation=observation.tolist(),
                action=action,
                reward=float(reward),
                next_observation=next_observation.tolist(),
                terminated=bool(terminated),
                truncated=bool(truncated),
                info={"logprob": float(np.log(probabilities[action]))},
            )
            attempt.record(step)
            observation, total, steps = next_observation, total + float(reward), steps + 1
    return {"reward": total, "metrics": {"steps": steps}}

"""Balance a pole with a linear policy: push right with probability sigmoid(weights . observation)."""

from typing import Any

import numpy as np
from episode import play

import rollyard


def balance(attempt: rollyard.Attempt) -> dict[str, Any]:
    weights = np.array(attempt.input.get("weights", [0, 0, 0, 0]), dtype=float)
    if weights.shape != (4,) or not np.isfinite(weights).all():
        raise ValueError(f"the task's weights must be a list of 4 numbers, not {attempt.input['weights']!r}")

    def policy(observation: np.ndarray) -> np.ndarray:
        # The sigmoid, in a form that large weights cannot overflow.
        right = (1 + np.tanh(weights @ observation / 2)) / 2
        return np.array([1 - right, right])

    return play(attempt, "CartPole-v1", policy)


if __name__ == "__main__":
    rollyard.run_agent(balance)

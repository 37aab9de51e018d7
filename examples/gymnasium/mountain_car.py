"""Rock a car out of a valley: push the way it is moving, or with probability `epsilon` act at random."""

from typing import Any

import numpy as np
from episode import play

import rollyard

LEFT, RIGHT = 0, 2


def climb(attempt: rollyard.Attempt) -> dict[str, Any]:
    epsilon = attempt.input.get("epsilon", 0.1)
    if not (isinstance(epsilon, int | float) and 0 <= epsilon <= 1):
        raise ValueError(f"the task's epsilon must be a number from 0 to 1, not {epsilon!r}")

    def policy(observation: np.ndarray) -> np.ndarray:
        _position, velocity = observation
        probabilities = np.full(3, epsilon / 3)
        probabilities[RIGHT if velocity > 0 else LEFT] += 1 - epsilon
        return probabilities

    return play(attempt, "MountainCar-v0", policy)


if __name__ == "__main__":
    rollyard.run_agent(climb)

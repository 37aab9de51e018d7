"""When two rewards are the same. The dashboard's format.js has this rule too."""

import math

# Relative, so that small rewards stay apart. It is wide enough for the error of adding up thousands of floats.
_TOLERANCE = 1e-12


def same_reward(first: float, second: float) -> bool:
    """Whether they differ only by the rounding of floats, as 0.3 and 0.1 + 0.2 do."""
    return math.isclose(first, second, rel_tol=_TOLERANCE)


def all_same(rewards: list[float]) -> bool:
    return not rewards or same_reward(min(rewards), max(rewards))


def without_rounding_error(reward: float) -> float:
    """The short decimal that is the same reward, if there is one: 0.3 for 0.1 + 0.2."""
    short = round(reward, 9)
    return short if same_reward(short, reward) else reward

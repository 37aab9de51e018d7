"""Which groups and rollouts a consumer's options let through. Pure."""

from rollyard.common.rewards import all_same
from rollyard.schemas.groups import DropReason, Take
from rollyard.store.models.weights import View
from rollyard.store.rollouts.stored import StoredRollout


def filter_group(
    rollouts: list[StoredRollout], excluded: dict[int, str], asked: Take, weights: View, *, resumed: bool
) -> DropReason | dict[int, str]:
    """Why the group is dropped, or else why each of its rollouts that is left out is."""
    left_out = {}
    for rollout in rollouts:
        if rollout.number in excluded:
            left_out[rollout.number] = "excluded"
        elif "straggler" in rollout.state and asked.straggler_seconds is not None:
            left_out[rollout.number] = "straggler"
        elif rollout.state["state"] != "succeeded" and asked.on_failure != "keep":
            if asked.on_failure == "drop_group":
                return "failures"
            left_out[rollout.number] = "failed"
    if not (kept := [rollout for rollout in rollouts if rollout.number not in left_out]):
        return "failures" if "failed" in left_out.values() else "excluded"
    seen = [pair for rollout in kept for pair in rollout.weights]
    if any(weights.has_abandoned(loads, version) for loads, version in seen):
        return "rolled_back"
    # A trainer that died while loading weights left calls that cannot be trained on. Their tasks can.
    if resumed and any(loads in weights.uncommitted for loads, _ in seen):
        return "rolled_back"
    if asked.max_staleness is not None and any(weights.version - version > asked.max_staleness for _, version in seen):
        return "stale"
    if asked.drop_equal_rewards and all_same([rollout.reward for rollout in kept if rollout.reward is not None]):
        return "equal_rewards"
    return left_out

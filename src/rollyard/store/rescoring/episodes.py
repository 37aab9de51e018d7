"""What a copy keeps of a rollout. Pure."""

from typing import NamedTuple

from rollyard.schemas.records import State
from rollyard.store.redis import keys
from rollyard.store.rollouts.state import AttemptState, RolloutState
from rollyard.store.rollouts.stored import StoredRollout


class Episode(NamedTuple):
    state: RolloutState
    """As yet with no place in the finishing order."""
    sources: dict[str, str]
    """For each of its fields of `data`, the old job's field. The names differ if a verifier's try came between."""
    size: int
    """About how many bytes those hold."""


def episode_of(old: StoredRollout, stop_message: str) -> Episode:
    """For a rescoring: all that its agent did, and nothing of its verifier or its reward.

    It is queued for the verifier, or else failed or cancelled. `stop_message` is the old job's.
    """
    # A try that is still running is no part of an episode yet.
    kept = [index for index in old.tries_of("agent") if "ended" in old.tries[index - 1]]
    tries = [old.tries[index - 1] for index in kept]
    outcome = _outcome(old.state)
    state = RolloutState(
        state=outcome,
        stage="verifier" if outcome == "queued" else "agent",
        group=old.state["group"],
        size=old.state["size"],
        position=old.state["position"],
        split=old.state["split"],
        priority=old.state["priority"],
        added=old.state["added"],
    )
    if tries:
        state["tries"] = tries
    if outcome != "queued" and "straggler" in old.state:
        state["straggler"] = True
    if outcome != "queued" and "swept" in old.state:
        state["swept"] = True
    if outcome == "failed" and "swept" in old.state:
        state["stop_message"] = old.state.get("stop_message", stop_message)

    new = StoredRollout(old.number, state)
    sources: dict[str, str] = {}
    for new_index, old_index in enumerate(kept, 1):
        sources |= zip(new.try_fields(new_index), old.try_fields(old_index), strict=True)
    return Episode(state, sources, _size(tries))


def success_of(old: StoredRollout, old_job_id: str, new: StoredRollout) -> Episode:
    """All of a rollout that succeeded, in the place of one that has not started."""
    state = new.state.copy()
    state["state"] = "succeeded"
    state["stage"] = old.state["stage"]
    state["tries"] = old.tries
    state["kept_from"] = old.state.get("kept_from", keys.rollout_id(old_job_id, old.number))
    if "reward" in old.state:
        state["reward"] = old.state["reward"]
    sources = dict(zip(StoredRollout(new.number, state).own_fields(), old.own_fields(), strict=True))
    return Episode(state, sources, _size(old.tries))


def _size(tries: list[AttemptState]) -> int:
    return sum(each.get("bytes", 0) + sum(each.get("artifacts", {}).values()) for each in tries)


def _outcome(old: RolloutState) -> State:
    """The judge has decided which agents had a fair run, and so passed their rollouts on. That stands."""
    if old["stage"] == "verifier" or old["state"] == "succeeded":
        return "queued"
    return "failed" if old["state"] == "failed" else "cancelled"

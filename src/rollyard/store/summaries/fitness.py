"""Whether a job is fit to train on: what is counted, when that is a warning, and what to do about it. Pure."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, get_args

from rollyard.common import advice
from rollyard.common.rewards import all_same
from rollyard.schemas.records import BreakCause
from rollyard.schemas.summary import FitnessCheck
from rollyard.sequences.breaks import explain
from rollyard.store.redis import keys
from rollyard.store.rollouts.stored import StoredRollout

_BREAKS = [f"breaks.{cause}" for cause in get_args(BreakCause)]
_FLAWED_CALLS = ["untrainable_calls", *_BREAKS]
CALL_FIELDS = ["model_calls", *_FLAWED_CALLS, *(f"example.{name}" for name in _FLAWED_CALLS)]
"""Of the job's hash. `steps/record_call.lua` writes them."""
# Asynchronous training runs this many versions behind by design.
_USUAL_STALENESS = 2


class _Rule(NamedTuple):
    title: str
    unit: str
    warns_from: float | None
    """The share at which a count becomes a warning."""
    meaning: str
    advice: str


_RULES = {
    "failed": _Rule(
        "Failed rollouts",
        "rollout",
        0.2,  # The dashboard's phase.js has this share too.
        "They have no reward, so their groups are smaller or are dropped.",
        "Cure the commonest cause, then run them again with `rollyard retry`.",
    ),
    "no_calls": _Rule(
        "Rollouts with no model call",
        "rollout",
        0.1,
        "They succeeded without an answer from the job's model, so they have no tokens to train on.",
        "Check that the agent calls the address in OPENAI_BASE_URL.",
    ),
    "untrainable_calls": _Rule(
        "Untrainable calls",
        "call",
        0.1,
        "The call failed, the engine gave no token ids, the weights changed under it, or the agent missed the reply.",
        f"Each call says which. If it failed: {advice.FAULTED} If the reply was missed: {advice.GAVE_UP}",
    ),
    "cut": _Rule(
        "Cut replies",
        "rollout",
        0.1,
        "A length limit cut one of the rollout's replies, so its reward may measure the limit and not the policy.",
        "Raise max_tokens in model.sampling, model.maxTokens, or the engine's context length.",
    ),
    "equal_rewards": _Rule(
        "Groups without signal",
        "group",
        0.5,
        "All of the group's rewards are equal, so no sample has an advantage over another.",
        "Use tasks that the policy solves only sometimes, raise samplesPerTask, or take with drop_equal_rewards.",
    ),
    "few_rewards": _Rule(
        "Groups with fewer than two rewards",
        "group",
        0.5,
        "There is nothing in the group to compare a sample with.",
        "Set samplesPerTask above 1, and check that the agent or the verifier reports a reward.",
    ),
    "stale": _Rule(
        "Stale groups",
        "group",
        0.5,
        "When the group finished, the job had already sampled from newer weights than some of the group's.",
        "Update the weights less often or lower parallelism. max_staleness drops the groups that are too old.",
    ),
}


def _break_rule(cause: str) -> _Rule:
    what, cure = explain(cause)
    warns_from = None if cause == "new_conversation" else 0.1
    return _Rule(f"Breaks: {cause}", "call", warns_from, f"A new token sequence began, since {what}.", cure)


_RULES |= {f"breaks.{cause}": _break_rule(cause) for cause in get_args(BreakCause)}


class Fitness:
    def __init__(self) -> None:
        self._looked_at: Counter[str] = Counter()
        self._found: Counter[str] = Counter()
        self._examples: dict[str, int] = {}
        # By the count of loads, since a rollback makes a lower version the newest.
        self._newest_weights = (0, 0)
        self._most_behind = 0
        self._cancelled_groups: set[int] = set()

    def add_rollout(self, rollout: StoredRollout) -> None:
        state = rollout.state["state"]
        self._newest_weights = max([self._newest_weights, *rollout.weights])
        if state == "cancelled":
            self._cancelled_groups.add(rollout.state["group"])
        else:
            self._count("failed", state == "failed", rollout.number)
        if state == "succeeded" and (index := rollout.last_agent_try):
            attempt = rollout.tries[index - 1]
            self._count("no_calls", not attempt.get("calls"), rollout.number)
            self._count("cut", attempt.get("truncated", False), rollout.number)

    def add_group(self, first: int, rewards: list[float], oldest_version: int | None) -> None:
        """Once its last rollout has been added. One with a cancelled rollout says nothing about the job."""
        if first in self._cancelled_groups:
            self._cancelled_groups.remove(first)
            return
        self._count("few_rewards", len(rewards) < 2, first)
        if len(rewards) >= 2:
            self._count("equal_rewards", all_same(rewards), first)
        if oldest_version is not None:
            behind = self._newest_weights[1] - oldest_version
            self._count("stale", behind > 0, first)
            if behind > self._most_behind:
                self._most_behind = behind
                self._examples["stale"] = first

    def checks(self, job_id: str, call_fields: dict[str, bytes], *, has_model: bool) -> Iterator[FitnessCheck]:
        """Those that have had something to look at."""
        for name, rule in _RULES.items():
            if rule.unit == "call":
                found, total = int(call_fields.get(name, 0)), int(call_fields.get("model_calls", 0))
                example = call_fields.get(f"example.{name}")
                number, attempt = map(int, example.split()) if example else (None, None)
            else:
                found, total = self._found[name], self._looked_at[name]
                number, attempt = self._examples.get(name), None
            if not total or (name in ("no_calls", "cut") and not has_model):
                continue
            meaning = rule.meaning
            warning = rule.warns_from is not None and found / total >= rule.warns_from
            if name == "stale" and found:
                meaning += f" The largest gap in versions was {self._most_behind:,}."
                warning = warning and self._most_behind > _USUAL_STALENESS
            yield FitnessCheck(
                name=name,
                title=rule.title,
                count=found,
                total=total,
                unit=rule.unit,
                warning=warning,
                meaning=meaning,
                advice=rule.advice,
                example=keys.rollout_id(job_id, number) if found and number is not None else None,
                attempt=attempt if found else None,
            )

    def _count(self, name: str, is_found: bool, number: int) -> None:
        self._looked_at[name] += 1
        if is_found:
            self._found[name] += 1
            self._examples.setdefault(name, number)

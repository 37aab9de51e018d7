"""Adding up a job's finished rollouts, one at a time. Pure."""

import math
from collections import Counter, defaultdict

from rollyard.common.rewards import without_rounding_error
from rollyard.schemas.summary import FitnessCheck, Summary, TimeSpent
from rollyard.store.rollouts.state import RolloutState
from rollyard.store.rollouts.stored import StoredRollout
from rollyard.store.summaries.exclusions import Exclusions
from rollyard.store.summaries.failures import Failures
from rollyard.store.summaries.fitness import Fitness
from rollyard.store.summaries.histogram import Bins


class Totals:
    def __init__(self) -> None:
        self.rollouts = 0
        self.split_names: dict[str, str] = {}
        self.failures = Failures()
        self.retries = Failures()
        self.exclusions = Exclusions()
        self.fitness = Fitness()
        self._oldest_versions: dict[int, int] = {}
        self._open_groups: defaultdict[int, list[float | None]] = defaultdict(list)
        self._scores: defaultdict[str, Counter[tuple[int, int]]] = defaultdict(Counter)
        self._graded_splits: set[str] = set()
        self._rewards = Bins(most=32, finest=-30)
        self._versions: defaultdict[str, Bins] = defaultdict(lambda: Bins(most=64, finest=0))
        self._throughput = Bins(most=64, finest=0)
        self._tried = 0
        self._milliseconds: Counter[str] = Counter()

    def add(self, rollout: StoredRollout) -> None:
        self.rollouts += 1
        state = rollout.state
        reward = None if rollout.reward is None else without_rounding_error(rollout.reward)
        self.fitness.add_rollout(rollout)
        self._add_to_group(state, reward, rollout.policy_version)
        if reward is not None:
            self._rewards.add(reward, reward)
            if (version := rollout.policy_version) is not None:
                self._versions[state["split"]].add(version, reward)
        if state["state"] != "cancelled":
            share_failed = 1.0 if state["state"] == "failed" else 0.0
            self._throughput.add(state["finished"] / 1000, share_failed)
        if rollout.tries:
            self._add_time(state)

    def summary(self, fitness: list[FitnessCheck]) -> Summary:
        names = dict(sorted(self.split_names.items(), key=lambda split: split[1]))
        binary = {name: self._scores.get(key) for key, name in names.items() if key not in self._graded_splits}
        return Summary(
            rollouts=self.rollouts,
            failures=self.failures.commonest(),
            retries=self.retries.commonest(),
            exclusions=self.exclusions.commonest(),
            fitness=fitness,
            pass_at_k={name: found for name, groups in binary.items() if groups and (found := pass_at_k(groups))},
            splits=list(names.values()),
            rewards=self._rewards.histogram(),
            reward_by_version={names[key]: self._versions[key].histogram() for key in names if key in self._versions},
            throughput=self._throughput.histogram(),
            time_spent=TimeSpent(**{part: total / 1000 / self._tried for part, total in self._milliseconds.items()}),
        )

    def _add_to_group(self, state: RolloutState, reward: float | None, version: int | None) -> None:
        group = state["group"]
        rewards = self._open_groups[group]
        rewards.append(reward)
        if version is not None:
            self._oldest_versions[group] = min(version, self._oldest_versions.get(group, version))
        if reward not in (None, 0, 1):
            self._graded_splits.add(state["split"])
        if len(rewards) == state["size"]:
            del self._open_groups[group]
            given = [each for each in rewards if each is not None]
            self._scores[state["split"]][len(given), given.count(1)] += 1
            self.fitness.add_group(group, given, self._oldest_versions.pop(group, None))

    def _add_time(self, state: RolloutState) -> None:
        self._tried += 1
        spent, queued = self._milliseconds, state["finished"] - state["added"]
        for attempt in state["tries"]:
            whole = max(attempt.get("ended", state["finished"]) - attempt["started"], 0)
            queued -= whole
            if attempt["stage"] == "verifier":
                spent["verifier"] += whole
                continue
            model = min(attempt.get("model", 0), whole)
            # A lost attempt reports no time of its own. If it recorded a step, then it had started.
            ran = min(max(attempt.get("ran", whole if "entries" in attempt else 0), model), whole)
            spent["start"] += whole - ran
            spent["model"] += model
            spent["environment"] += ran - model
        spent["queue"] += max(queued, 0)


def pass_at_k(groups: Counter[tuple[int, int]]) -> dict[int, float]:
    """Given how many groups have n rewards of which c are 1. Each k is over the groups with at least k rewards."""
    most = max(n for n, _ in groups)
    found = {}
    for k in sorted({*(2**power for power in range(most.bit_length())), most} - {0}):
        large = [(n, c, count) for (n, c), count in groups.items() if n >= k]
        passed = sum(count * (1 - math.comb(n - c, k) / math.comb(n, k)) for n, c, count in large)
        found[k] = passed / sum(count for _, _, count in large)
    return found

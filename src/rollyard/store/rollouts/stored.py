"""A rollout as it is stored: its state, and the payloads that the state points to."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rollyard.common import jsontext
from rollyard.common.deltas import CompactSteps
from rollyard.schemas.base import JsonObject, Stage
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.store.redis.keys import AttemptId
from rollyard.store.rollouts.state import AttemptState, RolloutState

_MARKS = {
    "unreceived": "the agent had stopped waiting, and never received this reply",
    "doubted": "a retry matched several identical calls, so the agent may not have received this reply",
}


def attempt_over() -> RollyardError:
    return RollyardError("this attempt is over, so its credentials are no longer good", ErrorCode.ATTEMPT_OVER)


@dataclass
class StoredRollout:
    """Attempts of both stages are numbered together here, from 1, and called tries."""

    number: int
    state: RolloutState
    data: dict[str, bytes] = field(default_factory=dict)
    """Fields of the job's `data` hash; only those that were asked for."""

    @property
    def tries(self) -> list[AttemptState]:
        return self.state.get("tries", [])

    @property
    def sample(self) -> int:
        return self.number - self.state["group"]

    @property
    def group_numbers(self) -> range:
        return range(self.state["group"], self.state["group"] + self.state["size"])

    @property
    def row(self) -> bytes:
        return self.data[f"row.{self.state['group']}"]

    @cached_property
    def labels(self) -> JsonObject:
        labels: JsonObject = jsontext.loads(self.data[f"labels.{self.state['group']}"])
        return {"task_id": str(self.state["position"]), **labels}

    @property
    def reward(self) -> float | None:
        return float(self.state["reward"]) if "reward" in self.state else None

    @property
    def weights(self) -> list[tuple[int, int]]:
        """The count of loads and the version of all the weights that answered the last agent try."""
        agent = self.tries_of("agent")
        seen = self.tries[agent[-1] - 1].get("weights", {}) if agent else {}
        return [(int(loads), version) for loads, version in seen.items()]

    @property
    def policy_version(self) -> int | None:
        return min((version for _, version in self.weights), default=None)

    @property
    def last_agent_try(self) -> int | None:
        """The one whose steps are the rollout's."""
        return max(self.tries_of("agent"), default=None)

    def tries_of(self, stage: Stage) -> list[int]:
        return [index for index, attempt in enumerate(self.tries, 1) if attempt["stage"] == stage]

    def is_live(self, attempt: AttemptId) -> bool:
        tries = self.tries
        return bool(tries) and tries[-1].get("fence") == attempt.fence

    def ending(self, index: int) -> dict[str, Any]:
        """How a try ended; empty if it has not, or was cut short with its job."""
        ending: JsonObject = jsontext.loads(self.data.get(f"{self.number}.{index}", b"{}"))
        return ending

    def steps(self, index: int | None) -> CompactSteps:
        """Of one try. None has no steps."""
        if index is None:
            return CompactSteps([], {})
        marks = self.tries[index - 1].get("marks", {})
        untrainable = {int(entry) - 1: _MARKS[mark] for entry, mark in marks.items()}
        return CompactSteps([self.data[name] for name in self.step_fields(index)], untrainable)

    def artifacts(self, *stages: Stage) -> dict[str, tuple[str, int]]:
        """The field and size of each artifact of these stages' last tries. Of two of one name, the later stage's."""
        last = [indexes[-1] for indexes in map(self.tries_of, stages) if indexes]
        # A verifier's try from before the last agent try was of an episode that has been lost.
        last = [index for index in last if index >= (self.last_agent_try or 0)]
        return {
            name: (f"{self.number}.{index}.artifact.{name}", size)
            for index in last
            for name, size in sorted(self.tries[index - 1].get("artifacts", {}).items())
        }

    def label_fields(self) -> list[str]:
        return [f"labels.{self.state['group']}"]

    def group_fields(self) -> list[str]:
        return [*self.label_fields(), f"row.{self.state['group']}"]

    def summary_fields(self) -> list[str]:
        """Everything but steps."""
        return [*self.group_fields(), *self.ending_fields()]

    def ending_fields(self) -> list[str]:
        return [f"{self.number}.{index}" for index, attempt in enumerate(self.tries, 1) if "ended" in attempt]

    def step_bytes(self, index: int | None) -> int:
        return 0 if index is None else self.tries[index - 1].get("bytes", 0)

    def step_fields(self, index: int | None) -> list[str]:
        if index is None:
            return []
        return [f"{self.number}.{index}.{n}" for n in range(1, self.tries[index - 1].get("entries", 0) + 1)]

    def all_fields(self) -> list[str]:
        return [*self.group_fields(), *self.own_fields()]

    def own_fields(self) -> list[str]:
        """Those that it does not share with its group."""
        return [name for index in range(1, len(self.tries) + 1) for name in self.try_fields(index)]

    def try_fields(self, index: int) -> list[str]:
        attempt = self.tries[index - 1]
        ending = f"{self.number}.{index}"
        names = [ending, *(f"{ending}.artifact.{name}" for name in attempt.get("artifacts", ()))]
        if "posted" in attempt:
            names.append(f"{ending}.result")
        return names + self.step_fields(index)

    def posted_result_field(self) -> str:
        return f"{self.number}.{len(self.tries)}.result"

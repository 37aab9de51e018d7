"""One training sequence a line, from the rollouts that succeeded."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import IO

from rollyard.exports.written import Written
from rollyard.schemas.records import ModelCall, Rollout
from rollyard.sequences import TokenSequence, to_sequences


def write_sequences(rollouts: Iterable[Rollout], file: IO[bytes]) -> Written:
    tally = _Tally()
    for rollout in rollouts:
        if rollout.state != "succeeded":
            tally.rollouts_left_out[rollout.state] += 1
            continue
        sequences = to_sequences(rollout)
        file.writelines(sequence.model_dump_json().encode() + b"\n" for sequence in sequences)
        tally.add(rollout, sequences)
    return tally.written()


@dataclass
class _Tally:
    rollouts: int = 0
    sequences: int = 0
    calls: int = 0
    unrewarded: int = 0
    rollouts_left_out: Counter[str] = field(default_factory=Counter)
    calls_left_out: int = 0
    example: str | None = None

    def add(self, rollout: Rollout, sequences: list[TokenSequence]) -> None:
        for step in rollout.steps:
            if isinstance(step, ModelCall) and not step.trainable:
                self.calls_left_out += 1
                self.example = self.example or f"{rollout.id}: {step.untrainable_reason}"
        if not sequences:
            self.rollouts_left_out["nothing_trainable"] += 1
            return
        self.rollouts += 1
        self.sequences += len(sequences)
        self.calls += sum(len(sequence.policy_versions) for sequence in sequences)
        self.unrewarded += rollout.reward is None

    def written(self) -> Written:
        # A rollout's first call has nothing to continue, so it cannot break.
        breaks, chances = self.sequences - self.rollouts, self.calls - self.rollouts
        rate = breaks / chances if chances else None
        remarks = [f"Rollouts: {self.rollouts:,}. Model calls: {self.calls:,}."]
        if rate is not None:
            remarks.append(f"Breaks: {breaks:,} of {chances:,} later calls ({rate:.1%}) began a new sequence.")
        if self.unrewarded:
            remarks.append(f"Rollouts written with a null reward: {self.unrewarded:,}.")
        if self.rollouts_left_out:
            causes = (f"{cause.replace('_', ' ')} {count:,}" for cause, count in self.rollouts_left_out.items())
            remarks.append(f"Rollouts left out: {', '.join(causes)}.")
        if self.calls_left_out:
            remarks.append(f"Untrainable calls left out: {self.calls_left_out:,}. The first is in {self.example}")
        figures = {
            "rollouts": self.rollouts,
            "calls": self.calls,
            "breaks": breaks,
            "break_rate": rate,
            "rollouts_without_reward": self.unrewarded,
            "rollouts_left_out": dict(self.rollouts_left_out),
            "calls_left_out": self.calls_left_out,
        }
        return Written(self.sequences, figures, remarks)

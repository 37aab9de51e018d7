"""Which rollouts the training formats take, and the count of what they leave out."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rollyard.exports.written import Written
from rollyard.schemas.records import Rollout
from rollyard.sequences import unfit

_SPLITS_NAMED = 5


@dataclass
class Tally:
    verb: str = "left out"
    rollouts: int = 0
    unrewarded: int = 0
    truncated: int = 0
    other_splits: Counter[str] = field(default_factory=Counter)
    rollouts_left_out: Counter[str] = field(default_factory=Counter)
    calls_left_out: int = 0
    example: str | None = None

    def fit(self, rollouts: Iterable[Rollout]) -> Iterator[Rollout]:
        for rollout in rollouts:
            if cause := unfit(rollout):
                self.leave_out(cause)
            else:
                yield rollout

    def keep(self, rollout: Rollout) -> None:
        self.rollouts += 1
        if rollout.reward is None:
            self.unrewarded += 1
        if rollout.truncated:
            self.truncated += 1
        if rollout.split != "train":
            self.other_splits[rollout.split] += 1

    def leave_out(self, cause: str) -> None:
        self.rollouts_left_out[cause] += 1

    def leave_out_call(self, rollout: Rollout, reason: str | None) -> None:
        self.calls_left_out += 1
        self.example = self.example or f"{rollout.id}: {reason}"

    def written(self, records: int) -> Written:
        remarks = [f"Rollouts to train on: {self.rollouts:,}."]
        if self.other_splits:
            remarks.append(self._other_splits_remark())
        if self.unrewarded:
            remarks.append(f"Rollouts written without a reward: {self.unrewarded:,}.")
        if self.truncated:
            remarks.append(f"Rollouts with a reply that a length limit cut: {self.truncated:,}.")
        if self.rollouts_left_out:
            causes = (f"{cause.replace('_', ' ')} {count:,}" for cause, count in self.rollouts_left_out.items())
            remarks.append(f"Rollouts {self.verb}: {', '.join(causes)}.")
        if self.calls_left_out:
            remarks.append(f"Calls not to train on: {self.calls_left_out:,}. The first is in {self.example}")
        figures = {
            "rollouts": self.rollouts,
            "rollouts_in_other_splits": dict(self.other_splits),
            "rollouts_without_reward": self.unrewarded,
            "rollouts_truncated": self.truncated,
            "rollouts_left_out": dict(self.rollouts_left_out),
            "calls_left_out": self.calls_left_out,
        }
        return Written(records, figures, remarks)

    def _other_splits_remark(self) -> str:
        named = [f"{split!r} {count:,}" for split, count in self.other_splits.most_common(_SPLITS_NAMED)]
        if len(self.other_splits) > len(named):
            named.append(f"and {len(self.other_splits) - len(named):,} more")
        return (
            f"Of those, in splits other than train: {self.other_splits.total():,} ({', '.join(named)}). "
            "Pass --split train to leave them out."
        )

"""A job's exclusions, by reason. Pure."""

from collections.abc import Iterable
from typing import Literal

from rollyard.schemas.summary import ExclusionReason
from rollyard.store.reading.causes import without_particulars
from rollyard.store.redis import keys
from rollyard.store.summaries.by_cause import ByCause


class Exclusions:
    def __init__(self) -> None:
        self._numbers: set[int] = set()
        self._reasons: ByCause[Literal["excluded"], tuple[str, str]] = ByCause()

    def __len__(self) -> int:
        return len(self._numbers)

    def uncounted(self, numbers: Iterable[int]) -> list[int]:
        return sorted(set(numbers) - self._numbers)

    def add(self, job_id: str, reasons: dict[int, str]) -> None:
        """Two requests may have read the same ones."""
        for number in self.uncounted(reasons):
            self._numbers.add(number)
            example = (keys.rollout_id(job_id, number), reasons[number])
            self._reasons.add("excluded", without_particulars(reasons[number]), example)

    def commonest(self) -> list[ExclusionReason]:
        return [
            ExclusionReason(reason=reason, count=times, example=rollout_id, message=message)
            for _, reason, times, (rollout_id, message) in self._reasons.commonest()
        ]

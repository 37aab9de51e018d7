"""Failed rollouts, or failed attempts, by cause. Pure."""

from itertools import pairwise
from typing import NamedTuple

from rollyard.schemas.base import JsonObject
from rollyard.schemas.records import FailureKind
from rollyard.schemas.summary import FailureCause
from rollyard.store.reading.causes import cause_of
from rollyard.store.rollouts.stored import StoredRollout
from rollyard.store.summaries.by_cause import ByCause

_MESSAGE_CHARACTERS = 400


class _Example(NamedTuple):
    rollout_id: str
    attempt: int | None
    message: str
    log_line: str


class Failures:
    def __init__(self) -> None:
        self._causes: ByCause[FailureKind, _Example] = ByCause()

    def add(self, error: JsonObject, rollout_id: str, attempt: int | None = None) -> None:
        cause = cause_of(error)
        message = error["message"].partition("\n")[0][:_MESSAGE_CHARACTERS]
        self._causes.add(error["kind"], cause.text, _Example(rollout_id, attempt, message, cause.log_line))

    def commonest(self) -> list[FailureCause]:
        return [
            FailureCause(
                kind=kind,
                cause=cause,
                count=times,
                example=example.rollout_id,
                attempt=example.attempt,
                message=example.message,
                log_line=example.log_line,
            )
            for kind, cause, times, example in self._causes.commonest()
        ]


def repeated_tries(rollout: StoredRollout) -> list[int]:
    """Those whose work had to be done again. One that was released is among them, and has no error."""
    stages = [attempt["stage"] for attempt in rollout.tries]
    return [index for index, pair in enumerate(pairwise(stages), 1) if pair != ("agent", "verifier")]

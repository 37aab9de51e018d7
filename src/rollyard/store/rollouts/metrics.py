"""Counting and logging what ends. Only the replica whose script ended it does so, which makes it once."""

from typing import get_args

import structlog
from prometheus_client import Counter

from rollyard.schemas.base import JsonObject, Stage
from rollyard.schemas.records import FailureKind
from rollyard.store.redis import keys
from rollyard.store.rollouts.stored import StoredRollout

log = structlog.get_logger()

_attempts = Counter("rollyard_attempts_ended", "Attempts that have ended.", ["stage", "outcome"])
_rollouts = Counter("rollyard_rollouts_finished", "Rollouts that have finished.", ["outcome"])
_leases_lost = Counter("rollyard_leases_lost", "Attempts whose worker fell silent, or was taken away.", ["stage"])

# Each starts at 0, or `rate` would miss the first of its kind.
_ATTEMPTS = {
    (stage, outcome): _attempts.labels(stage, outcome)
    for stage in get_args(Stage)
    for outcome in ("succeeded", "released", *get_args(FailureKind))
}
_ROLLOUTS = {outcome: _rollouts.labels(outcome) for outcome in ("succeeded", "cancelled", *get_args(FailureKind))}
_LEASES_LOST = {stage: _leases_lost.labels(stage) for stage in get_args(Stage)}


def attempt_ended(
    job_id: str, job: str, rollout: StoredRollout, error: JsonObject | None, state: str, *, released: bool, lost: bool
) -> None:
    """`rollout` is still at the attempt's stage, and `state` is what it has become."""
    stage = rollout.state["stage"]
    outcome = error["kind"] if error else "released" if released else "succeeded"
    _ATTEMPTS[stage, outcome].inc()
    if lost:
        _LEASES_LOST[stage].inc()
    if state != "queued":
        _ROLLOUTS[outcome if state == "failed" else state].inc()
    (log.warning if error else log.debug)(
        "attempt_ended",
        job=job,
        job_id=job_id,
        rollout=keys.rollout_id(job_id, rollout.number),
        stage=stage,
        attempt=len(rollout.tries_of(stage)),
        outcome=outcome,
        rollout_state=state,
        error=error and error["message"].partition("\n")[0],
    )


def rollouts_cut_short(state: str, count: int) -> None:
    _ROLLOUTS["infrastructure" if state == "failed" else state].inc(count)

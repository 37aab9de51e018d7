"""A job's status, from what `lua/read_job.lua` returns. Pure."""

import math
from datetime import UTC, datetime
from decimal import Decimal

from rollyard.schemas.base import Stage
from rollyard.schemas.jobs import Counts, Job, Phase, StageLoad, Usage
from rollyard.schemas.records import Failure
from rollyard.schemas.spec import JobSpec


def moment(milliseconds: float) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


def stage_loads(sizes: list[int]) -> dict[Stage, StageLoad]:
    return {
        "agent": StageLoad(queued=sizes[0], running=sizes[1]),
        "verifier": StageLoad(queued=sizes[2], running=sizes[3]),
    }


def job_status(job_id: str, spec: JobSpec, fields: dict[str, str], sizes: list[int]) -> Job:
    def count(name: str) -> int:
        return int(fields.get(name, 0))

    stages = stage_loads(sizes)
    counts = Counts(
        queued=sum(load.queued for load in stages.values()),
        running=sum(load.running for load in stages.values()),
        **{name: count(name) for name in ("total", "succeeded", "failed", "cancelled")},
    )
    # The sum may be past the range of a float, though the mean is not.
    mean = float(Decimal(fields["reward_sum"]) / count("rewarded")) if count("rewarded") else math.nan
    phase = _phase(fields, counts)
    return Job(
        job_id=job_id,
        name=fields["name"],
        spec=spec.model_copy(update={"parallelism": count("parallelism"), "suspend": bool(count("suspend"))}),
        phase=phase,
        message=fields.get("stop_message") or ("no rollout succeeded" if phase == "Failed" else None),
        closed=bool(count("closed")),
        counts=counts,
        stages=stages,
        rewarded=count("rewarded"),
        mean_reward=mean if math.isfinite(mean) else None,
        usage=Usage(**{name: count(name) for name in Usage.model_fields}),
        last_error=Failure.model_validate_json(fields["last_error"]) if "last_error" in fields else None,
        created_at=moment(count("created_us") // 1000),
        finished_at=moment(count("finished_at")) if "finished_at" in fields else None,
    )


def _phase(fields: dict[str, str], counts: Counts) -> Phase:
    if "finished_at" not in fields:
        return "Suspended" if fields["suspend"] == "1" else "Running" if "started" in fields else "Pending"
    if fields.get("stopped") == "cancelled":
        return "Cancelled"
    return "Failed" if "stopped" in fields or (counts.failed and not counts.succeeded) else "Complete"

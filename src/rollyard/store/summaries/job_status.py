"""A job's status: its counts, its phase, and what it is waiting for."""

import asyncio
import math
from datetime import datetime
from decimal import Decimal
from typing import get_args

from rollyard.schemas.base import Stage
from rollyard.schemas.jobs import Counts, Job, Phase, StageLoad, Usage
from rollyard.schemas.records import BreakCause, Failure
from rollyard.store.attempts.alarms import raised_alarm
from rollyard.store.consumers.ledger import Ledger
from rollyard.store.jobs.add_tasks import NO_ROOM_FOR_TASKS
from rollyard.store.jobs.bindings import Bindings
from rollyard.store.jobs.lifecycle import Jobs, StoredJob, active_job_ids, missing_job
from rollyard.store.quotas.accounts import Account
from rollyard.store.quotas.messages import no_memory
from rollyard.store.reading.records import moment
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link, RedisFullError
from rollyard.store.redis.scripts import Script

_READ = Script("summaries/read_job")
# A runner that waits for work is heard twice a second, and a busy one at least every two seconds.
_SILENCE_MS = 10_000


class Statuses:
    def __init__(self, link: Link, jobs: Jobs, bindings: Bindings) -> None:
        self._link = link
        self._jobs = jobs
        self._bindings = bindings

    async def of(self, job: StoredJob) -> Job:
        pairs, sizes, consumers, lasting_leases, now_ms = await self._link.run(_READ, job.id)
        if not pairs:
            raise missing_job(job.id)
        fields = {name.decode(): value.decode() for name, value in zip(pairs[::2], pairs[1::2], strict=True)}
        status = _from_fields(job, fields, sizes)
        for name, text, waiting in sorted(consumers):
            ledger = Ledger.parse(text)
            split = keys.split_key(ledger.split)
            counts = (int(fields.get(f"{counter}.{split}", 0)) for counter in ("started", "complete"))
            status.consumers[name.decode()] = ledger.status(*counts, waiting=waiting)
        if not status.finished:
            tasks_refused = "tasks_refused" in fields and not status.closed
            status.message = status.message or await self._obstacle(job, fields, tasks_refused) or raised_alarm(fields)
            status.message = status.message or fields.get("no_room") or None
            status.unattended_since = None if lasting_leases else _unattended_since(fields, now_ms)
        if "archive_error" in fields:
            problem = f"rollouts cannot be archived: {fields['archive_error']}"
            status.message = f"{status.message}; {problem}" if status.message else problem
        return status

    async def active_loads(self) -> list[dict[Stage, StageLoad]]:
        active = await active_job_ids(self._link)
        replies = await asyncio.gather(*(self._link.run(_READ, job_id) for job_id in active))
        return [_stage_loads(sizes) for _, sizes, *_ in replies]

    async def _obstacle(self, job: StoredJob, fields: dict[str, str], tasks_refused: bool) -> str | None:
        if name := await self._bindings.first_missing(job):
            if (
                job.spec.agent_lightning
                and job.spec.tasks.keep_open
                and name.rpartition("/")[2] == job.spec.model_names[0]
            ):
                return f"waiting for Agent Lightning's trainer to register model {name!r}"
            return f"model {name!r} is not registered; add it with `rollyard model add` or Helm's `models`"
        if (account := Account.parse(fields)).is_full:
            return no_memory(job.namespace, account.quota)
        if tasks_refused:
            return NO_ROOM_FOR_TASKS
        return str(RedisFullError()) if await self._jobs.is_full(job.id) else None


def _stage_loads(sizes: list[int]) -> dict[Stage, StageLoad]:
    return {
        "agent": StageLoad(queued=sizes[0] + sizes[4], running=sizes[1] - sizes[4], waiting=sizes[4]),
        "verifier": StageLoad(queued=sizes[2] + sizes[5], running=sizes[3] - sizes[5], waiting=sizes[5]),
    }


def _from_fields(job: StoredJob, fields: dict[str, str], sizes: list[int]) -> Job:
    def count(name: str) -> int:
        return int(fields.get(name, 0))

    stages = _stage_loads(sizes)
    counts = Counts(
        queued=sum(load.queued for load in stages.values()),
        running=sum(load.running for load in stages.values()),
        **{name: count(name) for name in ("total", "succeeded", "failed", "cancelled")},
    )
    # The sum may be past the range of a float, though the mean is not.
    mean = float(Decimal(fields["reward_sum"]) / count("rewarded")) if count("rewarded") else math.nan
    phase = _phase(fields, counts)
    return Job(
        job_id=job.id,
        name=job.name,
        namespace=job.namespace,
        spec=job.spec.model_copy(update={"parallelism": count("parallelism"), "suspend": bool(count("suspend"))}),
        phase=phase,
        reason=fields.get("stop_reason"),
        message=fields.get("stop_message") or (_why_none_succeeded(fields) if phase == "Failed" else None),
        closed=bool(count("closed")),
        counts=counts,
        kept=count("kept"),
        stages=stages,
        rewarded=count("rewarded"),
        mean_reward=mean if math.isfinite(mean) else None,
        usage=Usage(**{name: count(name) for name in Usage.model_fields}),
        breaks={cause: breaks for cause in get_args(BreakCause) if (breaks := count(f"breaks.{cause}"))},
        last_error=Failure.model_validate_json(fields["last_error"]) if "last_error" in fields else None,
        created_at=moment(count("created_us") // 1000),
        finished_at=moment(count("finished_at")) if "finished_at" in fields else None,
    )


def _unattended_since(fields: dict[str, str], now_ms: int) -> datetime | None:
    # The operator sets this on taking a job up. Its pods may be long in coming, and Kubernetes keeps it running.
    if "no_room" in fields:
        return None
    # A job's first runner may be waiting for its tasks to be sent.
    if not fields.keys() & {"runner_heard", "started", "closed"}:
        return None
    # A job that an older server ran has only `tick`, the last moment at which it had a live attempt.
    heard_ms = int(fields.get("runner_heard") or fields.get("tick") or int(fields["created_us"]) // 1000)
    return moment(heard_ms) if now_ms - heard_ms > _SILENCE_MS else None


def _why_none_succeeded(fields: dict[str, str]) -> str:
    alarm = raised_alarm(fields)
    return f"no rollout succeeded, and {alarm}" if alarm else "no rollout succeeded"


def _phase(fields: dict[str, str], counts: Counts) -> Phase:
    if "finished_at" not in fields:
        return "Suspended" if fields["suspend"] == "1" else "Running" if "started" in fields else "Pending"
    if fields.get("stopped") == "cancelled":
        return "Cancelled"
    return "Failed" if "stopped" in fields or (counts.failed and not counts.succeeded) else "Complete"

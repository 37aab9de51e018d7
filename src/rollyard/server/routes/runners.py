"""What the operator and workers call: lease, heartbeat, finish."""

import asyncio

from fastapi import Request, Response

from rollyard.gateway.http import wait_until_caller_leaves
from rollyard.schemas.base import Stage
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.jobs import Job
from rollyard.schemas.runner import (
    Finished,
    Heartbeat,
    JobFailure,
    Key,
    KeyRequest,
    LeaseRequest,
    Leases,
    LiveAttempts,
    Reports,
    Waiting,
)
from rollyard.server.access import ADMIN, Caller, NamedJob, Shared, Team, router
from rollyard.server.leases import lease
from rollyard.server.replies import json_reply
from rollyard.server.services import Services
from rollyard.server.team_jobs import check_may_run
from rollyard.store.attempts.judge import without_keys
from rollyard.store.attempts.polls import Leased
from rollyard.store.jobs import credentials
from rollyard.store.jobs.credentials import Grant
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.redis.keys import AttemptId
from rollyard.store.rollouts.stored import StoredRollout

trainer = router("runners", ADMIN, team="train")
runner = router("runners", ADMIN, "runner", "agent", "verifier", team="train")

_BOTH_STAGES: list[Stage] = ["verifier", "agent"]


@runner.post("/jobs/{job}/leases", response_model=Leases)
async def take_leases(
    found: NamedJob, asked: LeaseRequest, caller: Caller, shared: Shared, request: Request
) -> Response:
    """Start up to `limit` attempts, waiting up to `wait_seconds` for the first."""
    stages = [stage for stage in _stages(caller) if asked.stage in (None, stage)]
    if not stages or ((caller or request.state.team) and not asked.expires):
        raise RollyardError("this key cannot take such leases", ErrorCode.FORBIDDEN)
    if not caller:
        check_may_run(found, request.state.team, shared.settings)
    store = shared.store
    leaving = asyncio.create_task(wait_until_caller_leaves(request.receive))

    async def try_once() -> Leased | None:
        # A lease given to a runner that has gone would be lost.
        if leaving.done():
            return None
        lacks_model = await store.bindings.first_missing(found)
        return await store.attempts.lease(found, [] if lacks_model else stages, asked)

    try:
        await asyncio.sleep(0)  # It may have gone already.
        leased = await store.polls.wait_for_leases(found.id, stages, asked, try_once)
    finally:
        leaving.cancel()
    return _leases(shared, found, leased.rollouts, leased.job_is_over)


@trainer.get("/jobs/{job}/leases", response_model=Leases)
async def list_leases(found: NamedJob, team: Team, shared: Shared) -> Response:
    """Every live attempt, whoever leased it."""
    check_may_run(found, team, shared.settings)
    over = (await shared.store.statuses.of(found)).finished
    return _leases(shared, found, await shared.store.attempts.all_live(found), over)


@runner.post("/jobs/{job}/heartbeats", response_model=LiveAttempts)
async def send_heartbeat(found: NamedJob, beat: Heartbeat, caller: Caller, shared: Shared) -> Response:
    attempts = _own_attempts(beat.ids, found, caller)
    return json_reply({"held_seconds": await shared.store.attempts.heartbeat(found, attempts)})


@runner.post("/jobs/{job}/reports", response_model=Finished)
async def report_endings(found: NamedJob, batch: Reports, caller: Caller, shared: Shared) -> Response:
    attempts = _own_attempts([report.id for report in batch.reports], found, caller)
    reports = dict(zip(attempts, batch.reports, strict=True))
    for attempt in reports:
        shared.memory.forget(attempt)
    return json_reply({"refused": await shared.store.attempts.finish(found, reports)})


@trainer.put("/jobs/{job}/waiting")
async def set_waiting(found: NamedJob, waiting: Waiting, shared: Shared) -> Job:
    """Say how many live attempts wait for room in the cluster, and why. They are counted as queued."""
    await shared.store.jobs.set_waiting(found, waiting.attempts, without_keys(waiting.message or ""))
    return await shared.store.statuses.of(found)


@trainer.post("/jobs/{job}/fail")
async def fail_job(found: NamedJob, failure: JobFailure, shared: Shared) -> Job:
    """End a job that cannot run. Its unfinished rollouts fail as `infrastructure`."""
    await shared.store.jobs.stop(found, "failed", without_keys(failure.message))
    return await shared.store.statuses.of(found)


@trainer.post("/jobs/{job}/keys")
async def make_key(found: NamedJob, asked: KeyRequest, team: Team, shared: Shared) -> Key:
    """A key that is good only for this job and scope. One that a team's key has made ends with that key."""
    if asked.scope != "tasks":
        check_may_run(found, team, shared.settings)
    if team and asked.scope == "runner" and found.spec.shares_container:
        message = "a runner key would run commands in this job's containers, so only the admin key can make one"
        raise RollyardError(message, ErrorCode.FORBIDDEN)
    return Key(key=credentials.issue(found, asked.scope, made_by=team.key_id if team else None))


def _stages(caller: Grant | None) -> list[Stage]:
    return [stage for stage in _BOTH_STAGES if caller is None or caller.scope in ("runner", stage)]


def _own_attempts(ids: list[str], job: StoredJob, caller: Grant | None) -> list[AttemptId]:
    attempts, stages = [AttemptId.parse(text) for text in ids], _stages(caller)
    for attempt in attempts:
        if attempt.job_id != job.id or attempt.stage not in stages:
            raise RollyardError(f"attempt {attempt} belongs to another job or stage", ErrorCode.FORBIDDEN)
    return attempts


def _leases(shared: Services, job: StoredJob, rollouts: list[StoredRollout], over: bool) -> Response:
    leases = [lease(job, rollout) for rollout in rollouts]
    return json_reply({"leases": leases, "heartbeat_seconds": shared.store.attempts.beat_seconds, "job_finished": over})

"""Leasing, renewing and ending attempts."""

import hmac
from typing import Any

import orjson

from rollyard.schemas.base import Stage
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import Failure
from rollyard.schemas.runner import LeaseRequest, Report
from rollyard.store.attempts.judge import Verdict, judge
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.reading.reader import Reader
from rollyard.store.redis import keys
from rollyard.store.redis.keys import AttemptId
from rollyard.store.redis.link import Argument, Link, RedisFullError
from rollyard.store.redis.scripts import Script
from rollyard.store.rollouts import metrics
from rollyard.store.rollouts.stored import StoredRollout
from rollyard.store.servers.replicas import Replicas
from rollyard.store.steps.model_calls import Calls

_LEASE = Script("attempts/lease", when_full=False)
_LEASE_WHEN_FULL = Script("attempts/lease")
_HEARTBEAT = Script("attempts/heartbeat")
_FINISH = Script("attempts/finish")
_REAP = Script("attempts/reap")

_REAP_SIZE = 100
_LONGEST_RUN_SECONDS = 1e9
_EXPIRED = Verdict("lost", {"error": {"kind": "infrastructure", "message": "its worker stopped sending heartbeats"}})


class Attempts:
    def __init__(
        self, link: Link, reader: Reader, calls: Calls, replicas: Replicas, lease_seconds: float, *, archiving: bool
    ) -> None:
        self._link = link
        self._reader = reader
        self._calls = calls
        self._replicas = replicas
        self._archiving = archiving
        self._term_ms = int(lease_seconds * 1000)
        # Well inside the third of a term that the reaper takes for an outage.
        self.beat_seconds = min(2, lease_seconds / 6)

    async def lease(self, job: StoredJob, stages: list[Stage], asked: LeaseRequest) -> tuple[list[StoredRollout], bool]:
        """The rollouts whose attempts this started, and whether the job is over."""
        token = hmac.digest(job.secret, f"lease {stages} {asked.id}".encode(), "sha256")[:8].hex()
        arguments = (job.id, asked.limit, self._term_ms if asked.expires else 0, token)
        try:
            over, *pairs = await self._link.run(_LEASE, *arguments, *stages)
        except RedisFullError:
            # Verifiers still start: they finish rollouts, and agents would only add to what is stored.
            # But if the archive has nothing to move, only a complete group can make room.
            allowed = [stage for stage in stages if stage == "verifier" or await self._is_stuck(job)]
            over, *pairs = await self._link.run(_LEASE_WHEN_FULL, *arguments, *allowed)
        leased = [StoredRollout(int(n), orjson.loads(state)) for n, state in zip(pairs[::2], pairs[1::2], strict=True)]
        await self._reader.fill(job.id, leased, StoredRollout.summary_fields)
        return leased, bool(over)

    async def _is_stuck(self, job: StoredJob) -> bool:
        unfinished = (keys.key(job.id, name) for name in ("leases_agent", "leases_verifier", "queue_verifier"))
        return self._archiving and not (
            await self._link.call("XLEN", keys.key(job.id, "complete")) or await self._link.call("EXISTS", *unfinished)
        )

    async def all_live(self, job: StoredJob) -> list[StoredRollout]:
        numbers = []
        for stage in ("agent", "verifier"):
            numbers += await self._link.call("ZRANGE", keys.key(job.id, f"leases_{stage}"), 0, -1)
        rollouts = await self._reader.states(job.id, map(int, numbers))
        live = [rollout for rollout in rollouts if rollout.state["state"] == "running"]
        await self._reader.fill(job.id, live, StoredRollout.summary_fields)
        return live

    async def heartbeat(self, job: StoredJob, attempts: list[AttemptId]) -> dict[str, float]:
        pairs = [part for attempt in attempts for part in (attempt.number, attempt.fence)]
        held = await self._link.run(_HEARTBEAT, job.id, self._term_ms, *pairs)
        return {str(attempt): ms / 1000 for attempt, ms in zip(attempts, held, strict=True) if ms >= 0}

    async def finish(self, job: StoredJob, reports: dict[AttemptId, Report]) -> list[str]:
        """Judge and end attempts. Returns the ids of those that were over already."""
        rollouts = {
            r.number: r
            for r in await self._reader.states(job.id, (attempt.number for attempt in reports), archived=False)
        }
        live = {a: rollouts[a.number] for a in reports if a.number in rollouts and rollouts[a.number].is_live(a)}
        posting = [rollout for rollout in live.values() if rollout.tries[-1].get("posted")]
        await self._reader.fill(job.id, posting, lambda rollout: [rollout.posted_result_field()])
        arguments: list[Argument] = []
        verdicts: dict[AttemptId, Verdict] = {}
        for attempt, rollout in live.items():
            excuse = await self._excuse(job, attempt, rollout.tries[-1], reports[attempt])
            posted = rollout.data.get(rollout.posted_result_field())
            verdicts[attempt] = verdict = judge(reports[attempt], attempt.stage, job.spec, posted, excuse)
            if rollout.tries[-1].get("capped") and verdict.ending.get("stop_reason") in ("completed", "crashed"):
                verdict.ending["stop_reason"] = "limit"
            ran = reports[attempt].run_seconds
            ran_ms = "" if ran is None else round(min(ran, _LONGEST_RUN_SECONDS) * 1000)
            arguments += (attempt.number, attempt.fence, ran_ms, *verdict.encoded())
        states = await self._link.run(_FINISH, job.id, *arguments) if live else []
        ended = {attempt: state.decode() for attempt, state in zip(live, states, strict=True) if state}
        for attempt, state in ended.items():
            lost = reports[attempt].ending == "lost"
            error, released = verdicts[attempt].ending.get("error"), verdicts[attempt].outcome == "released"
            metrics.attempt_ended(job.id, job.name, live[attempt], error, state, released=released, lost=lost)
        return [report.id for attempt, report in reports.items() if attempt not in ended]

    async def _excuse(self, job: StoredJob, attempt: AttemptId, state: Any, report: Report) -> Failure | None:
        """A failure of ours or the model server's that may have shaped how the attempt ended."""
        if "fault" in state:
            return Failure(kind="model", message=state["fault"])
        crashed = job.spec.model and report.exit_code and report.ending == "exited"
        if crashed and state["started"] < self._replicas.joined_ms:
            return Failure(kind="infrastructure", message="it crashed while the Rollyard server was being restarted")
        try:
            calls = await self._calls.find(attempt) if crashed or state.get("pending") else []
        except RollyardError:
            return None  # Another report has just ended the attempt, so this one will be refused.
        awaited = [call for call in calls if call.owner and call.caller]
        waits = [call.age_ms - state.get("held", 0) + call.held for call in awaited]
        waited = max([state.get("waited", 0), *waits]) / 1000
        if report.ending == "timeout" and waited > job.spec.program(attempt.stage).timeout_seconds / 2:
            return Failure(kind="model", message=f"it timed out after waiting {waited:.0f} s for one model call")
        for owner in {call.owner for call in awaited if call.owner}:
            if not await self._replicas.is_alive(owner):
                return Failure(kind="infrastructure", message="a Rollyard server died during one of its model calls")
        if crashed and calls and min(calls, key=lambda call: call.age_ms).retried:
            return Failure(kind="infrastructure", message="it crashed after the reply to its last model call was lost")
        return None

    async def reap(self, job_id: str) -> str:
        """End attempts whose leases ran out. Returns what the job needs next: nothing, sweep or ticks."""
        _, ending, failure, _ = _EXPIRED.encoded()
        reply = await self._link.run(_REAP, job_id, self._term_ms, _REAP_SIZE, ending, failure)
        for number, state in reply[2:]:
            rollout = StoredRollout(int(number), orjson.loads(state))
            metrics.attempt_ended(
                job_id,
                reply[1].decode(),
                rollout,
                _EXPIRED.ending["error"],
                rollout.state["state"],
                released=False,
                lost=True,
            )
        return str(reply[0].decode())

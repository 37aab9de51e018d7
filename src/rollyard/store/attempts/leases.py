"""Leasing, renewing and ending attempts."""

import asyncio
import hmac

import orjson

from rollyard.common import jsontext
from rollyard.schemas.base import Stage
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.runner import LeaseRequest, Report
from rollyard.store.attempts.alarms import alarm_for
from rollyard.store.attempts.facts import Facts
from rollyard.store.attempts.judge import Verdict, judge
from rollyard.store.attempts.polls import Leased
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.reading.reader import Reader
from rollyard.store.redis import keys
from rollyard.store.redis.keys import AttemptId
from rollyard.store.redis.link import Argument, Link, RedisFullError
from rollyard.store.redis.scripts import Script
from rollyard.store.rollouts import metrics
from rollyard.store.rollouts.stored import StoredRollout
from rollyard.store.sandboxes.requests import SandboxRequests
from rollyard.store.servers.replicas import Replicas
from rollyard.store.servers.roll_calls import Roll
from rollyard.store.steps.call import Call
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
        self,
        link: Link,
        reader: Reader,
        calls: Calls,
        replicas: Replicas,
        sandboxes: SandboxRequests,
        lease_seconds: float,
        *,
        archiving: bool,
    ) -> None:
        self._link = link
        self._reader = reader
        self._calls = calls
        self._replicas = replicas
        self._sandboxes = sandboxes
        self._archiving = archiving
        self._term_ms = int(lease_seconds * 1000)
        # Well inside the third of a term that the reaper takes for an outage.
        self.beat_seconds = min(2, lease_seconds / 6)
        # A longer gap between the reaper's ticks, which come twice a beat, is a stall of ours.
        self._stall_ms = min(2000, self._term_ms // 3)

    async def lease(self, job: StoredJob, stages: list[Stage], asked: LeaseRequest) -> Leased:
        token = hmac.digest(job.secret, f"lease {stages} {asked.id}".encode(), "sha256")[:8].hex()
        arguments = (job.id, asked.limit, self._term_ms if asked.expires else 0, token, int(job.spec.shares_container))
        try:
            reply = await self._link.run(_LEASE, *arguments, "needs_room", job.secret, *stages)
        except RedisFullError:
            reply = None
        if reply is None:
            # Verifiers still start: they finish rollouts, and agents would only add to what is stored.
            # But if the archive has nothing to move, only a complete group can make room.
            allowed = [stage for stage in stages if stage == "verifier" or await self._is_stuck(job)]
            reply = await self._link.run(_LEASE_WHEN_FULL, *arguments, "makes_room", job.secret, *allowed)
        over, more, pairs = reply
        leased = [StoredRollout(int(n), orjson.loads(state)) for n, state in zip(pairs[::2], pairs[1::2], strict=True)]
        await self._reader.fill(job.id, leased, StoredRollout.summary_fields)
        return Leased(leased, bool(over), more)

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
        held = await self._link.run(_HEARTBEAT, job.id, self._term_ms, self._stall_ms, *pairs)
        return {str(attempt): ms / 1000 for attempt, ms in zip(attempts, held, strict=True) if ms >= 0}

    async def finish(self, job: StoredJob, reports: dict[AttemptId, Report]) -> list[str]:
        """Judge and end attempts. Returns the ids of those that were over already."""
        # First, so that a call which a replica records meanwhile is either in the roll or in Redis.
        roll = await self._replicas.call_roll() if job.spec.model_names else Roll(0, set(), [])
        found = await self._reader.states(job.id, (attempt.number for attempt in reports), archived=False)
        rollouts = {rollout.number: rollout for rollout in found}
        live = {
            attempt: rollout
            for attempt in reports
            if (rollout := rollouts.get(attempt.number)) and rollout.is_live(attempt)
        }
        posting = [rollout for rollout in live.values() if rollout.tries[-1].get("posted")]
        await self._reader.fill(job.id, posting, lambda rollout: [rollout.posted_result_field()])
        calls = await self._calls_of(job, list(live))
        faults = await self._sandboxes.faults(job, live)

        verdicts: dict[AttemptId, Verdict] = {}
        arguments: list[Argument] = []
        for attempt, rollout in live.items():
            report, state = reports[attempt], rollout.tries[-1]
            facts = Facts(
                stage=attempt.stage,
                report=report,
                started=state["started"],
                reported=roll.taken,
                posted=rollout.data.get(rollout.posted_result_field()) if "posted" in state else None,
                held=state.get("held", 0),
                capped=state.get("capped", False),
                over_quota=state.get("over_quota", False),
                calls=calls.get(attempt, []),
                has_unrecorded_call=bool(roll.unrecorded) and str(attempt) in roll.unrecorded,
                servers=roll.lifespans,
                sandbox_fault=faults.get(attempt),
            )
            verdicts[attempt] = verdict = judge(facts, job.spec)
            ran_ms = "" if report.run_seconds is None else round(min(report.run_seconds, _LONGEST_RUN_SECONDS) * 1000)
            reward, alarm = "" if verdict.reward is None else repr(verdict.reward), alarm_for(verdict)
            line = f"{attempt.fence} {verdict.outcome} {alarm.action} {ran_ms} {reward}"
            arguments += (attempt.number, line, *_encoded(verdict), alarm.cause, alarm.text)

        states = await self._link.run(_FINISH, job.id, *arguments) if live else []
        ended = {attempt: state.decode() for attempt, state in zip(live, states, strict=True) if state}
        for attempt, new_state in ended.items():
            lost = reports[attempt].ending == "lost"
            error, released = verdicts[attempt].ending.get("error"), verdicts[attempt].outcome == "released"
            metrics.attempt_ended(job.id, job.name, live[attempt], error, new_state, released=released, lost=lost)
        await self._sandboxes.release(job, list(ended))
        return [report.id for attempt, report in reports.items() if attempt not in ended]

    async def _calls_of(self, job: StoredJob, attempts: list[AttemptId]) -> dict[AttemptId, list[Call]]:
        async def calls_of(attempt: AttemptId) -> list[Call]:
            try:
                return await self._calls.of_attempt(attempt)
            except RollyardError as error:
                if error.code != ErrorCode.ATTEMPT_OVER:
                    raise
                return []  # Another report has just ended the attempt, so this one will be refused.

        if not job.spec.model_names:
            return {}
        return dict(zip(attempts, await asyncio.gather(*map(calls_of, attempts)), strict=True))

    async def reap(self, job_id: str) -> str:
        """End attempts whose leases ran out. Returns what the job needs next: nothing, sweep or ticks."""
        ending, failure = _encoded(_EXPIRED)
        reply = await self._link.run(_REAP, job_id, self._term_ms, self._stall_ms, _REAP_SIZE, ending, failure)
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


def _encoded(verdict: Verdict) -> tuple[bytes, bytes]:
    """Its ending and its failure, as the scripts' `end_attempts` takes them."""
    error = verdict.ending.get("error")
    return jsontext.dumps(verdict.ending), jsontext.dumps(error) if error else b""

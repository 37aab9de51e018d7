"""Leasing, renewing and ending attempts."""

import hmac

import orjson

from rollyard.schemas.base import Stage
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.runner import LeaseRequest, Report
from rollyard.store import keys
from rollyard.store.jobs import StoredJob
from rollyard.store.judge import Verdict, judge
from rollyard.store.keys import AttemptId
from rollyard.store.link import Argument, Link, RedisFullError, Script
from rollyard.store.reader import Reader
from rollyard.store.rollout import StoredRollout

_LEASE = Script("lease", when_full=False)
_LEASE_WHEN_FULL = Script("lease")
_HEARTBEAT = Script("heartbeat")
_FINISH = Script("finish")
_REAP = Script("reap")

_REAP_SIZE = 100
_EXPIRED = Verdict("lost", {"error": {"kind": "infrastructure", "message": "its worker stopped sending heartbeats"}})


def attempt_over() -> RollyardError:
    return RollyardError("this attempt is over, so its credentials are no longer good", ErrorCode.ATTEMPT_OVER)


class Attempts:
    def __init__(self, link: Link, reader: Reader, lease_seconds: float) -> None:
        self._link = link
        self._reader = reader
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
            over, *pairs = await self._link.run(_LEASE_WHEN_FULL, *arguments, *set(stages) - {"agent"})
        leased = [StoredRollout(int(n), orjson.loads(state)) for n, state in zip(pairs[::2], pairs[1::2], strict=True)]
        await self._reader.fill(job.id, leased, StoredRollout.summary_fields)
        return leased, bool(over)

    async def all_live(self, job: StoredJob) -> list[StoredRollout]:
        numbers = []
        for stage in ("agent", "verifier"):
            numbers += await self._link.call("ZRANGE", keys.key(job.id, f"leases_{stage}"), 0, -1)
        rollouts = await self._reader.states(job.id, map(int, numbers))
        live = [rollout for rollout in rollouts if rollout.state["state"] == "running"]
        await self._reader.fill(job.id, live, StoredRollout.summary_fields)
        return live

    async def live(self, attempt: AttemptId) -> StoredRollout:
        for rollout in await self._reader.states(attempt.job_id, [attempt.number]):
            if rollout.is_live(attempt):
                await self._reader.fill(attempt.job_id, [rollout], StoredRollout.summary_fields)
                return rollout
        raise attempt_over()

    async def heartbeat(self, job: StoredJob, attempts: list[AttemptId]) -> dict[str, float]:
        pairs = [part for attempt in attempts for part in (attempt.number, attempt.fence)]
        held = await self._link.run(_HEARTBEAT, job.id, self._term_ms, *pairs)
        return {str(attempt): ms / 1000 for attempt, ms in zip(attempts, held, strict=True) if ms >= 0}

    async def finish(self, job: StoredJob, reports: dict[AttemptId, Report]) -> list[str]:
        """Judge and end attempts. Returns the ids of those that were over already."""
        rollouts = {r.number: r for r in await self._reader.states(job.id, (attempt.number for attempt in reports))}
        live = {a: rollouts[a.number] for a in reports if a.number in rollouts and rollouts[a.number].is_live(a)}
        posting = [rollout for rollout in live.values() if rollout.tries[-1].get("posted")]
        await self._reader.fill(job.id, posting, lambda rollout: [rollout.posted_result_field()])
        arguments: list[Argument] = []
        for attempt, rollout in live.items():
            posted, fault = rollout.data.get(rollout.posted_result_field()), rollout.tries[-1].get("fault")
            verdict = judge(reports[attempt], attempt.stage, job.spec, posted, fault)
            arguments += (attempt.number, attempt.fence, *verdict.encoded())
        accepted = dict(zip(live, await self._link.run(_FINISH, job.id, *arguments), strict=True)) if live else {}
        return [report.id for attempt, report in reports.items() if not accepted.get(attempt)]

    async def reap(self, job_id: str) -> str:
        """End attempts whose leases ran out. Returns what the job needs next: nothing, sweep or ticks."""
        _, ending, failure, _ = _EXPIRED.encoded()
        need: bytes = await self._link.run(_REAP, job_id, self._term_ms, _REAP_SIZE, ending, failure)
        return need.decode()

"""Every read of rollouts goes through here."""

from collections.abc import Callable, Iterable

import orjson

from rollyard.schemas import jsontext
from rollyard.schemas.base import JsonObject, Stage
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.store import keys
from rollyard.store.jobs import StoredJob, missing_job, moment
from rollyard.store.keys import AttemptId
from rollyard.store.link import Link
from rollyard.store.recorder import attempt_over
from rollyard.store.rollout import StoredRollout

Wanted = Callable[[StoredRollout], list[str]]
_PAGE_BYTES = 16 << 20
_READ_AT_ONCE = 25


class Reader:
    """Records are plain dicts in the shape of `schemas.records`: building models would cost more than reading."""

    def __init__(self, link: Link) -> None:
        self._link = link

    async def states(self, job_id: str, numbers: Iterable[int]) -> list[StoredRollout]:
        found = await self._link.fields(job_id, "rollouts", [str(number) for number in numbers])
        return [StoredRollout(int(number), orjson.loads(state)) for number, state in found.items()]

    async def fill(self, job_id: str, rollouts: list[StoredRollout], wanted: Wanted) -> None:
        names = list(dict.fromkeys(name for rollout in rollouts for name in wanted(rollout)))
        data = await self._link.fields(job_id, "data", names)
        if names and not data:
            raise missing_job(job_id)
        for rollout in rollouts:
            rollout.data = data

    async def live(self, attempt: AttemptId) -> StoredRollout:
        for rollout in await self.states(attempt.job_id, [attempt.number]):
            if rollout.is_live(attempt):
                await self.fill(attempt.job_id, [rollout], StoredRollout.summary_fields)
                return rollout
        raise attempt_over()

    async def page(self, job: StoredJob, start: int, limit: int, *, steps: bool) -> tuple[list[bytes], int | None]:
        """Records as JSON from rollout number `start`, and where the next page starts. Large ones make it short."""
        rollouts = await self.states(job.id, range(start, start + limit + 1))
        records: list[bytes] = []
        size = 0
        for at in range(0, min(limit, len(rollouts)), _READ_AT_ONCE):
            for record in await self._records(job, rollouts[at : min(at + _READ_AT_ONCE, limit)], steps=steps):
                records.append(jsontext.dumps(record))
                size += len(records[-1])
                if size > _PAGE_BYTES:
                    break
            if size > _PAGE_BYTES:
                break
        return records, start + len(records) if len(rollouts) > len(records) else None

    async def rollout(self, job: StoredJob, number: int) -> JsonObject:
        return next(iter(await self._records(job, [await self._one(job, number)], steps=True)))

    async def attempts(self, job: StoredJob, number: int) -> list[JsonObject]:
        rollout = await self._one(job, number)
        tries = range(1, len(rollout.tries) + 1)
        steps = [name for index in tries for name in rollout.step_fields(index)]
        await self.fill(job.id, [rollout], lambda _: rollout.summary_fields() + steps)
        return [_attempt(rollout, index) for index in tries]

    async def artifact(self, job: StoredJob, number: int, name: str, *stages: Stage) -> bytes:
        rollout = await self._one(job, number)
        if name not in (kept := rollout.artifacts(*stages)):
            raise RollyardError(f"there is no artifact {name!r}; this rollout has {list(kept)}", ErrorCode.NOT_FOUND)
        await self.fill(job.id, [rollout], lambda _: [kept[name][0]])
        return rollout.data[kept[name][0]]

    async def _one(self, job: StoredJob, number: int) -> StoredRollout:
        for rollout in await self.states(job.id, [number]):
            return rollout
        raise RollyardError(f"job {job.name} has no rollout {number}", ErrorCode.NOT_FOUND)

    async def _records(self, job: StoredJob, rollouts: list[StoredRollout], *, steps: bool) -> Iterable[JsonObject]:
        def wanted(rollout: StoredRollout) -> list[str]:
            agent = rollout.tries_of("agent")
            return rollout.summary_fields() + (rollout.step_fields(agent[-1]) if steps and agent else [])

        await self.fill(job.id, rollouts, wanted)
        stop_message = b""
        if any(rollout.state.get("swept") for rollout in rollouts):
            stop_message = await self._link.call("HGET", keys.key(job.id, "job"), "stop_message") or b""
        return (_record(job, rollout, stop_message.decode(), steps=steps) for rollout in rollouts)


def _record(job: StoredJob, rollout: StoredRollout, stop_message: str, *, steps: bool) -> JsonObject:
    state, agent_tries = rollout.state["state"], rollout.tries_of("agent")
    agent = rollout.ending(agent_tries[-1]) if agent_tries else {}
    last = agent if rollout.state["stage"] == "agent" else rollout.ending(len(rollout.tries))
    error = None
    if state == "failed":
        error = {"kind": "infrastructure", "message": stop_message} if "swept" in rollout.state else last["error"]
    result = agent.get("result", {})
    verdict = last.get("result", {}) if state == "succeeded" else {}
    return {
        "id": keys.rollout_id(job.id, rollout.number),
        "job": job.name,
        "job_id": job.id,
        "task_id": rollout.labels["task_id"],
        "group_id": rollout.labels["group_id"],
        "sample": rollout.sample,
        "split": rollout.labels["split"],
        "state": state,
        "attempt": len(agent_tries),
        "stop_reason": agent.get("stop_reason"),
        "error": error,
        "input": jsontext.loads(rollout.row),
        "output": result.get("output"),
        "reward": float(rollout.state["reward"]) if "reward" in rollout.state else None,
        "metrics": result.get("metrics", {}) | verdict.get("metrics", {}),
        "artifacts": {name: size for name, (_, size) in rollout.artifacts("agent", "verifier").items()},
        "steps": rollout.steps(agent_tries[-1]) if steps and agent_tries else [],
    }


def _attempt(rollout: StoredRollout, index: int) -> JsonObject:
    attempt, ending = rollout.tries[index - 1], rollout.ending(index)
    return {
        "stage": attempt["stage"],
        "attempt": rollout.tries_of(attempt["stage"]).index(index) + 1,
        "started_at": moment(attempt["started"]),
        "ended_at": moment(attempt["ended"]) if "ended" in attempt else None,
        "exit_code": ending.get("exit_code"),
        "error": ending.get("error"),
        "result": ending.get("result"),
        "log": ending.get("log", ""),
        "steps": rollout.steps(index),
    }

"""Stored rollouts in the shape of `schemas.records`. Plain dicts: building models would cost more than reading."""

from datetime import UTC, datetime

from rollyard.common import jsontext
from rollyard.schemas.base import JsonObject
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.redis import keys
from rollyard.store.rollouts.stored import StoredRollout


def moment(milliseconds: float) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


def record(
    job: StoredJob, rollout: StoredRollout, stop_message: str, excluded: str | None, *, steps: bool
) -> JsonObject:
    state = rollout.state["state"]
    agent_tries = rollout.tries_of("agent")
    agent = rollout.ending(agent_tries[-1]) if agent_tries else {}
    last = agent if rollout.state["stage"] == "agent" else rollout.ending(len(rollout.tries))
    result = agent.get("result", {})
    verdict = last.get("result", {}) if state == "succeeded" else {}
    return {
        "id": keys.rollout_id(job.id, rollout.number),
        "job": job.name,
        "job_id": job.id,
        "namespace": job.namespace,
        "task_id": rollout.labels["task_id"],
        "group_id": rollout.labels["group_id"],
        "sample": rollout.sample,
        "split": rollout.labels["split"],
        "state": state,
        "attempt": len(agent_tries),
        "stop_reason": agent.get("stop_reason"),
        "truncated": bool(agent_tries) and rollout.tries[agent_tries[-1] - 1].get("truncated", False),
        "error": error_of(rollout, stop_message),
        "input": jsontext.loads(rollout.row),
        "output": result.get("output"),
        "reward": rollout.reward,
        "metrics": result.get("metrics", {}) | verdict.get("metrics", {}),
        "artifacts": {name: size for name, (_, size) in rollout.artifacts("agent", "verifier").items()},
        "policy_version": rollout.policy_version,
        "sequence": rollout.state.get("sequence"),
        "finished_at": moment(rollout.state["finished"]) if "finished" in rollout.state else None,
        "excluded": excluded,
        "steps": rollout.steps(agent_tries[-1]) if steps and agent_tries else [],
    }


def error_of(rollout: StoredRollout, stop_message: str) -> JsonObject | None:
    if rollout.state["state"] != "failed":
        return None
    if "swept" in rollout.state:
        return {"kind": "infrastructure", "message": stop_message}
    error: JsonObject = rollout.ending(len(rollout.tries))["error"]
    return error


def attempt_record(rollout: StoredRollout, index: int, *, steps: bool) -> JsonObject:
    attempt = rollout.tries[index - 1]
    ending = rollout.ending(index)
    return {
        "stage": attempt["stage"],
        "attempt": rollout.tries_of(attempt["stage"]).index(index) + 1,
        "started_at": moment(attempt["started"]),
        "ended_at": moment(attempt["ended"]) if "ended" in attempt else None,
        "exit_code": ending.get("exit_code"),
        "error": ending.get("error"),
        "result": ending.get("result"),
        "notes": ending.get("notes", []),
        "log": ending.get("log", ""),
        "steps": rollout.steps(index) if steps else [],
    }

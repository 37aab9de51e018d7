"""Stored rollouts in the shape of `schemas.records`. Plain dicts: building models would cost more than reading."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from rollyard.common import jsontext
from rollyard.common.deltas import CompactSteps
from rollyard.schemas.base import JsonObject
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.redis import keys
from rollyard.store.rollouts.stored import StoredRollout


class Record(NamedTuple):
    """A rollout or an attempt, with its steps apart."""

    text: bytes
    """JSON that ends with an empty `steps`."""
    steps: CompactSteps

    def expanded(self) -> Iterator[bytes]:
        """The parts of its JSON with the steps in place. Only one step is expanded at a time."""
        yield self.text.removesuffix(b"]}")
        for position, step in enumerate(self.steps.unpack()):
            if position > 0:
                yield b","
            yield step.as_json()
        yield b"]}"


def moment(milliseconds: float) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


def record(job: StoredJob, rollout: StoredRollout, stop_message: str, excluded: str | None) -> JsonObject:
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
        "verifier_output": verdict.get("output") if rollout.state["stage"] == "verifier" else None,
        "reward": rollout.reward,
        "metrics": result.get("metrics", {}) | verdict.get("metrics", {}),
        "artifacts": {name: size for name, (_, size) in rollout.artifacts("agent", "verifier").items()},
        "policy_version": rollout.policy_version,
        "sequence": rollout.state.get("sequence"),
        "finished_at": moment(rollout.state["finished"]) if "finished" in rollout.state else None,
        "excluded": excluded,
        "kept_from": rollout.state.get("kept_from"),
        "steps": [],
    }


def error_of(rollout: StoredRollout, stop_message: str) -> JsonObject | None:
    if rollout.state["state"] != "failed":
        return None
    if "swept" in rollout.state:
        return {"kind": "infrastructure", "message": rollout.state.get("stop_message", stop_message)}
    error: JsonObject = rollout.ending(len(rollout.tries))["error"]
    return error


def attempt_record(rollout: StoredRollout, index: int) -> JsonObject:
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
        "steps": [],
    }

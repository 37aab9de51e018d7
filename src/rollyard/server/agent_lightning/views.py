"""Stored rollouts in Agent Lightning's shapes. Pure."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from rollyard.common import jsontext
from rollyard.common.deltas import CompactSteps, PackedStep
from rollyard.dialects.wire import without
from rollyard.schemas.agent_lightning import ATTEMPT_ID, MODEL_REQUEST, REWARD
from rollyard.schemas.base import JsonObject
from rollyard.schemas.compact import opened
from rollyard.schemas.records import ModelCall
from rollyard.schemas.spec import JobSpec
from rollyard.server.agent_lightning.experts import experts_of_triplets
from rollyard.store.agent_lightning.rollouts import Named
from rollyard.store.rollouts.stored import StoredRollout

_AGENTS_OWN_FAILURES = ("agent", "timeout")


class Episode(NamedTuple):
    """A rollout with the steps of its last agent attempt."""

    rollout: StoredRollout
    error: JsonObject | None
    excluded: str | None
    has_verifier: bool

    @property
    def withheld(self) -> str | None:
        """Why none of it may be trained on. The trainer ignores a rollout's state, but skips one with no triplets."""
        if self.excluded is not None:
            return f"the rollout was excluded: {self.excluded}"
        if self.error and self.error["kind"] not in _AGENTS_OWN_FAILURES:
            return f"the rollout failed through no fault of the agent's: {self.error['kind']}"
        state = self.rollout.state["state"]
        return None if state in ("succeeded", "failed") else f"the rollout is {state}"


def rollout_view(
    spec: JobSpec, named: Named, rollout: StoredRollout, row: bytes, error: JsonObject | None
) -> JsonObject:
    state: str = rollout.state["state"]
    message = error["message"] if error else None
    if state == "cancelled":
        state, message = "failed", "the rollout was cancelled"
    elif state == "queued":
        # Its states never go back, so one that waits for a retry or for its verifier is still running.
        state = "running" if rollout.tries else "queuing"
    status = {
        "state": state,
        "k8s_job_name": None,
        "last_attempt_id": ATTEMPT_ID if rollout.tries else None,
        "error_message": message,
        "version": 1,
        "created_at": rollout.state["added"] / 1000,
        "updated_at": _updated_at(rollout),
    }
    return {
        "rollout_id": named.id,
        "input": jsontext.loads(row),
        "is_train": rollout.labels["split"] == "train",
        "config": {"timeout_seconds": spec.config.timeout_seconds, "local": None, "k8s": None},
        "metadata": {"batch_idx": None, "sample_idx_in_batch": None} | named.metadata,
        "status": status,
    }


def event_view(rollout_id: str, event: JsonObject) -> JsonObject:
    return event | {"rollout_id": rollout_id, "attempt_id": ATTEMPT_ID}


def episode_events(episode: Episode, *, triplets: bool, with_experts: bool) -> Iterator[JsonObject]:
    """One at a time, since each call holds its whole prompt. Steps have no times, so all get the rollout's."""
    timestamp = _updated_at(episode.rollout)
    for event_type, data in _types_and_data(episode, triplets=triplets, with_experts=with_experts):
        yield {"event_type": event_type, "timestamp": timestamp, "data": data}


def _updated_at(rollout: StoredRollout) -> float:
    started = rollout.tries[0]["started"] if rollout.tries else rollout.state["added"]
    return rollout.state.get("finished", started) / 1000


def _types_and_data(episode: Episode, *, triplets: bool, with_experts: bool) -> Iterator[tuple[str, JsonObject]]:
    stored = episode.rollout.steps(episode.rollout.last_agent_try)
    steps = list(stored.unpack())
    as_triplets = _triplet_positions(episode, steps) if triplets else set()
    has_experts = with_experts and any(steps[position].field("routed_experts") for position in as_triplets)
    experts = _experts(stored, as_triplets) if has_experts else iter(())
    last_reward = None
    for position, packed in enumerate(steps):
        kind = packed.field("kind")
        if kind == "model_call":
            if position in as_triplets:
                yield MODEL_REQUEST, _triplet(packed, next(experts, None))
            elif not triplets and packed.field("choice") == 0:
                yield MODEL_REQUEST, _model_request(packed.expand(), _why_untrainable(episode, packed))
        elif kind == "event":
            step = packed.expand()
            name = step["name"]
            data = step["data"] if isinstance(step["data"], dict) else {"value": step["data"]}
            if name == MODEL_REQUEST or (name == REWARD and (episode.has_verifier or episode.withheld)):
                name = f"ignored_{name}"
            if name == REWARD:
                last_reward = data.get("value")
            yield name, data
        else:
            yield kind, without(packed.expand(), "kind")
    if (reward := episode.rollout.reward) is not None and reward != last_reward:
        yield REWARD, {"value": reward, "source": "verifier" if episode.has_verifier else "agent"}


def _why_untrainable(episode: Episode, call: PackedStep) -> str | None:
    if not call.field("trainable"):
        return str(call.field("untrainable_reason"))
    if call.field("image_digests") and call.field("dialect") != "chat":
        return "the trainer finds a prompt's images only in a chat completion's request"
    return episode.withheld


def _triplet_positions(episode: Episode, steps: list[PackedStep]) -> set[int]:
    """The last first choice for each prompt. The trainer pairs images with triplets by the same rule."""
    last: dict[bytes, int] = {}
    for position, step in enumerate(steps):
        if step.field("kind") == "model_call" and step.field("choice") == 0 and not _why_untrainable(episode, step):
            last[hashlib.blake2b(jsontext.dumps(step.field("prompt_token_ids"))).digest()] = position
    return set(last.values())


def _experts(stored: CompactSteps, triplets: set[int]) -> Iterator[str | None]:
    calls = {position: step for position, step in enumerate(opened(stored)) if isinstance(step, ModelCall)}
    return experts_of_triplets(calls, sorted(triplets))


def _triplet(call: PackedStep, routed_experts: str | None) -> JsonObject:
    return {
        "prompt_token_ids": call.field("prompt_token_ids"),
        "response_token_ids": call.field("completion_token_ids"),
        "response_log_probs": call.field("logprobs"),
        "server": {"model": call.field("model"), "version": call.field("policy_version")},
        "http_status": call.field("status"),
        "status": "ok",
        "routed_experts": routed_experts,
    }


def _model_request(call: JsonObject, untrainable_reason: str | None) -> JsonObject:
    """Only a call that may be trained on has token ids, since the trainer takes any that has them for a triplet."""
    response = without(call["response"], "prompt_token_ids")
    choices = [without(choice, "prompt_token_ids", "token_ids") for choice in response.get("choices") or [{}]]
    if not untrainable_reason:
        response["prompt_token_ids"] = call["prompt_token_ids"]
        choices[0]["token_ids"] = call["completion_token_ids"]
    return {
        "model": call["model"],
        "model_version": call["policy_version"],
        "request": call["request"] | call["sampling"],
        "response": response | {"choices": choices},
        "server": {"model": call["model"], "version": call["policy_version"]},
        "latency_ms": call["seconds"] and call["seconds"] * 1000,
        "http_status": call["status"],
        "status": "ok" if call["status"] == 200 else "error",
        "usage": response.get("usage"),
        "finish_reason": choices[0].get("finish_reason"),
        "untrainable_reason": untrainable_reason,
        "auxiliary": call["auxiliary"],
    }

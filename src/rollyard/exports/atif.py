"""The Agent Trajectory Interchange Format, 1.7: one trajectory a line, or in the folders of Tunix's file store."""

import mimetypes
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from rollyard.common import jsontext
from rollyard.dialects.images import image_url
from rollyard.dialects.turns import RAW_ARGUMENTS
from rollyard.dialects.wire import pick, without
from rollyard.exports.conversations import Conversation, Message, as_text, to_conversations
from rollyard.exports.prompts import repeated_prompts
from rollyard.exports.tally import Tally
from rollyard.exports.written import Written
from rollyard.schemas.base import JsonObject
from rollyard.schemas.compact import numbers_of
from rollyard.schemas.deferred import peek
from rollyard.schemas.records import EnvStep, Event, ModelCall, Rollout
from rollyard.sequences.images import digests_of, urls_of

_EXTRA = {
    "task_id",
    "group_id",
    "sample",
    "split",
    "stop_reason",
    "truncated",
    "output",
    "verifier_output",
    "reward",
    "metrics",
    "policy_version",
}
_CALL_EXTRA = ("policy_version", "truncated", "logprobs_kind", "trainable", "untrainable_reason")
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_SOURCES = {"assistant": "agent", "system": "system", "developer": "system"}


def write_atif(rollouts: Iterable[Rollout], file: IO[bytes], *, compact: bool = False) -> Written:
    tally = Tally()
    count = 0
    for trajectory in _trajectories(rollouts, tally, compact):
        others = jsontext.dumps(without(trajectory, "steps"))
        file.writelines(jsontext.with_list(others, "steps", map(jsontext.dumps, trajectory["steps"])))
        file.write(b"\n")
        count += 1
    return tally.written(count)


def write_tunix(rollouts: Iterable[Rollout], folder: Path, *, compact: bool = False) -> Written:
    tally = Tally()
    count = 0
    for trajectory in _trajectories(rollouts, tally, compact):
        home = folder / f"traj_{trajectory['trajectory_id']}"
        home.mkdir()
        (home / "metadata.json").write_bytes(jsontext.dumps(without(trajectory, "steps")))
        for step in trajectory["steps"]:
            (home / f"step_{step['step_id']:06d}.json").write_bytes(jsontext.dumps(step))
        count += 1
    return tally.written(count)


def _trajectories(rollouts: Iterable[Rollout], tally: Tally, compact: bool) -> Iterator[JsonObject]:
    """A trajectory is one linear history, so a rollout has one for each conversation. Its steps are an iterator."""
    for rollout in tally.fit(rollouts):
        conversations, problems = to_conversations(rollout)
        calls = [call for conversation in conversations for _, call in conversation.messages if call]
        for problem in problems:
            tally.leave_out_call(rollout, problem)
        for call in calls:
            if not _is_trainable(call):
                tally.leave_out_call(rollout, _untrainable_reason(call))
        others = [step for step in rollout.steps if not isinstance(step, ModelCall)]
        if not conversations and not others:
            tally.leave_out("nothing_trainable")
            continue
        tally.keep(rollout)
        if not conversations:
            yield _trajectory(rollout, 0, [_other_step(step) for step in others], [])
        for index, conversation in enumerate(conversations):
            trajectory = _trajectory(rollout, index, _steps(conversation, compact), conversation.tools)
            if others and index == 0:
                # As steps they would say a second time what the model did and saw.
                trajectory["extra"]["other_steps"] = [step.model_dump() for step in others]
            yield trajectory


def _trajectory(rollout: Rollout, index: int, steps: Iterable[JsonObject], tools: list[JsonObject]) -> JsonObject:
    agent: JsonObject = {"name": rollout.job, "version": rollout.job_id}
    if tools:
        agent["tool_definitions"] = tools
    return {
        "schema_version": "ATIF-v1.7",
        "session_id": rollout.id,
        # Tunix finds no folder whose name has any other character.
        "trajectory_id": re.sub(r"[^A-Za-z0-9-]", "_", f"{rollout.id}_{index}"),
        "agent": agent,
        "steps": ({"step_id": number} | step for number, step in enumerate(steps, 1)),
        "extra": rollout.model_dump(include=_EXTRA),
    }


def _steps(conversation: Conversation, compact: bool) -> Iterator[JsonObject]:
    repeated = repeated_prompts(conversation, _is_trainable) if compact else set()
    step: JsonObject = {}
    for position, message in enumerate(conversation.messages):
        call_id = message.chat.get("tool_call_id")
        if any(call["tool_call_id"] == call_id for call in step.get("tool_calls", ())):
            result = {"source_call_id": call_id, "content": _content(message)}
            step.setdefault("observation", {"results": []})["results"].append(result)
            continue
        if step:
            yield step
        step = _step(message, with_prompt=position not in repeated)
    yield step


def _step(message: Message, *, with_prompt: bool) -> JsonObject:
    chat, call = message
    step: JsonObject = {"source": _SOURCES.get(chat["role"], "user"), "message": _content(message)}
    if step["source"] != "agent":
        return step
    step |= pick(chat, ["reasoning_content"])
    if "tool_calls" in chat:
        step["tool_calls"] = [_tool_call(tool_call["id"], **tool_call["function"]) for tool_call in chat["tool_calls"]]
    if call is None:
        return step | {"is_copied_context": True}
    step["llm_call_count"] = 1
    # Not by `model_dump`, which would expand the whole call.
    step["extra"] = {name: getattr(call, name) for name in _CALL_EXTRA}
    step["extra"]["policy_versions"] = [span.model_dump() for span in call.policy_versions]
    if isinstance(model := peek(call, "response").get("model"), str):
        step["model_name"] = model
    if not _is_trainable(call):
        step["extra"] |= {"trainable": False, "untrainable_reason": _untrainable_reason(call)}
    else:
        metrics = {"prompt_token_ids": peek(call, "prompt_token_ids")} if with_prompt else {}
        metrics |= {name: peek(call, name) for name in ("completion_token_ids", "logprobs")}
        step["metrics"] = metrics | {
            "prompt_tokens": len(numbers_of(call, "prompt_token_ids") or ()),
            "completion_tokens": len(metrics["completion_token_ids"] or ()),
        }
    return step


def _content(message: Message) -> str | list[JsonObject]:
    if not message.has_images:
        return as_text(message.chat["content"])
    return [_part(part) for part in message.chat["content"]]


def _part(part: object) -> JsonObject:
    url = image_url(part)
    if url and (media_type := _media_type(url)):
        return {"type": "image", "source": {"media_type": media_type, "path": url}}
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
    return {"type": "text", "text": as_text(part)}


def _media_type(url: str) -> str | None:
    """None unless it is one that ATIF takes."""
    media_type, _ = mimetypes.guess_type(url)
    return media_type if media_type in _IMAGE_TYPES else None


def _is_trainable(call: ModelCall) -> bool:
    """In this format: its token ids must not be written without the images that they stand for."""
    if not call.trainable:
        return False
    return not digests_of(call) or all(_media_type(url) for url in urls_of(call))


def _untrainable_reason(call: ModelCall) -> str | None:
    if call.trainable:
        return "its prompt has an image that ATIF cannot carry, as its URL does not name JPEG, PNG, GIF or WebP"
    return call.untrainable_reason


def _tool_call(call_id: str, name: str, arguments: object) -> JsonObject:
    given = arguments if isinstance(arguments, dict) else {RAW_ARGUMENTS: arguments}
    return {"tool_call_id": call_id, "function_name": name, "arguments": given}


def _other_step(step: EnvStep | Event) -> JsonObject:
    if isinstance(step, Event):
        return {"source": "system", "message": step.name, "extra": step.model_dump()}
    return {
        "source": "agent",
        "message": as_text(step.action),
        "llm_call_count": 0,
        "observation": {"results": [{"content": as_text(step.next_observation)}]},
        "extra": step.model_dump(),
    }

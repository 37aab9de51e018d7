"""The Agent Trajectory Interchange Format, 1.7: one trajectory a line, or in the folders of Tunix's file store."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from rollyard.common import jsontext
from rollyard.dialects.messages_request import RAW_ARGUMENTS
from rollyard.dialects.wire import pick, without
from rollyard.exports.conversations import Conversation, Message, as_text, to_conversations
from rollyard.exports.tally import Tally
from rollyard.exports.written import Written
from rollyard.schemas.base import JsonObject
from rollyard.schemas.records import EnvStep, Event, ModelCall, Rollout

_EXTRA = {"task_id", "group_id", "sample", "split", "stop_reason", "output", "reward", "metrics", "policy_version"}
_SOURCES = {"assistant": "agent", "system": "system", "developer": "system"}


def write_atif(rollouts: Iterable[Rollout], file: IO[bytes]) -> Written:
    tally = Tally()
    count = 0
    for trajectory in _trajectories(rollouts, tally):
        file.write(jsontext.dumps(trajectory) + b"\n")
        count += 1
    return tally.written(count)


def write_tunix(rollouts: Iterable[Rollout], folder: Path) -> Written:
    tally = Tally()
    count = 0
    for trajectory in _trajectories(rollouts, tally):
        home = folder / f"traj_{trajectory['trajectory_id']}"
        home.mkdir()
        (home / "metadata.json").write_bytes(jsontext.dumps(without(trajectory, "steps")))
        for step in trajectory["steps"]:
            (home / f"step_{step['step_id']:06d}.json").write_bytes(jsontext.dumps(step))
        count += 1
    return tally.written(count)


def _trajectories(rollouts: Iterable[Rollout], tally: Tally) -> Iterator[JsonObject]:
    """A trajectory is one linear history, so a rollout has one for each of its conversations."""
    for rollout in tally.fit(rollouts):
        conversations, problems = to_conversations(rollout)
        calls = [call for conversation in conversations for _, call in conversation.messages if call]
        for problem in [*problems, *(call.untrainable_reason for call in calls if not call.trainable)]:
            tally.leave_out_call(rollout, problem)
        others = [step for step in rollout.steps if not isinstance(step, ModelCall)]
        if not conversations and not others:
            tally.leave_out("nothing_trainable")
            continue
        tally.keep(rollout)
        if not conversations:
            yield _trajectory(rollout, 0, [_other_step(step) for step in others], [])
        for index, conversation in enumerate(conversations):
            trajectory = _trajectory(rollout, index, _steps(conversation), conversation.tools)
            if others and index == 0:
                # As steps they would say a second time what the model did and saw.
                trajectory["extra"]["other_steps"] = [step.model_dump() for step in others]
            yield trajectory


def _trajectory(rollout: Rollout, index: int, steps: list[JsonObject], tools: list[JsonObject]) -> JsonObject:
    agent: JsonObject = {"name": rollout.job, "version": rollout.job_id}
    if tools:
        agent["tool_definitions"] = tools
    return {
        "schema_version": "ATIF-v1.7",
        "session_id": rollout.id,
        # Tunix finds no folder whose name has any other character.
        "trajectory_id": re.sub(r"[^A-Za-z0-9-]", "_", f"{rollout.id}_{index}"),
        "agent": agent,
        "steps": [{"step_id": number} | step for number, step in enumerate(steps, 1)],
        "extra": rollout.model_dump(include=_EXTRA),
    }


def _steps(conversation: Conversation) -> list[JsonObject]:
    steps: list[JsonObject] = []
    for message in conversation.messages:
        call_id = message.chat.get("tool_call_id")
        if steps and any(call["tool_call_id"] == call_id for call in steps[-1].get("tool_calls", ())):
            result = {"source_call_id": call_id, "content": as_text(message.chat["content"])}
            steps[-1].setdefault("observation", {"results": []})["results"].append(result)
        else:
            steps.append(_step(message))
    return steps


def _step(message: Message) -> JsonObject:
    chat, call = message
    step: JsonObject = {"source": _SOURCES.get(chat["role"], "user"), "message": as_text(chat["content"])}
    if step["source"] != "agent":
        return step
    step |= pick(chat, ["reasoning_content"])
    if "tool_calls" in chat:
        step["tool_calls"] = [_tool_call(tool_call["id"], **tool_call["function"]) for tool_call in chat["tool_calls"]]
    if call is None:
        return step | {"is_copied_context": True}
    step["llm_call_count"] = 1
    step["extra"] = call.model_dump(include={"policy_version", "trainable", "untrainable_reason"})
    if isinstance(model := call.response.get("model"), str):
        step["model_name"] = model
    if call.trainable:
        step["metrics"] = call.model_dump(include={"prompt_token_ids", "completion_token_ids", "logprobs"}) | {
            "prompt_tokens": len(call.prompt_token_ids or ()),
            "completion_tokens": len(call.completion_token_ids or ()),
        }
    return step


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

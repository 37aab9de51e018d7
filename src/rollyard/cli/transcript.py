"""A rollout and its attempts, for a person to read."""

import json
from collections.abc import Iterator
from textwrap import indent
from typing import Any

from rollyard.cli.output import say, say_table
from rollyard.cli.summary import cause, cut, reward_text
from rollyard.exports.conversations import Message, as_text, to_conversations
from rollyard.schemas.records import AttemptRecord, ModelCall, Rollout


def say_rollout(rollout: Rollout, attempts: list[AttemptRecord]) -> None:
    rows = [
        ("Rollout", rollout.id),
        ("Job", f"{rollout.job} in namespace {rollout.namespace}" if rollout.namespace else rollout.job),
        ("Task", f"{rollout.task_id}, sample {rollout.sample}, {rollout.split}"),
        ("State", rollout.state),
        ("Reward", reward_text(rollout.reward)),
        ("Input", _brief(rollout.input)),
        ("Output", _brief(rollout.output)),
    ]
    extras = {"Metrics": rollout.metrics, "Artifacts": rollout.artifacts, "Excluded": rollout.excluded}
    rows += [(name, _brief(value)) for name, value in extras.items() if value]
    for attempt in attempts:
        rows.append((_title(attempt).capitalize(), _outcome(attempt)))
        rows += [("", note) for note in attempt.notes]
    say_table(rows)

    conversations, problems = to_conversations(rollout)
    for number, conversation in enumerate(conversations, 1):
        if len(conversations) > 1:
            say(f"\nConversation {number} of {len(conversations)}")
        for message in conversation.messages:
            # Indented, so that a message cannot pass for the heading of another.
            say(f"\n{_heading(message)}\n" + indent("\n".join(_lines(message)), "  "))
    others: list[tuple[str, ...]] = [
        (f"Step {number}", step.kind, _brief(step.model_dump(exclude={"kind"}, exclude_defaults=True)))
        for number, step in enumerate(rollout.steps, 1)
        if not isinstance(step, ModelCall)
    ]
    others += [("Not shown", "model_call", problem) for problem in problems]
    if others:
        say()
        say_table(others)
    if rollout.error:
        say(f"\nError ({rollout.error.kind}): {rollout.error.message.rstrip()}")


def say_logs(rollout_id: str, attempts: list[AttemptRecord]) -> None:
    if not attempts:
        say(f"== {rollout_id} has had no attempt")
    for attempt in attempts:
        say(f"== {rollout_id}, {_title(attempt)}: {_outcome(attempt)}")
        say(attempt.log.rstrip() or ("(no output)" if attempt.ended_at else "(its log comes when it ends)"))


def _title(attempt: AttemptRecord) -> str:
    return f"{attempt.stage} attempt {attempt.attempt}"


def _outcome(attempt: AttemptRecord) -> str:
    if attempt.error:
        return cause(attempt.error)
    return "ended" if attempt.ended_at else "running"


def _heading(message: Message) -> str:
    role = " ".join(str(message.chat["role"]).split())
    if not (call := message.call):
        return f"[{role}]"
    if not call.trainable:
        return f"[{role}] not trainable: {call.untrainable_reason}"
    tokens = f"{len(call.prompt_token_ids or ())} + {len(call.completion_token_ids or ())} tokens"
    return f"[{role}] {tokens}, policy version {call.policy_version}"


def _lines(message: Message) -> Iterator[str]:
    if reasoning := message.chat.get("reasoning_content"):
        yield f"(reasoning) {reasoning}"
    content = message.chat["content"]
    if isinstance(content, list):
        yield from map(_part_text, content)
    elif content:
        yield _part_text(content)
    for call in message.chat.get("tool_calls", ()):
        yield f"(calls) {call['function']['name']} {as_text(call['function']['arguments'])}"


def _part_text(part: Any) -> str:
    if not isinstance(part, dict):
        return as_text(part)
    return as_text(part["text"]) if "text" in part else f"({part.get('type')})"


def _brief(value: Any) -> str:
    return cut(json.dumps(value, ensure_ascii=False))

"""A rollout and its attempts, for a person to read."""

import json
from collections import Counter
from collections.abc import Iterator
from textwrap import indent
from typing import Any

from rollyard.cli.output import say, say_table
from rollyard.cli.summary import cause, cut, reward_text
from rollyard.exports.conversations import Message, as_text, to_conversations
from rollyard.schemas.compact import numbers_of
from rollyard.schemas.records import AttemptRecord, ModelCall, Rollout
from rollyard.sequences import TokenSequence, to_sequences
from rollyard.sequences.breaks import explain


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
    if rollout.verifier_output is not None:
        rows.append(("Verifier output", _brief(rollout.verifier_output)))
    extras = {"Metrics": rollout.metrics, "Artifacts": rollout.artifacts, "Excluded": rollout.excluded}
    extras["Kept from"] = rollout.kept_from
    rows += [(name, _brief(value)) for name, value in extras.items() if value]
    if rollout.truncated:
        rows.append(("Truncated", "a length limit cut a reply"))
    sequences = to_sequences(rollout)
    if sequences:
        rows.append(("Sequences", _sequences_text(sequences)))
    dropped = {name for step in rollout.steps if isinstance(step, ModelCall) for name in step.dropped_fields}
    if dropped:
        rows.append(("Fields dropped", cut(" ".join(", ".join(sorted(dropped)).split()))))
    for attempt in attempts:
        rows.append((_title(attempt).capitalize(), _outcome(attempt)))
        rows += [("", note) for note in attempt.notes]
    say_table(rows)

    breaks = {
        id(rollout.steps[sequence.calls[0].step]): _break_text(number, sequence.break_cause)
        for number, sequence in enumerate(sequences, 1)
        if sequence.break_cause
    }
    conversations, problems = to_conversations(rollout, with_auxiliary=True)
    for number, conversation in enumerate(conversations, 1):
        if len(conversations) > 1 or conversation.auxiliary:
            partner = f", with the auxiliary model {conversation.auxiliary}" if conversation.auxiliary else ""
            say(f"\nConversation {number} of {len(conversations)}{partner}")
        for message in conversation.messages:
            if id(message.call) in breaks:
                say(f"\n{breaks[id(message.call)]}")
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


def _sequences_text(sequences: list[TokenSequence]) -> str:
    causes = Counter(sequence.break_cause for sequence in sequences if sequence.break_cause)
    if not causes:
        return "1, with no break"
    counts = ", ".join(f"{count:,} x {cause}" for cause, count in causes.most_common())
    return f"{len(sequences):,}, with breaks: {counts}"


def _break_text(number: int, cause: str) -> str:
    what, cure = explain(cause)
    return f"Break ({cause}): {what}. The next reply begins sequence {number}.\n{cure}"


def _heading(message: Message) -> str:
    role = " ".join(str(message.chat["role"]).split())
    if not (call := message.call):
        return f"[{role}]"
    was_cut = "cut by a length limit, " if call.truncated else ""
    if not call.trainable:
        return f"[{role}] {was_cut}not trainable: {call.untrainable_reason}"
    prompt = numbers_of(call, "prompt_token_ids") or ()
    tokens = f"{len(prompt)} + {len(call.completion_token_ids or ())} tokens"
    versions = " then ".join(str(span.version) for span in call.policy_versions) or call.policy_version
    return f"[{role}] {was_cut}{tokens}, policy version {versions}"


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

"""A lance-context store: one message a row. It has a flag for what not to train on, so every rollout is written."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from rollyard.common import jsontext
from rollyard.dialects.wire import without
from rollyard.exports.batches import batches
from rollyard.exports.conversations import Message, as_text, to_conversations
from rollyard.exports.prompts import repeated_prompts
from rollyard.exports.tally import Tally
from rollyard.exports.written import Written
from rollyard.schemas.base import JsonObject
from rollyard.schemas.compact import numbers_of
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import ModelCall, Rollout
from rollyard.sequences import unfit
from rollyard.sequences.images import digests_of

_GRADE = {
    "job",
    "namespace",
    "task_id",
    "sample",
    "split",
    "state",
    "stop_reason",
    "truncated",
    "error",
    "output",
    "verifier_output",
    "metrics",
}
_MAX_TOKEN_ID = 2**31 - 1
_TOKEN_BYTES = 300


def write_lance(rollouts: Iterable[Rollout], folder: Path, *, compact: bool = False) -> Written:
    try:
        from lance_context import RolloutStore
    except ImportError as error:
        raise RollyardError(
            f"the lance format needs the `lance` extra ({error}); run `pip install '.[lance]'` in Rollyard's checkout"
        ) from None

    tally = Tally("flagged as not for training")
    count = 0
    rows = (row for rollout in rollouts for row in _rows(rollout, tally, compact))
    try:
        store = RolloutStore.open(str(folder))
        for batch in batches(rows, _bytes_in_memory):
            store.add(batch)
            store.flush()
            count += len(batch)
    except RuntimeError as error:
        raise RollyardError(f"lance-context could not write the store: {error}") from None
    return tally.written(count)


def _bytes_in_memory(row: JsonObject) -> int:
    """The library holds several copies of a batch at once, and each token id is a Python object besides."""
    return 4 * len(jsontext.dumps(row)) + _TOKEN_BYTES * len(row.get("input_tokens", ()))


def _rows(rollout: Rollout, tally: Tally, compact: bool) -> Iterator[JsonObject]:
    conversations, problems = to_conversations(rollout)
    rows = []
    for index, conversation in enumerate(conversations):
        repeated = repeated_prompts(conversation, lambda call: "output_tokens" in _tokens(call)) if compact else set()
        for position, message in enumerate(conversation.messages):
            row = _message_row(message, index, conversation.tools if position == 0 else [])
            if message.call:
                row |= _tokens(message.call, with_prompt=position not in repeated)
            rows.append(row)
    rows += (
        {"role": step.kind} | _content(step.model_dump()) for step in rollout.steps if not isinstance(step, ModelCall)
    )
    rows.append({"role": "grade"} | _content(rollout.model_dump(include=_GRADE)))

    shared = {"rollout_id": rollout.id, "problem_id": rollout.group_id, "reward": rollout.reward}
    flag: JsonObject = {}
    if cause := unfit(rollout):
        tally.leave_out(cause)
        flag = {"include_in_training": False, "exclude_reason": rollout.excluded or cause}
    else:
        for problem in problems + [row["exclude_reason"] for row in rows if "exclude_reason" in row]:
            tally.leave_out_call(rollout, problem)
        if any("output_tokens" in row for row in rows):
            tally.keep(rollout)
        else:
            tally.leave_out("nothing_trainable")
    for order, row in enumerate(rows):
        place = {"id": f"{rollout.id}/{order}", "sequence_order": order}
        row["metadata"] = row.get("metadata", {}) | {"split": rollout.split}
        # A prompt is expanded only now, so that a rollout's are never all in memory.
        prompt = {"input_tokens": list(row["input_tokens"][:])} if "input_tokens" in row else {}
        yield shared | place | {"include_in_training": "output_tokens" in row} | row | prompt | flag


def _message_row(message: Message, conversation_index: int, tools: list[JsonObject]) -> JsonObject:
    chat, call = message
    metadata = without(chat, "role", "content") | {"conversation_index": conversation_index}
    if tools:
        metadata["tools"] = tools
    row = {"role": chat["role"], "metadata": metadata} | _content(chat["content"])
    if call is None:
        return row
    metadata["truncated"] = call.truncated
    if call.policy_versions:
        metadata["policy_versions"] = [span.model_dump() for span in call.policy_versions]
    if call.policy_version is not None:
        row["policy_version"] = str(call.policy_version)
    return row


def _tokens(call: ModelCall, *, with_prompt: bool = True) -> JsonObject:
    """The columns of a call's tokens, or why it has none."""
    if not call.trainable:
        return {"exclude_reason": call.untrainable_reason}
    if digests_of(call):
        return {"exclude_reason": "its prompt has images, which lance-context's token columns cannot carry"}
    prompt = numbers_of(call, "prompt_token_ids") or []
    completion = call.completion_token_ids or []
    token_ids = [*prompt[:], *completion] if with_prompt else completion
    if min(token_ids, default=0) < 0 or max(token_ids, default=0) > _MAX_TOKEN_ID:
        return {"exclude_reason": "a token id is outside the range that lance-context stores"}
    columns = {
        "num_input_tokens": len(prompt),
        "output_tokens": completion,
        "num_output_tokens": len(completion),
        "output_logprobs": call.logprobs,
        "loss_mask": [1] * len(completion),
    }
    return columns | {"input_tokens": prompt} if with_prompt else columns


def _content(value: object) -> JsonObject:
    return {"content": as_text(value), "content_type": "text/plain" if isinstance(value, str) else "application/json"}

"""What is built from stored steps equals what is built from whole ones, and reads each repeated part once."""

import io
import json
from random import Random

import pyarrow.parquet as pq
import pytest

from rollyard import RolloutGroup, exports, to_sequences
from rollyard.cli.transcript import say_rollout
from rollyard.common import deltas
from rollyard.dialects import DIALECTS
from rollyard.dialects.dropped import Dropped
from rollyard.dialects.recorded import chat_request
from rollyard.training import TokenPipeline
from tests.support.columns import to_record, with_repeats
from tests.support.compact import as_stored, episode
from tests.support.conversations import conversation, rollout_of

ITEMS = {
    "chat": [{"role": role, "content": "c"} for role in ("system", "user", "assistant")],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "u", "cache_control": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}, {"type": "text", "text": "t"}]},
        {"role": "assistant", "content": "a"},
        {"role": "system", "content": [{"type": "tool_reference", "tool_name": "f"}]},
    ],
    "responses": [
        {"role": "developer", "content": "d"},
        {"type": "additional_tools", "tools": [{"type": "custom", "name": "f"}]},
        {"type": "reasoning", "encrypted_content": "x"},
        {"type": "web_search_call"},
        {"role": "user", "content": "u"},
        {"role": "assistant", "content": "a"},
        {"type": "reasoning", "summary": [{"text": "r"}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "o"},
    ],
    "gemini": [
        {"parts": [{"text": "u"}]},
        {"role": "model", "parts": [{"text": "r", "thought": True}]},
        {"role": "model", "parts": [{"functionCall": {"id": id_, "name": "f"}} for id_ in "12"]},
        {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {}}}]},
    ],
}


def exported(format_name, rollout):
    exports.FORMATS[format_name]([rollout], file := io.BytesIO())
    return file.getvalue()


def branching(seed):
    """Each token becomes 32 or 50, so that prompts part within blocks of ids and at their ends."""

    def widened(values):
        return [value for value in values for _ in range(50 if seed % 2 else 32)]

    calls = [call for together in conversation(Random(seed), 20) for call in together]
    wide = [call._replace(**{name: widened(getattr(call, name)) for name in call._fields[:3]}) for call in calls]
    rollout = rollout_of(wide)
    for step, call in zip(rollout.steps, calls, strict=True):
        messages = [{"role": "user", "content": str(token)} for token in call.prompt]
        step.request = {"messages": messages, "system": "".join("\u20ac" * 100 + str(token) for token in call.prompt)}
        step.response = {"choices": [{"message": {"content": "a"}, "prompt_token_ids": step.prompt_token_ids}]}
    return rollout


@pytest.mark.parametrize("seed", range(6))
def test_branching_calls_give_the_same_from_either_form(seed):
    whole = branching(seed)
    stored = as_stored(whole)
    assert to_sequences(stored) == to_sequences(whole)
    for format_name in ("jsonl", "sft", "atif"):
        assert exported(format_name, stored) == exported(format_name, whole)
    assert exported("jsonl", stored) == whole.model_dump_json().encode() + b"\n"
    [row] = pq.read_table(io.BytesIO(exported("parquet-compact", stored))).to_pylist()
    assert {step["prompt_token_ids"] for step in row["steps"]} == {None}
    assert to_record(with_repeats(row)) == whole.model_dump(mode="json")


def chatty(seed):
    """One conversation, whose tokens branch and break."""
    rollout = branching(seed)
    reply = {"role": "assistant", "content": "a"}
    for turn, step in enumerate(rollout.steps):
        step.request = {
            "messages": [{"role": "user", "content": "u"}, reply] * turn + [{"role": "user", "content": "u"}]
        }
    return as_stored(rollout)


def restored(calls, ids, count):
    """Each call's prompt, by the rule that the manual gives."""
    prompts, written = [], None
    for call in reversed(calls):
        written = call.get(ids) or written
        prompts.insert(0, written[: call[count]])
    return prompts


@pytest.mark.parametrize("seed", range(3))
def test_compact_atif_leaves_out_only_prompts_that_the_next_one_begins_with(seed):
    def calls(format_name):
        steps = json.loads(exported(format_name, chatty(seed)))["steps"]
        return [step["metrics"] for step in steps if "metrics" in step]

    whole, compact = calls("atif"), calls("atif-compact")
    assert 1 < len([call for call in compact if "prompt_token_ids" in call]) < len(whole)
    prompts = restored(compact, "prompt_token_ids", "prompt_tokens")
    assert [call | {"prompt_token_ids": ids} for call, ids in zip(compact, prompts, strict=True)] == whole


@pytest.mark.heavy
def test_compact_lance_leaves_out_only_prompts_that_the_next_one_begins_with(tmp_path):
    import lance_context

    def calls(format_name):
        exports.export([rollout], tmp_path / format_name, exports.FORMATS[format_name])
        rows = lance_context.RolloutStore.open(str(tmp_path / format_name)).get_trajectory(rollout.id)
        return [row for row in rows if row["include_in_training"]]

    rollout = chatty(0)
    whole, compact = calls("lance"), calls("lance-compact")
    assert 1 < len([row for row in compact if "input_tokens" in row]) < len(whole)
    assert restored(compact, "input_tokens", "num_input_tokens") == [row["input_tokens"] for row in whole]
    assert [row["output_tokens"] for row in compact] == [row["output_tokens"] for row in whole]


@pytest.mark.parametrize("dialect", ITEMS)
def test_a_request_translates_the_same_a_part_at_a_time(dialect):
    chance, histories, steps = Random(0), [[]], []
    for _ in range(150):
        earlier = chance.choice(histories[-4:])
        histories.append(earlier[: len(earlier) - chance.randrange(2)] + chance.choices(ITEMS[dialect], k=2))
        if dialect == "responses":
            request = {"input": histories[-1], "instructions": chance.choice(["", "s"])}
        elif dialect == "gemini":
            request = {"contents": histories[-1], "system_instruction": chance.choice([None, {"parts": {"text": "s"}}])}
        else:
            request = {"messages": histories[-1], "system": chance.choice(["", "s"])}
        if dialect == "messages":
            request["tools"] = [{"name": chance.choice("ffg"), "input_schema": {}, "defer_loading": True}]
        steps.append({"kind": "model_call", "dialect": dialect, "request": request, "response": {}, "trainable": False})
    calls = as_stored(rollout_of([], steps=steps)).steps
    # Some are skipped, as calls that failed are.
    for index in sorted(chance.sample(range(150), 120)):
        assert chat_request(calls[index]) == DIALECTS[dialect].to_upstream(steps[index]["request"], Dropped())


@pytest.mark.parametrize(
    "read",
    [
        lambda rollout: TokenPipeline()([RolloutGroup(group_id="g", task_id="t", split="train", rollouts=[rollout])]),
        lambda rollout: say_rollout(rollout, []),
        lambda rollout: exported("sequences", rollout),
        lambda rollout: exported("sft", rollout),
        lambda rollout: exported("parquet-compact", rollout),
        lambda rollout: exported("atif-compact", rollout),
    ],
)
def test_twice_the_turns_expand_twice_the_bytes(read, monkeypatch):
    def counting(form, pieces):
        expanded[-1] += sum(map(len, pieces))
        return join(form, pieces)

    def counting_numbers(numbers, part):
        found = slice_of(numbers, part)
        expanded[-1] += len(found) * found.itemsize
        return found

    join, slice_of, expanded = deltas._join, deltas.Numbers.__getitem__, []
    monkeypatch.setattr(deltas.Numbers, "__getitem__", counting_numbers)
    monkeypatch.setattr(deltas, "_join", counting)
    for turns in (20, 40):
        expanded.append(0)
        read(as_stored(rollout_of([], steps=list(episode(turns)))))
    assert 0 < expanded[1] < 2.1 * expanded[0]

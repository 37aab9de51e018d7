"""Steps in their stored form, and long episodes."""

import random

from rollyard.common import deltas
from rollyard.schemas.compact import attach


def entries_of(steps):
    entries, known = [], b""
    for step in steps:
        entry, hashes = deltas.encode([step], known)
        entries.append(entry)
        known += hashes
    return entries


def as_stored(rollout):
    """The same rollout, as a client would give it."""
    entries = entries_of(step.model_dump(mode="json") for step in rollout.steps)
    return with_entries(rollout, entries)


def with_entries(rollout, entries):
    stored = rollout.model_copy()
    attach(stored, deltas.CompactSteps(entries, {}))
    return stored


def episode(turns, characters=1000):
    """The fields of each call of an agent that only appends."""
    chance, messages, ids = random.Random(0), [], []
    for _ in range(turns):
        messages = [*messages, {"role": "user", "content": chance.randbytes(characters // 2).hex()}]
        ids = ids + chance.choices(range(150_000), k=200)
        reply = {"role": "assistant", "content": chance.randbytes(100).hex()}
        completion = chance.choices(range(1, 150_000), k=50)
        yield {
            "kind": "model_call",
            "request": {"model": "any", "messages": messages},
            "response": {"choices": [{"message": reply, "finish_reason": "stop"}]},
            "prompt_token_ids": ids,
            "completion_token_ids": completion,
            "logprobs": [-1 / token for token in completion],
            "trainable": True,
        }
        messages, ids = [*messages, reply], ids + completion

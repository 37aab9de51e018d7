import base64
import json
import random

from hypothesis import given
from hypothesis import strategies as st

from rollyard.common import deltas
from tests.support.compact import entries_of

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4)
long_values = st.builds(
    lambda part, times: part * times,
    st.text() | st.lists(scalars, max_size=3) | st.lists(st.text(), max_size=3),
    st.sampled_from([0, 1, 130, 260]),
)
bodies = st.dictionaries(st.sampled_from(["messages", "tools", "prompt", "choices"]), values | long_values)
calls = st.fixed_dictionaries(
    {"kind": st.just("model_call"), "request": bodies, "response": bodies, "ids": long_values}
)


def read(entries):
    return [step.expand() for step in deltas.CompactSteps(entries, {}).unpack()]


@given(st.lists(calls, max_size=3))
def test_any_steps_read_back_exactly(steps):
    steps += steps
    # As text, since 1 == 1.0 == True, and dicts ignore order.
    assert json.dumps(read(entries_of(steps))) == json.dumps(steps)


def test_a_turn_costs_the_same_however_long_the_conversation_is():
    chance, messages, ids, steps = random.Random(1), [], [], []
    tools = [{"description": chance.randbytes(2000).hex()}]
    for _ in range(100):
        messages = [*messages, {"role": "user", "content": chance.randbytes(300).hex()}]
        ids = ids + [chance.randrange(150_000) for _ in range(256)]
        steps.append({"kind": "model_call", "request": {"messages": messages, "tools": tools}, "prompt_token_ids": ids})
    entries = entries_of(steps)
    assert read(entries) == steps
    assert len(entries[99]) < 1.1 * len(entries[1]) < 2000


def test_an_image_is_stored_once_however_the_history_around_it_changes():
    chance = random.Random(1)
    images = [base64.b64encode(chance.randbytes(30_000)).decode() for _ in range(12)]
    parts = [
        lambda data: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        lambda data: {"type": "input_image", "image_url": f"data:image/png;base64,{data}"},
        lambda data: {"type": "tool_result", "content": [{"source": {"type": "base64", "data": data}}]},
    ]
    for part in parts:
        steps = []
        for turn in range(len(images)):
            # Only the last four are kept, and the text beside each is new.
            kept = images[max(0, turn - 3) : turn + 1]
            messages = [{"role": "user", "content": [{"text": f"turn {turn}"}, part(data)]} for data in kept]
            steps.append({"kind": "model_call", "request": {"messages": messages}})
        entries = entries_of(steps)
        assert json.dumps(read(entries)) == json.dumps(steps)
        assert sum(map(len, entries)) < 1.05 * 30_000 * len(images)


def test_routed_experts_add_no_hashes():
    experts = {"start": 0, "shape": [1000, 6, 2], "dtype": "uint8", "data": "AAAA" * 4000}
    step = {"kind": "model_call", "routed_experts": experts}
    entry, hashes = deltas.encode([step], b"")
    assert (read([entry]), hashes) == ([step], b"")

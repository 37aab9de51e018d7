import json
import random

from hypothesis import given
from hypothesis import strategies as st

from rollyard.common import deltas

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


def store(steps):
    entries, known = [], b""
    for step in steps:
        entry, hashes = deltas.encode([step], known)
        entries.append(entry)
        known += hashes
    return entries


@given(st.lists(calls, max_size=3))
def test_any_steps_read_back_exactly(steps):
    steps += steps
    # As text, since 1 == 1.0 == True, and dicts ignore order.
    assert json.dumps([step for [step] in deltas.decode(store(steps))]) == json.dumps(steps)


def test_a_turn_costs_the_same_however_long_the_conversation_is():
    chance, messages, ids, steps = random.Random(1), [], [], []
    tools = [{"description": chance.randbytes(2000).hex()}]
    for _ in range(100):
        messages = [*messages, {"role": "user", "content": chance.randbytes(300).hex()}]
        ids = ids + [chance.randrange(150_000) for _ in range(256)]
        steps.append({"kind": "model_call", "request": {"messages": messages, "tools": tools}, "prompt_token_ids": ids})
    entries = store(steps)
    assert deltas.decode(entries) == [[step] for step in steps]
    assert len(entries[99]) < 1.1 * len(entries[1]) < 2000

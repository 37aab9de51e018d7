import base64
import hashlib
import json
import random

from hypothesis import given
from hypothesis import strategies as st

from rollyard.common import deltas
from rollyard.common.entry_dictionary import DICTIONARY
from rollyard.common.ids import TokenIds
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


def test_bookmarks_save_hashing_and_never_change_an_entry(monkeypatch):
    hashed, hashes_of = [], deltas._prefix_hashes
    monkeypatch.setattr(deltas, "_prefix_hashes", lambda name, new: hashed.extend(new) or hashes_of(name, new))
    chance, bookmarks, known, counts = random.Random(1), {}, b"", {"with": 0, "without": 0}
    messages, ids = [], []
    for _ in range(300):
        if chance.random() < 0.05:
            messages, ids = messages[: chance.randrange(len(messages) + 1)], ids[: chance.randrange(len(ids) + 1)]
        if messages and chance.random() < 0.2:
            # Each of these is equal to another in Python, or begins as another does in JSON.
            messages[chance.choice([0, -1, -1, -1])] = chance.choice([1, 1.0, True, 12])
        messages += [chance.randbytes(200).hex()] * chance.randrange(3) + [1] * chance.randrange(2)
        ids += [chance.randrange(150_000) for _ in range(chance.choice([0, 1, 128, 300]))]
        step = {"kind": "model_call", "request": {"messages": [{}, *messages], "prompt": "".join(map(str, messages))}}
        hashed.clear()
        expected = deltas.encode([step | {"ids": ids}], known)
        counts["without"] += len(hashed)
        hashed.clear()
        assert deltas.encode([step | {"ids": TokenIds.of(ids) or []}], known, bookmarks) == expected
        counts["with"] += len(hashed)
        if chance.random() < 0.95:  # Or it was refused, and left only its bookmarks.
            known += expected[1]
    assert counts["with"] < counts["without"] / 3


def test_the_dictionary_that_stored_entries_point_into_has_not_changed():
    assert hashlib.sha256(DICTIONARY.as_bytes()).hexdigest().startswith("dc551e511374b4f3")


def test_routed_experts_add_no_hashes():
    experts = {"start": 0, "shape": [1000, 6, 2], "dtype": "uint8", "data": "AAAA" * 4000}
    step = {"kind": "model_call", "routed_experts": experts}
    entry, hashes = deltas.encode([step], b"")
    assert (read([entry]), hashes) == ([step], b"")

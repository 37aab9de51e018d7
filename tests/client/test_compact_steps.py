"""Steps that are expanded on demand behave as whole ones do."""

import copy
import pickle

import pytest
from pydantic import TypeAdapter

from rollyard import ModelCall, Rollout, RolloutGroup, to_sequences
from tests.support.compact import as_stored, entries_of, episode, with_entries
from tests.support.conversations import rollout_of

EXTRAS = {
    "sampling": {"stop": ["\n"]},
    "policy_versions": [{"start": 0, "end": 50, "version": 1}],
    "routed_experts": {"start": 0, "shape": [3, 1, 1], "dtype": "uint8", "data": "AAAA"},
}


@pytest.fixture
def whole():
    first, *rest = map(copy.deepcopy, episode(4))
    return rollout_of([], steps=[first | EXTRAS, {"kind": "event", "name": "between", "data": [2**70]}, *rest])


def in_a_group(rollout):
    return RolloutGroup(group_id="g", task_id="t", split="train", rollouts=[rollout])


@pytest.mark.parametrize(
    "look",
    [
        lambda rollout: rollout,
        lambda rollout: (type(rollout.steps), type(rollout.steps[0]), rollout.steps[-1], rollout.steps[::2]),
        lambda rollout: [list(step) for step in rollout.steps],
        lambda rollout: (rollout.steps[0].policy_versions, repr(rollout), str(rollout.steps[0])),
        lambda rollout: (rollout.steps[0].request, rollout.model_dump_json(indent=1)),
        lambda rollout: rollout.model_dump(exclude={"steps": {0: {"request"}, 2: True}}, exclude_defaults=True),
        lambda rollout: rollout.steps[0].model_dump(include={"logprobs": {1}, "trainable": True}),
        lambda rollout: in_a_group(rollout).model_dump_json(serialize_as_any=True),
        lambda rollout: TypeAdapter(list[ModelCall]).dump_python(rollout.steps[2:]),
        lambda rollout: Rollout(**dict(rollout)),
        lambda rollout: pickle.loads(pickle.dumps(in_a_group(rollout))),
        copy.deepcopy,
    ],
)
def test_they_read_as_whole_steps_do(whole, look):
    assert look(as_stored(whole)) == look(whole)


def test_an_edit_lasts_and_reaches_nothing_else(whole):
    stored = as_stored(whole)
    untouched = stored.model_copy(deep=True)
    for rollout in (whole, stored):
        rollout.steps[0].request["messages"][0]["content"] = "edited"
        rollout.steps[0].response["choices"][0]["message"]["content"] = "edited"
    assert stored == whole == pickle.loads(pickle.dumps(stored))
    assert stored != untouched
    assert "edited" not in untouched.model_dump_json() + stored.steps[2].model_dump_json()


@pytest.mark.parametrize(
    "edit",
    [
        lambda rollout: setattr(rollout.steps[2], "trainable", False),
        lambda rollout: setattr(rollout.steps[2], "logprobs", [-1.0] * 50),
        lambda rollout: rollout.steps[3].prompt_token_ids.insert(0, 7),
        lambda rollout: rollout.steps.pop(),
        lambda rollout: setattr(rollout, "steps", rollout.steps[::-1]),
        lambda rollout: rollout.steps.append(rollout.steps[2].model_copy(update={"prompt_token_ids": [1]})),
    ],
)
def test_sequences_obey_edits(whole, edit):
    stored, before = as_stored(whole), to_sequences(whole)
    edit(whole)
    edit(stored)
    assert to_sequences(stored) == to_sequences(whole) != before


def test_small_fields_dumps_and_pickles_leave_the_steps_compact():
    whole = rollout_of([], steps=list(episode(60)))
    stored = as_stored(whole)
    for step in stored.steps:
        step.trainable = step.status == 200
    assert stored.model_dump() == whole.model_dump()
    assert len(pickle.dumps(stored)) < len(pickle.dumps(whole)) / 10


def test_fields_of_a_newer_server_are_ignored():
    steps = [next(episode(1)), {"kind": "event", "name": "e"}]
    newer = with_entries(rollout_of([]), entries_of(step | {"later": [1]} for step in steps))
    assert newer == rollout_of([], steps=steps)


def test_a_cut_reply_that_was_stored_without_the_flag_is_truncated():
    step = next(episode(1)) | {"response": {"choices": [{"finish_reason": "length"}]}}
    rollout = with_entries(rollout_of([]), entries_of([step]))
    assert (rollout.truncated, rollout.steps[0].truncated) == (True, True)

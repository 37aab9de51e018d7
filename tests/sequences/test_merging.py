import io
import json
from random import Random

import pytest

from rollyard import Event, RollyardError, to_sequences
from rollyard.exports.sequences import write_sequences
from tests.support.conversations import Call, assert_masks_rightly, conversation, rollout_of


def call(prompt, completion, **fields):
    """Each digit is a token."""
    return Call([*map(int, prompt)], [*map(int, completion)], [-1.0] * len(completion), **fields)


def test_random_conversations_train_on_each_sampled_token_once():
    merged = 0
    for seed in range(500):
        calls = [call for calls in conversation(Random(seed), seed % 20) for call in calls]
        sequences = to_sequences(rollout_of(calls))
        assert_masks_rightly(sequences, calls)

        position = {call.logprobs[0]: i for i, call in enumerate(calls)}
        members = [[position[s.logprobs[span.start]] for span in s.policy_versions] for s in sequences]
        assert members == sorted(map(sorted, members))
        for index, (sequence, own) in enumerate(zip(sequences, members, strict=True)):
            spans = sequence.policy_versions
            assert sequence.sequence_index == index
            assert [span.version for span in spans] == [calls[i].version for i in own]
            covered = {i for span in spans for i in range(span.start, span.end)}
            assert sequence.loss_mask == [int(i in covered) for i in range(spans[-1].end)]
            assert not any(logprob for i, logprob in enumerate(sequence.logprobs) if i not in covered)
            # No sequence began where one that had already ended could have gone on.
            for other, its in zip(sequences, members, strict=True):
                assert its[-1] >= own[0] or calls[own[0]].prompt[: len(other.token_ids)] != other.token_ids
            merged += len(own) - 1
    assert merged > 1000


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([call("1", "2"), call("7", "8"), call("123", "4"), call("78", "9")], ["1234 0101", "789 011"]),
        ([call("1", "2"), call("123", "4"), call("125", "6")], ["1234 0101", "1256 0001"]),
        ([call("1", "23"), call("124", "5")], ["123 011", "1245 0001"]),
        ([call("1", "2"), call("1", "2"), call("123", "4"), call("125", "6")], ["1234 0101", "1256 0101"]),
        ([call("1", "2"), call("1", "23"), call("123", "4"), call("125", "6")], ["1256 0101", "1234 0111"]),
        ([call("1", "2"), call("123", "4", trainable=False), call("12345", "6")], ["123456 010001"]),
        ([call("1", "2"), call("123", ""), call("123", "4", trainable=False)], ["12 01"]),
    ],
    ids=["interleaved", "branch", "rewritten", "identical", "longest", "untrainable", "nothing-more-to-train-on"],
)
def test_what_merges(calls, expected):
    sequences = to_sequences(rollout_of(calls))
    assert ["".join(map(str, [*s.token_ids, " ", *s.loss_mask])) for s in sequences] == expected


@pytest.mark.parametrize(
    "bad", [Call(None, [2], [-1]), Call([1], None, None), Call([1], [2, 3], [-1]), Call([1], [2], [None, -1])]
)
def test_a_call_that_only_claims_to_be_trainable_is_refused(bad):
    with pytest.raises(RollyardError, match="step 0 of rollout r"):
        to_sequences(rollout_of([bad]))


def test_an_export_accounts_for_every_rollout():
    calls = [call("1", "2", version=3), call("123", "4", version=4), call("5", "6"), call("7", "8", trainable=False)]
    rollouts = [
        rollout_of(calls),
        rollout_of(calls[:1], reward=None),
        rollout_of([], steps=[Event(name="no calls")]),
        *(rollout_of(calls, state=state, reward=None) for state in ["failed", "failed", "running"]),
        rollout_of(calls, excluded="it read the answers"),
    ]
    written = write_sequences(rollouts, file := io.BytesIO())
    lines = [json.loads(line) for line in file.getvalue().splitlines()]
    assert [line["reward"] for line in lines] == [0.5, 0.5, None]
    assert lines[0] == {"rollout_id": "r", "task_id": "t", "group_id": "g", "sample": 2, "sequence_index": 0} | {
        "split": "train",
        "break_cause": None,
        "reward": 0.5,
        "truncated": False,
        "calls": [{"step": 0, "start": 1, "end": 2, "images": 0}, {"step": 1, "start": 3, "end": 4, "images": 0}],
        "policy_versions": [{"start": 1, "end": 2, "version": 3}, {"start": 3, "end": 4, "version": 4}],
        "token_ids": [1, 2, 3, 4],
        "loss_mask": [0, 1, 0, 1],
        "logprobs": [0, -1, 0, -1],
        "logprobs_kind": None,
        "images": [],
        "routed_experts": None,
    }
    assert written.records == 3
    assert written.figures == {"rollouts": 2, "calls": 4, "breaks": 1, "break_rate": 0.5} | {
        "break_causes": {"unknown": 1},
        "rollouts_without_reward": 1,
        "rollouts_truncated": 0,
        "rollouts_in_other_splits": {},
        "rollouts_left_out": {"nothing_trainable": 1, "failed": 2, "running": 1, "excluded": 1},
        "calls_left_out": 1,
    }
    assert "Rollouts left out: nothing trainable 1, failed 2, running 1, excluded 1." in written.remarks
    assert write_sequences([], file).figures["break_rate"] is None

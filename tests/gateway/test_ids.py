"""Prompts as arrays: what is taken for an id, and how they are written and put together."""

import base64
import json
import random

import pytest

from rollyard.common import jsontext
from rollyard.common.ids import TokenIds
from rollyard.gateway.conversation.past import Past, PastCall
from rollyard.gateway.engines import replies, vllm


@pytest.mark.parametrize("odd", [True, False, 1.0, "1", None, [1], -1, 1 << 32, 1 << 70])
def test_only_whole_numbers_of_32_bits_are_ids(odd):
    assert replies.as_ids([0, 1, (1 << 32) - 1]).tolist() == [0, 1, (1 << 32) - 1]
    assert replies.as_ids([0, odd, 1]) is None


@pytest.mark.parametrize("names", [["12"], ["token_id:1", "2"], ["token_id:-1"], ["token_id:1token_id:2"]])
def test_a_tokens_text_is_never_taken_for_its_id(names):
    with pytest.raises(ValueError, match="no token ids"):
        vllm._ids(names)


@pytest.mark.parametrize("beside", [1, 1 << 70])
def test_ids_are_written_as_a_list(beside):
    ids = TokenIds.joined([TokenIds.of([1, 2]), TokenIds.of([]), TokenIds.of([3])])
    assert json.loads(jsontext.dumps([ids, TokenIds.of([]), beside])) == [[1, 2, 3], [], beside]


def test_what_is_neither_json_nor_ids_is_named_in_the_error():
    with pytest.raises(ValueError, match="type object cannot be written as JSON"):
        jsontext.dumps({"a": object()})


def test_each_calls_ids_are_put_together_from_any_tree_of_earlier_calls():
    chance, past, expected = random.Random(1), Past(), {}
    for entry in range(1, 200):
        base = chance.choice([None, *list(expected)[-3:]])
        earlier = expected.get(base, [])
        shared = chance.choice([len(earlier), chance.randint(0, len(earlier))])
        added = [chance.randrange(150_000) for _ in range(chance.randint(0 if shared else 1, 5))]
        call = PastCall("", "", "", length=shared + len(added), checksums=[0, 0, 0], base=base, shared=shared)
        call.added = base64.b64encode(TokenIds.of(added)).decode()
        past.read([b"%d|%b" % (entry, jsontext.dumps([call]))])
        expected[past.latest.id] = earlier[:shared] + added
        ids = TokenIds.joined(past.ids_of(past.latest))
        assert ids.tolist() == json.loads(jsontext.dumps(ids)) == expected[past.latest.id]

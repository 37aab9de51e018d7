"""Conversations that the model server, the callers and the checks can each work out alone.

A conversation is a stretch of one seeded stream of tokens, so a reply is put together from slices of ready JSON.
"""

import random
from array import array
from collections.abc import Iterable
from functools import cache
from itertools import accumulate, cycle, pairwise
from typing import Any, NamedTuple

import orjson

MODEL = "policy"
_VOCABULARY = 150_000
_WORDS_IN_USE = 20_000
_STREAM_TOKENS = 1 << 17
_LONGEST = 8192 + 512
# A prime, so that over 100,000 conversations start in different places and no store can share their content.
_STRIDE = 8713
_LETTERS = "etaoinshrdlcumwfgypbvkjxqz"
_REPLY = (
    b'{"id":"chatcmpl-%032x","object":"chat.completion","created":1790000000,"model":"%b","choices":[{"index":0,'
    b'"message":{"role":"assistant","content":"%b","refusal":null,"annotations":null,"audio":null,'
    b'"function_call":null,"tool_calls":[],"reasoning":null},"logprobs":{"content":[%b]},"finish_reason":"stop",'
    b'"stop_reason":null,"token_ids":[%b]}],"service_tier":null,"system_fingerprint":null,'
    b'"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d,"prompt_tokens_details":null},'
    b'"prompt_logprobs":null,"prompt_token_ids":[%b],"kv_transfer_params":null}'
)


class Shape(NamedTuple):
    prompt: int
    completion: int
    turns: int = 1
    observation: int = 0
    """Tokens that the agent adds before each later turn."""
    model_seconds: float = 0


SHAPES = {
    "small": Shape(128, 32),
    "large": Shape(8192, 512),
    "callers": Shape(128, 32, model_seconds=1),
    "slow": Shape(128, 32, model_seconds=30),
    "memory": Shape(512, 128, turns=30, observation=128),
    "episode": Shape(384, 256, turns=200, observation=384),
}


class Tokens(NamedTuple):
    prompt: list[int] | None
    completion: list[int] | None
    logprobs: list[float | None] | None


class _Pieces:
    """Byte strings laid end to end, so that any run of them costs one copy."""

    def __init__(self, pieces: Iterable[bytes], separator: bytes = b"") -> None:
        listed = list(pieces)
        self._gap = len(separator)
        self._joined = separator.join(listed)
        self._offsets = array("q", accumulate((len(piece) + self._gap for piece in listed), initial=0))

    def between(self, start: int, end: int) -> bytes:
        return self._joined[self._offsets[start] : self._offsets[end] - self._gap]


class _Stream:
    """Made-up words with Zipf's frequencies. Each is drawn alone, so phrases recur less than in prose."""

    def __init__(self) -> None:
        rng = random.Random(0)
        letter_weights = [0.87**rank for rank in range(len(_LETTERS))]
        words = [
            " " + "".join(rng.choices(_LETTERS, letter_weights, k=rng.randint(2, 3 if rank < 50 else 6)))
            for rank in range(_WORDS_IN_USE)
        ]
        # As in a BPE vocabulary, the commoner tokens have the smaller ids.
        ids = sorted([*rng.sample(range(2000), 200), *rng.sample(range(2000, _VOCABULARY), _WORDS_IN_USE - 200)])
        ranks = rng.choices(range(_WORDS_IN_USE), [1 / (rank + 3) for rank in range(_WORDS_IN_USE)], k=_STREAM_TOKENS)
        self.ids = [ids[rank] for rank in ranks]
        self.logprobs: list[float | None] = list(array("f", (-rng.gammavariate(0.4, 2) for _ in ranks)))
        self.text = _Pieces(words[rank].encode() for rank in ranks)
        self.ids_json = _Pieces((b"%d" % token for token in self.ids), b",")
        entries = (
            {"token": words[rank], "logprob": logprob, "bytes": list(words[rank].encode()), "top_logprobs": []}
            for rank, logprob in zip(ranks, self.logprobs, strict=True)
        )
        self.logprobs_json = _Pieces(map(orjson.dumps, entries), b",")


@cache
def stream() -> _Stream:
    return _Stream()


class Call(NamedTuple):
    part: str
    conversation: int
    turn: int

    @classmethod
    def of(cls, request: dict[str, Any]) -> "Call":
        part, conversation, turn = request["user"].split("-")
        return cls(part, int(conversation), int(turn))

    def _bounds(self) -> tuple[int, int, int]:
        """Where in the stream the prompt starts, the completion starts, and the completion ends."""
        shape = SHAPES[self.part]
        longest = max(_LONGEST, shape.prompt + shape.turns * (shape.completion + shape.observation))
        start = self.conversation * _STRIDE % (_STREAM_TOKENS - longest)
        middle = start + shape.prompt + self.turn * (shape.completion + shape.observation)
        return start, middle, middle + shape.completion

    def request(self) -> bytes:
        shape = SHAPES[self.part]
        text = stream().text
        lengths = [shape.prompt, *[shape.completion, shape.observation] * self.turn]
        edges = list(accumulate(lengths, initial=self._bounds()[0]))
        messages = b",".join(
            b'{"role":"%b","content":"%b"}' % (role, text.between(start, end))
            for role, (start, end) in zip(cycle([b"user", b"assistant"]), pairwise(edges))
        )
        name = "-".join(map(str, self))
        return b'{"model":"%b","messages":[%b],"user":"%b"}' % (MODEL.encode(), messages, name.encode())

    def reply(self) -> bytes:
        start, middle, end = self._bounds()
        tokens = stream()
        return _REPLY % (
            random.getrandbits(128),
            MODEL.encode(),
            tokens.text.between(middle, end),
            tokens.logprobs_json.between(middle, end),
            tokens.ids_json.between(middle, end),
            middle - start,
            end - start,
            end - middle,
            tokens.ids_json.between(start, middle),
        )

    def tokens(self) -> Tokens:
        start, middle, end = self._bounds()
        return Tokens(stream().ids[start:middle], stream().ids[middle:end], stream().logprobs[middle:end])

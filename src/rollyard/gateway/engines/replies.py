"""What engines sampled, and the checks that it must pass to be trained on."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeVar

import orjson

from rollyard.common.ids import TokenIds
from rollyard.dialects.wire import MISSHAPEN, was_aborted
from rollyard.schemas.base import JsonObject
from rollyard.schemas.records import PolicySpan, RoutedExperts
from rollyard.schemas.registry import MAX_VERSION

Finish = Literal["stop", "length", "interrupted"]

_FLOORED_LOGPROB = -9999.0
_ID_FIELDS = ("prompt_token_ids", "token_ids", "response_token_ids")


class Tokens(NamedTuple):
    """One choice of a call whose prompt the engine rendered."""

    prompt: TokenIds | None = None
    completion: list[int] | None = None
    logprobs: list[float | None] | None = None
    problem: str | None = None
    """Why the choice cannot be trained on."""
    texts: list[str] | None = None
    versions: list[PolicySpan] = []
    routed_experts: RoutedExperts | None = None

    @property
    def length(self) -> int:
        return len(self.prompt or ()) + len(self.completion or ())


class Segment(NamedTuple):
    """What one call from ids sampled."""

    ids: list[int]
    logprobs: list[float | None]
    finish: Finish
    """`interrupted` by us, or aborted by the engine."""
    problem: str | None = None
    """Why it cannot be trained on."""
    versions: list[PolicySpan] = []
    """Within `ids`, where the engine reports weight versions that are numbers."""
    routed_experts: RoutedExperts | None = None
    limit: int | None = None
    """The most ids that it could have had, if that is known."""


Sample = TypeVar("Sample", Tokens, Segment)


def usage(response: JsonObject) -> dict[str, int]:
    counts = response.get("usage")
    given = {name: counts.get(name) for name in ("prompt_tokens", "completion_tokens") if isinstance(counts, dict)}
    return {name: count for name, count in given.items() if type(count) is int and 0 <= count < 1 << 32}


def as_ids(value: Any) -> TokenIds | None:
    if type(value) is not list:
        return None
    try:
        ids = TokenIds.of(value)
    except (TypeError, OverflowError):
        return None
    # An array takes `true` and `false` for numbers. Writing the list finds them sooner than asking each item its type.
    return None if b"e" in orjson.dumps(value) else ids


def asking_for_logprobs(request: JsonObject, *, chat: bool, alternatives: int = 0) -> JsonObject:
    if chat:
        return request | {"logprobs": True, "top_logprobs": request.get("top_logprobs") or alternatives}
    return request | {"logprobs": request.get("logprobs") or alternatives}


def logprobs_of(choice: JsonObject) -> list[Any] | None:
    """From a choice of a chat completion or of a text completion."""
    with suppress(KeyError, TypeError):
        given = choice["logprobs"]
        if "content" in given:
            return [entry["logprob"] for entry in given["content"]]
        return [*given["token_logprobs"]]
    return None


def read_choices(request: JsonObject, response: JsonObject, shared_prompt: Any) -> list[Tokens]:
    """Takes out of the reply the ids and logprobs that `request` did not ask for."""
    found = [_tokens(choice, shared_prompt) for choice in response["choices"]]
    _strip_unasked(request, response)
    # The usage counts each prompt once, however many samples it has.
    samples = request.get("n") or 1
    prompts = found[::samples] if type(samples) is int else found
    problem = _disagreement(
        sum(len(tokens.prompt or ()) for tokens in prompts),
        sum(len(tokens.completion or ()) for tokens in found),
        usage(response),
    )
    return [tokens._replace(problem=tokens.problem or problem) for tokens in found]


def checked_segment(prompt: TokenIds, ids: Any, logprobs: list[Any], finish: Finish, counts: JsonObject) -> Segment:
    """`counts` is the engine's usage, which an interrupt can cut off."""
    if as_ids(ids) is None:
        raise ValueError("it has no token ids")
    counts = usage({"usage": counts})
    if finish == "interrupted":
        counts = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)} | counts
    if len(logprobs) != len(ids):
        return Segment(ids, [None] * len(ids), finish, _miscount(ids, logprobs))
    logprobs, problem = _checked_logprobs(logprobs)
    return Segment(ids, logprobs, finish, problem or _disagreement(len(prompt), len(ids), counts))


def version_spans(reported: Any, length: int) -> list[PolicySpan]:
    """Empty unless a numbered version is reported for each token. An engine's versions can be any text."""
    spans = []
    end = 0
    try:
        for span in reported:
            if span["start"] != end or not span["version"].isdecimal() or int(span["version"]) > MAX_VERSION:
                return []
            end = min(span["end"], length)
            if end > span["start"]:
                spans.append(PolicySpan(start=span["start"], end=end, version=int(span["version"])))
    except MISSHAPEN:
        return []
    return spans if end == length else []


def with_experts(sample: Sample, decode: Callable[..., RoutedExperts], text: Any, *positions: int) -> Sample:
    if not text:
        return sample
    try:
        return sample._replace(routed_experts=decode(text, *positions))
    except MISSHAPEN as error:
        return sample._replace(problem=sample.problem or f"the routed experts cannot be read: {error}")


def _tokens(choice: JsonObject, shared_prompt: Any) -> Tokens:
    prompt = as_ids(choice.get("prompt_token_ids") or shared_prompt)
    given_ids = choice.get("token_ids")
    if given_ids is None:
        given_ids = choice.get("response_token_ids")
    completion = None if as_ids(given_ids) is None else given_ids
    logprobs = logprobs_of(choice)
    problem = None
    if logprobs:
        logprobs, problem = _checked_logprobs(logprobs)
    if not prompt or completion is None:
        problem = "the engine returned no token ids"
    elif logprobs is None or len(logprobs) != len(completion):
        problem = _miscount(completion, logprobs or [])
    elif was_aborted(choice):
        problem = "the engine aborted it"
    return Tokens(prompt, completion, logprobs, problem, _texts(choice, completion))


def _texts(choice: JsonObject, completion: list[int] | None) -> list[str] | None:
    with suppress(KeyError, TypeError):
        given = choice["logprobs"]
        texts = [entry["token"] for entry in given["content"]] if "content" in given else [*given["tokens"]]
        if completion and len(texts) == len(completion) and set(map(type, texts)) == {str}:
            return texts
    return None


def _checked_logprobs(logprobs: list[Any]) -> tuple[list[float | None], str | None]:
    are_numbers = set(map(type, logprobs)) <= {float, int}
    if are_numbers and math.isfinite(sum(logprobs)) and min(logprobs, default=0) > _FLOORED_LOGPROB:
        return logprobs, None
    kept = [value if type(value) in (float, int) and math.isfinite(value) else None for value in logprobs]
    return kept, "a logprob is null, not finite, or the engine's floor of -9999"


def _miscount(ids: list[int], logprobs: list[Any]) -> str:
    return f"{len(ids)} completion ids came with {len(logprobs)} logprobs"


def _disagreement(prompt: int, completion: int, counts: dict[str, int]) -> str | None:
    """Usage is the only witness to ids that an engine left out, or cut from the prompt."""
    if counts == {"prompt_tokens": prompt, "completion_tokens": completion}:
        return None
    return f"{prompt} prompt ids and {completion} completion ids disagree with the usage {counts}"


def _strip_unasked(request: JsonObject, response: JsonObject) -> None:
    if not request.get("return_token_ids"):
        for holder in (response, *response["choices"]):
            for name in _ID_FIELDS:
                holder.pop(name, None)
    asked = request.get("logprobs")
    alternatives = request.get("top_logprobs") if asked is True else asked
    for choice in response["choices"]:
        if asked is None or asked is False:
            choice["logprobs"] = None
        elif not alternatives:
            with suppress(KeyError, TypeError):
                for entry in choice["logprobs"]["content"]:
                    entry["top_logprobs"] = []

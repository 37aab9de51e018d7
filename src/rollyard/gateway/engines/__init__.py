"""How to ask each engine for token ids and logprobs, and how to take them out of its reply."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from rollyard.dialects.wire import was_aborted
from rollyard.gateway.endpoint import ModelFailure
from rollyard.schemas.base import JsonObject
from rollyard.schemas.registry import Engine

Post = Callable[[str, JsonObject], Awaitable[JsonObject]]
"""Calls one of the engine's own routes, outside /v1."""

_FLOORED_LOGPROB = -9999.0
_COMPLETION_IDS = ("token_ids", "response_token_ids")


class Tokens(NamedTuple):
    prompt: list[int] | None = None
    completion: list[int] | None = None
    logprobs: list[float | None] | None = None
    problem: str | None = None
    """Why the choice cannot be trained on."""
    texts: list[str] | None = None


def prepare(engine: Engine, request: JsonObject, *, chat: bool) -> JsonObject:
    if engine == "openai":
        return request
    # llama.cpp gives no logprobs at all unless it is asked for an alternative.
    least = 1 if engine == "llamacpp" else 0
    if chat:
        added = {"logprobs": True, "top_logprobs": request.get("top_logprobs") or least}
    else:
        added = {"logprobs": request.get("logprobs") or least}
    return request | added | ({} if engine == "llamacpp" else {"return_token_ids": True})


async def extract(engine: Engine, request: JsonObject, response: JsonObject, post: Post) -> list[Tokens]:
    """Each choice's tokens. The reply is left with only the ids and logprobs that `request` asked for."""
    choices = response["choices"]
    if engine == "openai":
        return [Tokens(problem="the openai engine returns no token ids")] * len(choices)
    shared_prompt = await _llamacpp_prompt(request, post) if engine == "llamacpp" else response.get("prompt_token_ids")
    found = [_tokens(engine, choice, _ids(choice.get("prompt_token_ids") or shared_prompt)) for choice in choices]
    _strip_unasked(request, response)
    if problem := _disagreement(found, usage(response), request.get("n") or 1):
        return [tokens._replace(problem=tokens.problem or problem) for tokens in found]
    return found


def usage(response: JsonObject) -> dict[str, int]:
    counts = response.get("usage")
    given = {name: counts.get(name) for name in ("prompt_tokens", "completion_tokens") if isinstance(counts, dict)}
    return {name: count for name, count in given.items() if type(count) is int and 0 <= count < 1 << 32}


def _tokens(engine: Engine, choice: JsonObject, prompt: list[int] | None) -> Tokens:
    completion = logprobs = None
    with suppress(KeyError, TypeError):
        given = choice["logprobs"]
        logprobs = (
            [entry["logprob"] for entry in given["content"]] if "content" in given else [*given["token_logprobs"]]
        )
        if engine == "llamacpp":
            completion = _ids([entry["id"] for entry in given["content"]])
    if engine != "llamacpp":
        completion = _ids(next((choice[name] for name in _COMPLETION_IDS if choice.get(name) is not None), None))

    problem = None
    if logprobs and not _are_sound(logprobs):
        logprobs = [value if type(value) in (float, int) and math.isfinite(value) else None for value in logprobs]
        problem = "a logprob is null, not finite, or the engine's floor of -9999"
    if not prompt or completion is None:
        problem = "the engine returned no token ids"
    elif logprobs is None or len(logprobs) != len(completion):
        problem = f"{len(completion)} completion ids came with {len(logprobs or [])} logprobs"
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


def _are_sound(logprobs: list[Any]) -> bool:
    return (
        set(map(type, logprobs)) <= {float, int} and math.isfinite(sum(logprobs)) and min(logprobs) > _FLOORED_LOGPROB
    )


def _disagreement(found: list[Tokens], counts: dict[str, int], samples: Any) -> str | None:
    """Usage is the only witness to ids that an engine left out. It counts each prompt once, however many samples."""
    prompt = sum(len(tokens.prompt or ()) for tokens in found[:: samples if type(samples) is int else 1])
    completion = sum(len(tokens.completion or ()) for tokens in found)
    if counts == {"prompt_tokens": prompt, "completion_tokens": completion}:
        return None
    return f"{prompt} prompt ids and {completion} completion ids disagree with the usage {counts}"


async def _llamacpp_prompt(request: JsonObject, post: Post) -> Any:
    """The engine's own template and tokenizer, as it has just applied them. The usage checks the count."""
    try:
        prompt = (await post("/apply-template", request))["prompt"] if "messages" in request else request["prompt"]
        if isinstance(prompt, str):
            return (await post("/tokenize", {"content": prompt, "add_special": True, "parse_special": True}))["tokens"]
    except (ModelFailure, KeyError):
        return None
    return prompt


def _strip_unasked(request: JsonObject, response: JsonObject) -> None:
    if not request.get("return_token_ids"):
        for holder in (response, *response["choices"]):
            for name in ("prompt_token_ids", *_COMPLETION_IDS):
                holder.pop(name, None)
    asked = request.get("logprobs")
    for choice in response["choices"]:
        if asked is None or asked is False:
            choice["logprobs"] = None
        elif not (request.get("top_logprobs") if asked is True else asked):
            with suppress(KeyError, TypeError):
                for entry in choice["logprobs"]["content"]:
                    entry["top_logprobs"] = []


def _ids(value: Any) -> list[int] | None:
    if type(value) is not list or not set(map(type, value)) <= {int}:
        return None
    return value if min(value, default=0) >= 0 else None

"""How to ask each engine for token ids and logprobs, and how to read them from its reply. Pure."""

import math
from typing import Any, NamedTuple

import pydantic_core

from rollyard.gateway.upstream import ModelFailure
from rollyard.schemas.base import JsonObject
from rollyard.schemas.registry import Engine

_MISSING_LOGPROB = -9999.0


class Tokens(NamedTuple):
    prompt: list[int] | None = None
    completion: list[int] | None = None
    logprobs: list[float | None] | None = None
    problem: str | None = None
    """Why the call cannot be trained on."""


def prepare(engine: Engine, request: JsonObject) -> JsonObject:
    if engine == "openai":
        return request
    return request | {"return_token_ids": True, "logprobs": True, "top_logprobs": request.get("top_logprobs") or 0}


def parse(status: int, content: bytes) -> tuple[int, JsonObject]:
    try:
        response = pydantic_core.from_json(content)
    except ValueError:
        response = None
    if status != 200:
        return status, response if isinstance(response, dict) else {
            "error": {"message": content.decode(errors="replace")}
        }
    choices = response.get("choices") if isinstance(response, dict) else None
    if not isinstance(choices, list) or not choices or not isinstance(choices[0], dict):
        raise ModelFailure(f"the model server's reply is not a completion: {content[:200]!r}")
    return status, response


def usage(response: JsonObject) -> dict[str, int]:
    counts = response.get("usage")
    names = ("prompt_tokens", "completion_tokens")
    return {name: counts[name] for name in names if isinstance(counts, dict) and type(counts.get(name)) is int}


def extract(engine: Engine, response: JsonObject) -> Tokens:
    if engine == "openai":
        return Tokens(problem="the openai engine returns no token ids")
    choice = response["choices"][0]
    prompt, completion = _ids(response.get("prompt_token_ids")), _ids(choice.get("token_ids"))
    try:
        logprobs = [None if (p := entry["logprob"]) is None else float(p) for entry in choice["logprobs"]["content"]]
    except (KeyError, TypeError, ValueError):
        logprobs = None
    problem = None
    if not prompt or completion is None:
        problem = "the engine returned no token ids"
    elif logprobs is None or len(logprobs) != len(completion):
        problem = f"{len(completion)} completion ids came with {len(logprobs or [])} logprobs"
    elif not all(p is not None and math.isfinite(p) and p > _MISSING_LOGPROB for p in logprobs):
        problem = "a logprob is missing"
    elif (counts := usage(response)) != {"prompt_tokens": len(prompt), "completion_tokens": len(completion)}:
        problem = f"{len(prompt)} prompt ids and {len(completion)} completion ids disagree with the usage {counts}"
    return Tokens(prompt, completion, logprobs, problem)


def strip_unasked(request: JsonObject, response: JsonObject) -> None:
    """Take out the ids and logprobs that only we asked for."""
    choice = response["choices"][0]
    if not request.get("return_token_ids"):
        response.pop("prompt_token_ids", None)
        choice.pop("token_ids", None)
    if not request.get("logprobs") and "logprobs" in choice:
        choice["logprobs"] = None


def _ids(value: Any) -> list[int] | None:
    return value if type(value) is list and set(map(type, value)) <= {int} else None

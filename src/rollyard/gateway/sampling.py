"""The settings that a call is sampled with. Pure."""

from hashlib import blake2b

from rollyard.common.sampling import NEUTRAL
from rollyard.dialects.wire import without
from rollyard.schemas.base import JsonObject

TOKEN_LIMITS = ("max_completion_tokens", "max_tokens")
# Beside the neutral ones, what changes the tokens that can be sampled.
_OTHER_SETTINGS = (
    *TOKEN_LIMITS,
    "min_tokens",
    "n",
    "seed",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
    "thinking_token_budget",
    "typical_p",
)


def overridden(request: JsonObject, settings: JsonObject) -> JsonObject:
    """The token limit has two names, and an override of either replaces both."""
    if any(name in settings for name in TOKEN_LIMITS):
        request = {name: value for name, value in request.items() if name not in TOKEN_LIMITS}
    return request | settings


def with_own_seed(overrides: JsonObject, rollout: int, call: int) -> JsonObject:
    """One seed for a whole job would make all samples of a task alike. With these a run repeats, and they differ."""
    if type(overrides.get("seed")) is not int:
        return overrides
    return overrides | {"seed": derived_seed(overrides["seed"], rollout, call)}


def derived_seed(*numbers: int) -> int:
    """Below 2**31, which every engine takes."""
    return int.from_bytes(blake2b(repr(numbers).encode(), digest_size=4).digest()) >> 1


def completed(request: JsonObject) -> JsonObject:
    return request | {name: neutral for name, neutral in NEUTRAL.items() if request.get(name) is None}


def settings_in(request: JsonObject, overrides: JsonObject) -> JsonObject:
    names = (*NEUTRAL, *_OTHER_SETTINGS, *overrides)
    return {name: request[name] for name in names if request.get(name) is not None}


def token_limit(request: JsonObject) -> int | None:
    return next((request[name] for name in TOKEN_LIMITS if request.get(name) is not None), None)


def with_limit(request: JsonObject, limit: int | None) -> JsonObject:
    """Under the name that the request has for it. None takes the limit out."""
    if limit == token_limit(request):
        return request
    name = next((name for name in TOKEN_LIMITS if request.get(name) is not None), "max_tokens")
    changed = without(request, *TOKEN_LIMITS)
    if limit is not None:
        changed[name] = limit
        if type(least := request.get("min_tokens")) is int:
            changed["min_tokens"] = min(least, limit)
    return changed


def capped(request: JsonObject, tokens_left: int | None, *, chat: bool) -> JsonObject:
    if tokens_left is None:
        return request
    samples = request.get("n")
    each = max(1, tokens_left // (samples if type(samples) is int and samples > 0 else 1))
    usual_name = "max_completion_tokens" if chat else "max_tokens"
    name = next((name for name in TOKEN_LIMITS if request.get(name) is not None), usual_name)
    # A text completion that names no limit has one of 16.
    asked = request.get(name, None if chat else 16)
    return request if type(asked) is int and 0 <= asked <= each else overridden(request, {name: each})

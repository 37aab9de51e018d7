"""The steps that record a call. Pure."""

from rollyard.gateway import sampling
from rollyard.gateway.addressee import Addressee
from rollyard.gateway.engines import ENGINES, Tokens
from rollyard.gateway.flights import Flights
from rollyard.gateway.outcomes import Ask, Outcome
from rollyard.gateway.sampled import Choice
from rollyard.schemas.base import JsonObject


def steps_of(ask: Ask, outcome: Outcome, flights: Flights, seconds: float | None) -> list[JsonObject]:
    steps = _one_for_each_choice(ask, outcome, flights, seconds)
    return steps if ask.to.role == "policy" else [step | _not_the_policys(ask.to) for step in steps]


def _one_for_each_choice(ask: Ask, outcome: Outcome, flights: Flights, seconds: float | None) -> list[JsonObject]:
    model, sampled = flights.model, outcome.sampled
    step = {
        "kind": "model_call",
        "dialect": ask.dialect.name,
        "request": ask.request,
        "response": outcome.response,
        "dropped_fields": ask.dropped_fields,
        "auxiliary": ask.to.use.name if ask.to.role == "auxiliary" else None,
        "status": outcome.status,
        "engine": model and model.engine,
        "model": sampled and sampled.model,
        "sampling": outcome.settings,
        "image_digests": outcome.image_digests,
        "seconds": seconds,
    }
    if not sampled or not model:
        unanswered = Choice(Tokens(problem=f"the call failed with status {outcome.status}"))
        return [step | _choice_fields(0, unanswered, {}) | {"policy_version": flights.version}]
    step["logprobs_kind"] = model.logprobs_kind or ENGINES[model.engine].logprobs_kind
    pairs = zip(sampled.choices, sampled.reply["choices"], strict=True)
    return [
        step | _choice_fields(index, choice, given) | {"sampling": _in_force(outcome.settings, choice)}
        for index, (choice, given) in enumerate(pairs)
    ]


def _in_force(settings: JsonObject, choice: Choice) -> JsonObject:
    """A limit that is not a whole number went to the engine as it was."""
    is_as_sent = not isinstance(sampling.token_limit(settings), int | None)
    return settings if is_as_sent else sampling.with_limit(settings, choice.limit)


def _not_the_policys(to: Addressee) -> JsonObject:
    reason = f"it is a call to the {to.role} model {to.use.name}"
    return {"trainable": False, "untrainable_reason": reason, "break_cause": None}


def _choice_fields(index: int, choice: Choice, given: JsonObject) -> JsonObject:
    tokens = choice.tokens
    problem = tokens.problem or choice.weights_problem
    return {
        "choice": index,
        "prompt_token_ids": tokens.prompt,
        "completion_token_ids": tokens.completion,
        "completion_token_texts": tokens.texts,
        "logprobs": tokens.logprobs,
        "routed_experts": tokens.routed_experts and tokens.routed_experts.model_dump(),
        "policy_version": min(choice.versions.values(), default=None),
        "policy_versions": [span.model_dump() for span in choice.spans] if len(choice.spans) > 1 else [],
        "truncated": given.get("finish_reason") == "length",
        "break_cause": None if problem else choice.link.break_cause,
        "trainable": not problem,
        "untrainable_reason": problem,
    }

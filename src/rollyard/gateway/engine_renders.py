"""Generating from messages or text, which the engine turns into ids."""

import asyncio
import functools

from rollyard.dialects.wire import MISSHAPEN
from rollyard.gateway.context_limits import Limits
from rollyard.gateway.conversation.breaks import Link
from rollyard.gateway.conversation.memory import Context
from rollyard.gateway.endpoint import Answer, Endpoint, ModelFailure, parse_reply, without_key
from rollyard.gateway.engines import ENGINES, Tokens, usage
from rollyard.gateway.flights import Flights
from rollyard.gateway.sampled import Choice, Sampled
from rollyard.gateway.upstream import Upstream
from rollyard.schemas import experts
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.registry import Model
from rollyard.store.models.weights import Flight


async def generate(
    upstream: Upstream,
    flights: Flights,
    context: Context | None,
    request: JsonObject,
    *,
    chat: bool,
    is_only_a_cap: bool,
) -> Sampled:
    """With no ids to go on from, an interrupted call starts again. Only once, or a long one might never end."""
    route = "/chat/completions" if chat else "/completions"
    may_start_again = True
    while True:
        async with flights.next() as (flight, model):
            engine = ENGINES[model.engine]
            prepared = engine.prepare(request, chat=chat, experts_from=0 if model.routed_experts else None)
            try:
                async with asyncio.timeout(None) as cut_off:
                    if may_start_again:
                        _cut_off_at_interrupt(cut_off, flight)
                    endpoint, (answer, limits) = await upstream.complete(
                        model, flights.placement, route, prepared, is_only_a_cap=is_only_a_cap
                    )
            except TimeoutError:
                may_start_again = False
                continue
            finally:
                flight.on_interrupt = None
        sampled = await _read(endpoint, model, flight, context, request, answer)
        longest = max(choice.tokens.length for choice in sampled.choices)
        if limits.context_length and longest > limits.context_length:
            limits = limits._replace(context_length=await upstream.context_length_now(endpoint, model))
        _note_limits(sampled, limits)
        return sampled


def _note_limits(sampled: Sampled, limits: Limits) -> None:
    counts = usage(sampled.reply)
    for choice, given in zip(sampled.choices, sampled.reply["choices"], strict=True):
        tokens = choice.tokens
        choice.limit = limits.in_force(len(tokens.prompt) if tokens.prompt else counts.get("prompt_tokens"))
        if limits.max_tokens is None and given.get("finish_reason") == "length":
            # The engine chose the limit, and the reply shows it.
            only_count = counts.get("completion_tokens") if len(sampled.choices) == 1 else None
            choice.limit = only_count or len(tokens.completion or ()) or choice.limit
        if limits.context_length and tokens.length > limits.context_length:
            choice.limit = limits.max_tokens
            choice.tokens = tokens._replace(problem=_shifted(tokens, limits.context_length))


def _shifted(tokens: Tokens, context_length: int) -> str:
    return (
        f"its {tokens.length} tokens are more than the context's {context_length}, so the engine dropped some "
        "as it sampled: start it without --context-shift"
    )


def _cut_off_at_interrupt(cut_off: asyncio.Timeout, flight: Flight) -> None:
    flight.on_interrupt = functools.partial(cut_off.reschedule, 0)
    if flight.interrupted.is_set():
        flight.on_interrupt()


async def _read(
    endpoint: Endpoint, model: Model, flight: Flight, context: Context | None, request: JsonObject, answer: Answer
) -> Sampled:
    reply = parse_reply(answer.content)
    try:
        if not reply["choices"] or not all(isinstance(choice, dict) for choice in reply["choices"]):
            raise ValueError
        found = await ENGINES[model.engine].extract(request, reply, functools.partial(endpoint.ask, model))
    except (*MISSHAPEN, RollyardError) as error:
        raise unusable(model, answer.content, error) from None

    choices: list[Choice] = []
    for tokens in found:
        if any(choice.tokens.prompt == tokens.prompt for choice in choices):
            link = choices[0].link.for_another_choice()
        else:
            link = context.link(tokens.prompt) if context else Link()
        if tokens.routed_experts:
            tokens = tokens._replace(routed_experts=experts.since(tokens.routed_experts, link.covered))
        choices.append(Choice(tokens, link))
        choices[-1].add_flight(flight, len(tokens.completion or ()), list(tokens.versions))
    return Sampled(reply, choices, endpoint.answering_name(model))


def unusable(model: Model, content: bytes, error: Exception) -> ModelFailure:
    cause = f"{error}; " if isinstance(error, RollyardError) else ""
    return ModelFailure(f"the reply of model {model.name} cannot be used: {cause}{without_key(model, content)[:200]!r}")

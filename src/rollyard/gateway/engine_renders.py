"""Generating from messages or text, which the engine turns into ids."""

import asyncio
import functools

from rollyard.common import jsontext
from rollyard.dialects.wire import MISSHAPEN
from rollyard.gateway.conversation.memory import Context
from rollyard.gateway.endpoint import Answer, Endpoint, ModelFailure, parse_reply, without_key
from rollyard.gateway.engines import ENGINES, Refused
from rollyard.gateway.flights import Flights
from rollyard.gateway.sampled import Choice, Sampled
from rollyard.gateway.upstream import Upstream
from rollyard.schemas import experts
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.registry import Model
from rollyard.store.models.weights import Flight


async def generate(
    upstream: Upstream, flights: Flights, context: Context, request: JsonObject, *, chat: bool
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
                    endpoint, answer = await upstream.complete(model, flights.attempt, route, prepared)
            except TimeoutError:
                may_start_again = False
                continue
            finally:
                flight.on_interrupt = None
        if answer.status != 200:
            raise Refused(answer)
        return await _read(endpoint, model, flight, context, request, answer)


def _cut_off_at_interrupt(cut_off: asyncio.Timeout, flight: Flight) -> None:
    flight.on_interrupt = functools.partial(cut_off.reschedule, 0)
    if flight.interrupted.is_set():
        flight.on_interrupt()


async def _read(
    endpoint: Endpoint, model: Model, flight: Flight, context: Context, request: JsonObject, answer: Answer
) -> Sampled:
    reply = parse_reply(answer.content)
    try:
        if not reply["choices"] or not all(isinstance(choice, dict) for choice in reply["choices"]):
            raise ValueError
        found = await ENGINES[model.engine].extract(request, reply, functools.partial(_post, endpoint, model))
    except (*MISSHAPEN, RollyardError) as error:
        raise unusable(model, answer.content, error) from None

    choices: list[Choice] = []
    for tokens in found:
        is_sibling = any(choice.tokens.prompt == tokens.prompt for choice in choices)
        link = choices[0].link.for_another_choice() if is_sibling else context.link(tokens.prompt)
        if tokens.routed_experts:
            tokens = tokens._replace(routed_experts=experts.since(tokens.routed_experts, link.covered))
        choices.append(Choice(tokens, link))
        choices[-1].add_flight(flight, len(tokens.completion or ()), list(tokens.versions))
    return Sampled(reply, choices, endpoint.answering_name(model))


def unusable(model: Model, content: bytes, error: Exception) -> ModelFailure:
    cause = f"{error}; " if isinstance(error, RollyardError) else ""
    return ModelFailure(f"the reply of model {model.name} cannot be used: {cause}{without_key(model, content)[:200]!r}")


async def _post(endpoint: Endpoint, model: Model, route: str, body: JsonObject) -> JsonObject:
    answer = await endpoint.post(model, endpoint.url.removesuffix("/v1") + route, jsontext.dumps(body))
    return reply if isinstance(reply := parse_reply(answer.content), dict) else {}

"""Asking a model's engine, within the limits of its context."""

import asyncio
import functools

from rollyard.common import jsontext
from rollyard.common.ids import TokenIds
from rollyard.dialects.wire import MISSHAPEN, was_aborted
from rollyard.gateway import sampling
from rollyard.gateway.context_limits import Limits, Overflow, first_limit, send_within_context
from rollyard.gateway.endpoint import Answer, Endpoint, ModelFailure, NotListed, Refused, Served, parse_reply
from rollyard.gateway.engines import ENGINES, Generation, Segment
from rollyard.gateway.engines.call import Call, unless_interrupted
from rollyard.gateway.routing.router import Router
from rollyard.schemas.base import JsonObject
from rollyard.schemas.registry import Model
from rollyard.store.routing.placements import Placement, Placements

_PROBE_TOKENS = 8


class Upstream:
    def __init__(self, placements: Placements) -> None:
        self._router = Router(placements)

    async def close(self) -> None:
        await self._router.close()

    async def check(self, model: Model) -> None:
        ENGINES[model.engine].check(model)
        await asyncio.gather(*(_look_up(self._router.endpoint(url), model) for url in model.endpoints))

    async def complete(
        self, model: Model, placement: Placement | None, route: str, request: JsonObject, *, is_only_a_cap: bool = False
    ) -> tuple[Endpoint, tuple[Answer, Limits]]:
        """A call whose prompt the engine renders. Raises Overflow, Refused or ModelFailure."""
        engine, is_chat = ENGINES[model.engine], route == "/chat/completions"
        asked = sampling.token_limit(request)
        if asked is None and not is_chat:
            asked = engine.default_text_limit

        async def ask(endpoint: Endpoint) -> tuple[Answer, Limits]:
            served = await _served(endpoint, model)

            async def send(limit: int | None) -> Answer:
                body = sampling.with_limit(request, limit) | {"model": engine.model_field(served)}
                answer = await endpoint.post(model, endpoint.url + route, jsontext.dumps(body))
                if answer.status != 200:
                    raise Refused(answer)
                return answer

            if asked is not None and (type(asked) is not int or asked < 0):
                # What such a limit means is for the engine to say.
                return await send(asked), Limits(None, served.context_length)
            # A text completion whose limit is left out gets a short one.
            needs_limit = engine.needs_limit or (asked is not None and not is_chat)
            limit = first_limit(asked, served.context_length, needs_limit=needs_limit)
            limits = Limits(limit, served.context_length)
            return await send_within_context(send, limits, may_omit_limit=is_chat, is_only_a_cap=is_only_a_cap)

        engine.check(model)
        return await self._router.send(model, placement, ask, probe=functools.partial(_probe_with_text, model, route))

    async def generate(
        self, model: Model, placement: Placement | None, generation: Generation, interrupted: asyncio.Event
    ) -> tuple[Endpoint, Segment]:
        """One sample, from ids. Raises Overflow, Refused or ModelFailure.

        Within a second of `interrupted` being set, it stops the engine's work and returns what has been sampled.
        """

        async def ask(endpoint: Endpoint) -> Segment:
            served = endpoint.served(model)
            if not served or not served.holds(len(generation.prompt) + 1):
                served = await unless_interrupted(_served_now(endpoint, model), interrupted)
            if served is None or interrupted.is_set():
                return Segment([], [], "interrupted")
            try:
                return await _generate(Call(endpoint, model, served, interrupted), generation)
            except MISSHAPEN as error:
                raise ModelFailure(f"the reply of model {model.name} cannot be used: {error!r}") from None

        ENGINES[model.engine].check(model)
        probe = functools.partial(_probe_with_ids, model, generation)
        return await self._router.send(model, placement, ask, interrupted, probe)

    async def count_tokens(self, model: Model, request: JsonObject) -> int | None:
        """The length of the prompt that the engine would render. None if it does not say."""
        engine = ENGINES[model.engine]

        async def ask(endpoint: Endpoint) -> int | None:
            name = engine.model_field(await _served(endpoint, model))
            body = sampling.with_limit(request, None) | {"model": name}
            return await engine.count_tokens(body, functools.partial(endpoint.ask, model))

        engine.check(model)
        _, count = await self._router.send(model, None, ask)
        return count

    async def context_length_now(self, endpoint: Endpoint, model: Model) -> int | None:
        return (await _served_now(endpoint, model)).context_length


async def _generate(call: Call, generation: Generation) -> Segment:
    engine, prompt_tokens = ENGINES[call.model.engine], len(generation.prompt)
    context_length = call.served.context_length
    # Not left to the engine, which may have been started to cut such a prompt.
    if not call.served.holds(prompt_tokens + 1):
        raise Overflow(prompt_tokens, context_length)

    async def send(limit: int | None) -> Segment:
        settings = sampling.with_limit(generation.sampling, limit)
        return await engine.generate(call, generation._replace(sampling=settings))

    room = context_length - prompt_tokens if context_length else None
    limit = first_limit(generation.sampling.get("max_tokens"), room, needs_limit=engine.needs_limit)
    limits = Limits(limit or engine.fallback_limit, context_length)
    segment, limits = await send_within_context(send, limits, prompt_tokens, may_omit_limit=not engine.needs_limit)
    if limits.max_tokens is None and segment.finish == "length":
        return segment._replace(limit=len(segment.ids))
    return segment._replace(limit=limits.in_force(prompt_tokens))


async def _probe_with_text(model: Model, route: str, endpoint: Endpoint) -> bool:
    """By the route of the call that it goes with, since an engine may serve only that one."""
    prompt = {"messages": [{"role": "user", "content": "Hi"}]} if route == "/chat/completions" else {"prompt": "Hi"}
    name = ENGINES[model.engine].model_field(await _served_now(endpoint, model))
    answer = await endpoint.post(model, endpoint.url + route, jsontext.dumps(prompt | {"model": name, "max_tokens": 1}))
    try:
        return answer.status == 200 and not was_aborted(parse_reply(answer.content)["choices"][0])
    except MISSHAPEN:
        return False


async def _probe_with_ids(model: Model, generation: Generation, endpoint: Endpoint) -> bool:
    call = Call(endpoint, model, await _served_now(endpoint, model), asyncio.Event())
    prompt = TokenIds.of(generation.prompt[:_PROBE_TOKENS])
    short = Generation(prompt, {"max_tokens": 1}, generation.stop_token_ids, None)
    try:
        return (await _generate(call, short)).finish != "interrupted"
    except MISSHAPEN:
        return False


async def _served(endpoint: Endpoint, model: Model) -> Served:
    return endpoint.served(model) or await _served_now(endpoint, model)


async def _served_now(endpoint: Endpoint, model: Model) -> Served:
    """Since it was last asked, the engine may have been started again with a longer context."""
    try:
        return await _look_up(endpoint, model)
    except NotListed:
        if not model.served_name or model.engine == "sglang":
            raise
        # A key may be good for sampling only. If it is not even that, the call's own error says more.
        return Served(model.served_name, model.adapter)


async def _look_up(endpoint: Endpoint, model: Model) -> Served:
    served = ENGINES[model.engine].identify(model, await endpoint.list_models(model))
    endpoint.remember(model, served)
    return served

"""An admitted call: complete its request, generate, and record it before anyone sees the reply."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from rollyard.gateway import engine_renders, engines, estimate, metrics, outcomes, sampling, token_in
from rollyard.gateway.context_limits import Overflow
from rollyard.gateway.conversation.memory import Context, Memory
from rollyard.gateway.conversation.past import Past
from rollyard.gateway.endpoint import ModelFailure
from rollyard.gateway.engines import Refused
from rollyard.gateway.flights import Flights
from rollyard.gateway.outcomes import Ask, Outcome
from rollyard.gateway.rendering import Renderers
from rollyard.gateway.steps import steps_of
from rollyard.gateway.upstream import Upstream
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.registry import Model
from rollyard.store.redis.keys import AttemptId
from rollyard.store.steps.model_calls import Admission, Caller, Recording
from rollyard.store.store import Store

T = TypeVar("T")


class Pipeline:
    def __init__(self, store: Store, upstream: Upstream, renderers: Renderers, memory: Memory) -> None:
        self._store = store
        self._upstream = upstream
        self._renderers = renderers
        self._memory = memory

    async def admit(self, attempt: AttemptId, ask: Ask, digest: str, caller: Caller) -> tuple[Admission, Past]:
        past = self._memory.of(attempt)
        is_auxiliary = ask.to.role == "auxiliary"
        admission = await self._store.calls.admit(attempt, ask.to.use, digest, caller, past.last_entry, ask.to.role)
        self._memory.catch_up(attempt, past, admission.past)
        return admission, Past() if is_auxiliary else past

    async def run(self, ask: Ask, admission: Admission, past: Past) -> Outcome:
        flights = Flights(self._store, ask.to, admission.attempt, admission.placement)

        async def answer(ask: Ask) -> Outcome:
            try:
                return await self._answer(ask, admission, past, flights)
            except ModelFailure as failure:
                return outcomes.unavailable(ask, failure)

        if ask.refusal:
            outcome = outcomes.refused(ask, ask.refusal)
        else:
            ask, outcome = await _dropping_refused_effort(ask, answer, outcomes.refuses_effort)

        seconds = round(time.monotonic() - flights.started_at, 4) if flights.started_at else None
        steps = steps_of(ask, outcome, flights, seconds)
        is_policys = ask.to.role == "policy"
        sampled = outcome.sampled
        usage = engines.usage(sampled.reply) if sampled else {}
        if not ask.refusal:
            failed = bool(outcome.problem and outcome.problem.faulted)
            trainable = not is_policys or all(step["trainable"] for step in steps)
            name = flights.model.full_name if flights.model else ""
            metrics.count_call(name, seconds or 0, usage, failed=failed, trainable=trainable)
        versions = [pair for choice in sampled.choices for pair in choice.versions.items()] if sampled else []
        to_keep = b"" if ask.to.role == "auxiliary" else outcome.to_keep
        recording = Recording(steps, outcome.problem, usage, versions, to_keep, past.bookmarks)
        if not await self._store.calls.record(admission, recording):
            raise RollyardError("a retry has taken this call's place", ErrorCode.UNAVAILABLE)
        return outcome

    async def count_tokens(self, attempt: AttemptId, ask: Ask) -> Outcome:
        """Of the prompt that the same request would get. It takes no flight, so no weight update holds it up."""
        past = self._memory.of(attempt)
        tasks_sampling, notes = await self._store.calls.read_past(attempt, past.last_entry, ask.to.role)
        self._memory.catch_up(attempt, past, notes)
        flights = Flights(self._store, ask.to, attempt)
        overrides = sampling.overridden(ask.to.use.sampling, tasks_sampling)
        if ask.to.role == "auxiliary":
            past = Past()
        _, outcome = await _dropping_refused_effort(
            ask, lambda ask: self._count(ask, overrides, past, flights), outcomes.refuses_effort
        )
        return outcome

    async def _count(self, ask: Ask, overrides: JsonObject, past: Past, flights: Flights) -> Outcome:
        assert ask.dialect.token_count
        try:
            model = await flights.registered_model()
            request, context = _prepared(ask, model, overrides, past)
            if context and (call := await self._token_in(ask, model, flights, request)):
                count = len(await call.prompt(context))
            else:
                count = await self._engines_count(ask, model, request)
        except ModelFailure as failure:
            return outcomes.unavailable(ask, failure)
        except RollyardError as error:
            return outcomes.refused(ask, error)
        return Outcome(200, ask.dialect.token_count(count))

    async def _answer(self, ask: Ask, admission: Admission, past: Past, flights: Flights) -> Outcome:
        model = await flights.registered_model()
        overrides = sampling.overridden(ask.to.use.sampling, admission.sampling)
        overrides = sampling.with_own_seed(overrides, admission.attempt.number, admission.number)
        uncapped, context = _prepared(ask, model, overrides, past)
        request = sampling.capped(uncapped, admission.tokens_left, chat=ask.is_chat)
        is_only_a_cap = request is not uncapped and sampling.token_limit(uncapped) is None
        try:
            if context and (call := await self._token_in(ask, model, flights, request)):
                sampled = await call.generate(context)
            else:
                sampled = await engine_renders.generate(
                    self._upstream, flights, context, request, chat=ask.is_chat, is_only_a_cap=is_only_a_cap
                )
            outcome = outcomes.answered(ask, model, context, sampled)
        except Overflow as overflow:
            count = overflow.prompt_tokens or await self._engines_count(ask, model, request)
            outcome = outcomes.overflowed(ask, count, overflow.context_length)
        except Refused as refusal:
            outcome = outcomes.engines_error(ask, model, refusal.answer)
        except ModelFailure:
            raise
        except RollyardError as error:
            if error.code != ErrorCode.INVALID:
                raise
            outcome = outcomes.refused(ask, error)
        outcome.settings = sampling.settings_in(request, overrides)
        return outcome

    async def _token_in(self, ask: Ask, model: Model, flights: Flights, request: JsonObject) -> token_in.TokenIn | None:
        """None if the engine is to render the prompt."""
        if not (model.tokenizer and ask.is_chat and token_in.can_render(request)):
            return None
        renderer = await self._renderers.get(model.tokenizer, token_in.template_options(request))
        return token_in.TokenIn(self._upstream, flights, renderer, request)

    async def _engines_count(self, ask: Ask, model: Model, request: JsonObject) -> int:
        _, count = await _dropping_refused_effort(
            replace(ask, translated=request),
            lambda ask: self._upstream.count_tokens(model, ask.translated),
            is_refusal=lambda count: not count,
        )
        return count or estimate.prompt_tokens(request)


async def _dropping_refused_effort(
    ask: Ask, answer: Callable[[Ask], Awaitable[T]], is_refusal: Callable[[T], bool]
) -> tuple[Ask, T]:
    """Each chat template knows its own few levels of reasoning effort, and an agent cannot tell which."""
    result = await answer(ask)
    if outcomes.EFFORT in ask.translated and is_refusal(result):
        ask = ask.without_effort()
        result = await answer(ask)
    return ask, result


def _prepared(ask: Ask, model: Model, overrides: JsonObject, past: Past) -> tuple[JsonObject, Context | None]:
    """The request with every setting, and with our turns as they were sampled; and its place among earlier calls."""
    request = sampling.overridden(ask.translated, overrides)
    if model.engine == "openai":
        # A hosted model is never trained on, and may refuse fields that are not its own.
        return request, None
    context = Context(request, past)
    request = sampling.completed(request)
    if ask.is_chat:
        request["messages"] = context.conversation.messages
    return request, context

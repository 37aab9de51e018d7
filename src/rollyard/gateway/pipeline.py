"""An admitted call: complete its request, generate, and record it before anyone sees the reply."""

import time
from dataclasses import dataclass, field, replace

from rollyard.common import jsontext
from rollyard.dialects import Dialect
from rollyard.dialects.images import image_digests, media_problem
from rollyard.dialects.wire import MISSHAPEN, code_and_message, was_aborted, without
from rollyard.gateway import engine_renders, engines, estimate, metrics, sampling, token_in
from rollyard.gateway.addressee import Addressee
from rollyard.gateway.context_limits import Overflow
from rollyard.gateway.conversation.memory import Context, Memory
from rollyard.gateway.conversation.past import Past
from rollyard.gateway.endpoint import Answer, ModelFailure, parse_reply
from rollyard.gateway.engines import ENGINES, Refused, Tokens
from rollyard.gateway.flights import Flights
from rollyard.gateway.rendering import Renderers
from rollyard.gateway.sampled import Choice, Sampled
from rollyard.gateway.upstream import Upstream
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import HTTP_STATUS, ErrorCode, RollyardError
from rollyard.schemas.registry import Model
from rollyard.store.redis.keys import AttemptId
from rollyard.store.steps.model_calls import Admission, Caller, Problem, Recording
from rollyard.store.store import Store

# The agent's request was at fault; any other error is the model server's.
_AGENT_STATUSES = (400, 413, 422)
_ERROR_CHARACTERS = 500
_EFFORT = "reasoning_effort"


@dataclass(frozen=True)
class Ask:
    to: Addressee
    dialect: Dialect
    request: JsonObject
    """As the agent sent it."""
    translated: JsonObject = field(default_factory=dict)
    dropped_fields: list[str] = field(default_factory=list)
    refusal: RollyardError | None = None
    """Why the gateway will not send it on."""

    @property
    def is_chat(self) -> bool:
        return self.dialect.name != "completions"


@dataclass
class Outcome:
    status: int
    response: JsonObject
    retry_after: str | None = None
    problem: Problem | None = None
    sampled: Sampled | None = None
    settings: JsonObject = field(default_factory=dict)
    image_digests: list[str] | None = None
    to_keep: bytes = b""
    """For the attempt's later calls."""
    overflow: bool = False
    """The prompt left no room in the model's context, and `response` is the dialect's error for that."""


class Pipeline:
    def __init__(self, store: Store, upstream: Upstream, renderers: Renderers) -> None:
        self._store = store
        self._upstream = upstream
        self._renderers = renderers
        self._memory = Memory()

    async def admit(self, attempt: AttemptId, ask: Ask, digest: str, caller: Caller) -> tuple[Admission, Past]:
        past = self._memory.of(attempt)
        is_auxiliary = ask.to.role == "auxiliary"
        admission = await self._store.calls.admit(attempt, ask.to.use, digest, caller, past.last_entry, ask.to.role)
        self._memory.catch_up(attempt, past, admission.past)
        return admission, Past() if is_auxiliary else past

    async def run(self, ask: Ask, admission: Admission, past: Past) -> Outcome:
        flights = Flights(self._store, ask.to.use.name, admission.attempt)
        try:
            outcome = _refused(ask, ask.refusal) if ask.refusal else await self._answer(ask, admission, past, flights)
            if _refuses_effort(ask, outcome):
                translated = without(ask.translated, _EFFORT)
                ask = replace(ask, translated=translated, dropped_fields=sorted([*ask.dropped_fields, _EFFORT]))
                outcome = await self._answer(ask, admission, past, flights)
        except ModelFailure as failure:
            outcome = _unavailable(ask, failure)

        seconds = round(time.monotonic() - flights.started_at, 4) if flights.started_at else None
        steps = _steps(ask, outcome, flights, seconds)
        is_policys = ask.to.role == "policy"
        if not is_policys:
            steps = [step | _not_the_policys(ask.to) for step in steps]
        sampled = outcome.sampled
        usage = engines.usage(sampled.reply) if sampled else {}
        if not ask.refusal:
            failed = bool(outcome.problem and outcome.problem.faulted)
            trainable = not is_policys or all(step["trainable"] for step in steps)
            name = ask.to.use.name if flights.model else ""
            metrics.count_call(name, seconds or 0, usage, failed=failed, trainable=trainable)
        versions = [pair for choice in sampled.choices for pair in choice.versions.items()] if sampled else []
        to_keep = b"" if ask.to.role == "auxiliary" else outcome.to_keep
        if not await self._store.calls.record(admission, Recording(steps, outcome.problem, usage, versions, to_keep)):
            raise RollyardError("a retry has taken this call's place", ErrorCode.UNAVAILABLE)
        return outcome

    async def count_tokens(self, attempt: AttemptId, ask: Ask) -> Outcome:
        """Of the prompt that the same request would get. It takes no flight, so no weight update holds it up."""
        assert ask.dialect.token_count
        past = self._memory.of(attempt)
        tasks_sampling, notes = await self._store.calls.read_past(attempt, past.last_entry, ask.to.role)
        self._memory.catch_up(attempt, past, notes)
        flights = Flights(self._store, ask.to.use.name, attempt)
        try:
            model = await flights.registered_model()
            overrides = sampling.overridden(ask.to.use.sampling, tasks_sampling)
            request, context = _prepared(ask, model, overrides, Past() if ask.to.role == "auxiliary" else past)
            if context and (call := await self._token_in(ask, model, flights, request)):
                count = len(await call.prompt(context))
            else:
                count = await self._engines_count(model, attempt, request)
        except ModelFailure as failure:
            return _unavailable(ask, failure)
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
            outcome = _answered(ask, model, context, sampled)
        except Overflow as overflow:
            count = overflow.prompt_tokens or await self._engines_count(model, admission.attempt, request)
            outcome = _overflowed(ask, count, overflow.context_length)
        except Refused as refusal:
            outcome = _engines_error(ask, model, refusal.answer)
        except ModelFailure:
            raise
        except RollyardError as error:
            if error.code != ErrorCode.INVALID:
                raise
            outcome = _refused(ask, error)
        outcome.settings = sampling.settings_in(request, overrides)
        return outcome

    async def _token_in(self, ask: Ask, model: Model, flights: Flights, request: JsonObject) -> token_in.TokenIn | None:
        """None if the engine is to render the prompt."""
        if not (model.tokenizer and ask.is_chat and token_in.can_render(request)):
            return None
        renderer = await self._renderers.get(model.tokenizer, token_in.template_options(request))
        return token_in.TokenIn(self._upstream, flights, renderer, request)

    async def _engines_count(self, model: Model, attempt: AttemptId, request: JsonObject) -> int:
        return await self._upstream.count_tokens(model, attempt, request) or estimate.prompt_tokens(request)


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


def _refuses_effort(ask: Ask, outcome: Outcome) -> bool:
    """Each chat template knows its own few levels of reasoning effort, and an agent cannot tell which."""
    return outcome.status != 200 and _EFFORT in ask.translated and "effort" in _error_text(outcome.response).lower()


def _answered(ask: Ask, model: Model, context: Context | None, sampled: Sampled) -> Outcome:
    choices = sampled.reply["choices"]
    try:
        outcome = Outcome(200, ask.dialect.from_upstream(ask.request, sampled.reply), sampled=sampled)
    except (*MISSHAPEN, RollyardError) as error:
        raise engine_renders.unusable(model, jsontext.dumps(sampled.reply), error) from None
    outcome.image_digests = context.image_digests if context else image_digests(ask.translated)
    if problem := media_problem(ask.translated):
        for choice in sampled.choices:
            choice.tokens = choice.tokens._replace(problem=problem)
    if any(map(was_aborted, choices)):
        outcome.problem = Problem(f"model {model.name} aborted a call", faulted=True)
    elif context:
        kept = [
            context.to_keep(choice.tokens, given, choice.link, with_ids=bool(model.tokenizer))
            for choice, given in zip(sampled.choices, choices, strict=True)
        ]
        outcome.to_keep = jsontext.dumps(kept)
    return outcome


def _steps(ask: Ask, outcome: Outcome, flights: Flights, seconds: float | None) -> list[JsonObject]:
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
    step["logprobs_kind"] = ENGINES[model.engine].logprobs_kind
    pairs = zip(sampled.choices, sampled.reply["choices"], strict=True)
    return [
        step | _choice_fields(index, choice, given) | {"sampling": sampling.with_limit(outcome.settings, choice.limit)}
        for index, (choice, given) in enumerate(pairs)
    ]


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


def _refused(ask: Ask, refusal: RollyardError) -> Outcome:
    status = HTTP_STATUS[refusal.code]
    problem = Problem(f"the gateway refused a call: {_one_line(str(refusal))}")
    return Outcome(status, ask.dialect.error(status, refusal.code, str(refusal)), problem=problem)


def _overflowed(ask: Ask, prompt_tokens: int, context_length: int | None) -> Outcome:
    """Agents read both numbers, and expect the first to be no smaller, though it may be an estimate."""
    context_length = context_length or prompt_tokens - 1
    prompt_tokens = max(prompt_tokens, context_length)
    problem = Problem(
        f"a prompt of {prompt_tokens} tokens leaves no room for a reply: "
        f"the maximum context length of model {ask.to.use.name} is {context_length} tokens"
    )
    return Outcome(400, ask.dialect.overflow(prompt_tokens, context_length), problem=problem, overflow=True)


def _unavailable(ask: Ask, failure: ModelFailure) -> Outcome:
    return _failed(ask.to.use.name, 502, ask.dialect.error(502, "model_unavailable", str(failure)))


def _engines_error(ask: Ask, model: Model, answer: Answer) -> Outcome:
    body = parse_reply(answer.content)
    if not isinstance(body, dict):
        body = ask.dialect.error(answer.status, "upstream_error", answer.content[:10_000].decode(errors="replace"))
    if ENGINES[model.engine].is_policys_mistake(answer.status, body):
        # As a 400, which no SDK retries: sampling again would hide the mistake.
        text = f"the policy wrote a malformed tool call: {_error_text(body)}"
        return Outcome(
            400, ask.dialect.error(400, "malformed_tool_call", text), problem=Problem(text, policys_mistake=True)
        )
    if ask.dialect.restates_errors:
        body = ask.dialect.error(answer.status, *code_and_message(body))
    return _failed(model.name, answer.status, body, answer.retry_after)


def _failed(model: str, status: int, body: JsonObject, retry_after: str | None = None) -> Outcome:
    if status in _AGENT_STATUSES:
        problem = Problem(f"model {model} refused a call with status {status}: {_error_text(body)}")
    else:
        problem = Problem(f"a call to model {model} failed with status {status}: {_error_text(body)}", faulted=True)
    return Outcome(status, body, retry_after, problem)


def _error_text(body: JsonObject) -> str:
    _, message = code_and_message(body)
    return _one_line(message)


def _one_line(text: str) -> str:
    return " ".join(text[:_ERROR_CHARACTERS].split())

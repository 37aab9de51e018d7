"""An admitted call: wait for the weights, send it on, and record it before anyone sees the reply."""

import functools
import time
from dataclasses import dataclass, field

from rollyard.common import jsontext
from rollyard.dialects import Dialect
from rollyard.dialects.wire import MISSHAPEN, was_aborted
from rollyard.gateway import engines, metrics
from rollyard.gateway.endpoint import Answer, Endpoint, ModelFailure, parse_reply, without_key
from rollyard.gateway.engines import Tokens
from rollyard.gateway.upstream import Upstream
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import HTTP_STATUS, ErrorCode, RollyardError
from rollyard.schemas.registry import Model
from rollyard.schemas.spec import ModelUse
from rollyard.store.models.weights import View
from rollyard.store.redis.keys import AttemptId
from rollyard.store.redis.link import with_retries
from rollyard.store.steps.model_calls import Admission, Problem
from rollyard.store.store import Store

# The agent's request was at fault; any other error is the model server's.
_AGENT_STATUSES = (400, 413, 422)
_TOKEN_LIMITS = ("max_completion_tokens", "max_tokens")
_HOLD_SECONDS = 3
_ERROR_CHARACTERS = 500


@dataclass(frozen=True)
class Ask:
    use: ModelUse
    dialect: Dialect
    request: JsonObject
    """As the agent sent it."""
    translated: JsonObject
    refusal: RollyardError | None = None
    """Why the gateway will not send it on."""


@dataclass
class Outcome:
    status: int
    response: JsonObject
    retry_after: str | None = None
    choices: list[Tokens] = field(default_factory=list)
    usage: dict[str, int] = field(default_factory=dict)
    problem: Problem | None = None


class Pipeline:
    def __init__(self, store: Store, upstream: Upstream) -> None:
        self._store = store
        self._gate = store.replicas.gate
        self._upstream = upstream

    async def run(self, ask: Ask, admission: Admission) -> Outcome:
        if ask.refusal:
            return await self._refuse(ask, admission, ask.refusal)
        name, sampling = ask.use.name, _overridden(ask.use.sampling, admission.sampling)
        weights = self._gate.enter(name) or await self._wait_for_weights(name, admission.attempt)
        started, model = time.monotonic(), None
        try:
            try:
                if not (model := await with_retries(self._store.registry.get, name)):
                    raise ModelFailure(f"model {name!r} is not registered")
                outcome = await self._sample(ask, model, admission, _overridden(ask.translated, sampling))
            except ModelFailure as failure:
                outcome = _failed(name, 502, ask.dialect.error(502, "model_unavailable", str(failure)))
            weights_problem = await self._gate.problem(name, weights)
        finally:
            self._gate.leave(name)

        seconds = round(time.monotonic() - started, 4)
        details = {
            "policy_version": weights.version,
            "engine": model and model.engine,
            "sampling": sampling,
            "seconds": seconds,
        }
        steps = [step | details for step in _steps(ask, outcome, weights_problem)]
        failed = bool(outcome.problem and outcome.problem.faulted)
        trainable = all(step["trainable"] for step in steps)
        metrics.count_call(name if model else "", seconds, outcome.usage, failed=failed, trainable=trainable)
        return await self._record(admission, steps, outcome, weights)

    async def _refuse(self, ask: Ask, admission: Admission, refusal: RollyardError) -> Outcome:
        status = HTTP_STATUS[refusal.code]
        outcome = Outcome(
            status,
            ask.dialect.error(status, refusal.code, str(refusal)),
            choices=[Tokens(problem="the gateway refused the call")],
            problem=Problem(f"the gateway refused a call: {_one_line(str(refusal))}", faulted=False),
        )
        return await self._record(admission, _steps(ask, outcome), outcome, None)

    async def _record(
        self, admission: Admission, steps: list[JsonObject], outcome: Outcome, weights: View | None
    ) -> Outcome:
        if not await self._store.calls.record(admission, steps, outcome.problem, outcome.usage, weights):
            raise RollyardError("a retry has taken this call's place", ErrorCode.UNAVAILABLE)
        return outcome

    async def _wait_for_weights(self, name: str, attempt: AttemptId) -> View:
        while True:
            await self._store.calls.stop_clock(attempt, _HOLD_SECONDS)
            renew_at = time.monotonic() + _HOLD_SECONDS / 2
            while (left := renew_at - time.monotonic()) > 0:
                if weights := self._gate.enter(name):
                    try:
                        await self._store.calls.stop_clock(attempt, 0)
                    except BaseException:
                        self._gate.leave(name)
                        raise
                    return weights
                await self._gate.changed(left)

    async def _sample(self, ask: Ask, model: Model, admission: Admission, request: JsonObject) -> Outcome:
        chat = ask.dialect.name != "completions"

        async def send(request: JsonObject) -> tuple[Endpoint, Answer]:
            route = "/chat/completions" if chat else "/completions"
            prepared = engines.ENGINES[model.engine].prepare(request, chat=chat, experts_from=None)
            return await self._upstream.complete(model, admission.attempt, route, prepared)

        capped = _capped(request, admission.tokens_left, chat=chat)
        endpoint, answer = await send(capped)
        if answer.status == 400 and capped is not request and all(request.get(name) is None for name in _TOKEN_LIMITS):
            # The cap left more tokens than the context has room for, so the context will keep the call under it.
            endpoint, answer = await send(request)
        reply = parse_reply(answer.content)
        if answer.status != 200:
            text = answer.content[:10_000].decode(errors="replace")
            body = reply if isinstance(reply, dict) else ask.dialect.error(answer.status, "upstream_error", text)
            return _failed(model.name, answer.status, body, answer.retry_after)
        try:
            if not reply["choices"] or not all(isinstance(choice, dict) for choice in reply["choices"]):
                raise ValueError
            post = functools.partial(_post, endpoint, model)
            choices = await engines.ENGINES[model.engine].extract(request, reply, post)
            response = ask.dialect.from_upstream(ask.request, reply)
        except (*MISSHAPEN, RollyardError) as error:
            cause = f"{error}; " if isinstance(error, RollyardError) else ""
            excerpt = without_key(model, answer.content)[:200]
            raise ModelFailure(f"the reply of model {model.name} cannot be used: {cause}{excerpt!r}") from None
        outcome = Outcome(200, response, None, choices, engines.usage(reply))
        if any(map(was_aborted, reply["choices"])):
            outcome.problem = Problem(f"model {model.name} aborted a call", faulted=True)
        return outcome


def _steps(ask: Ask, outcome: Outcome, weights_problem: str | None = None) -> list[JsonObject]:
    return [
        {
            "kind": "model_call",
            "dialect": ask.dialect.name,
            "request": ask.request,
            "response": outcome.response,
            "status": outcome.status,
            "choice": index,
            "prompt_token_ids": tokens.prompt,
            "completion_token_ids": tokens.completion,
            "completion_token_texts": tokens.texts,
            "logprobs": tokens.logprobs,
            "policy_version": None,
            "trainable": not (tokens.problem or weights_problem),
            "untrainable_reason": tokens.problem or weights_problem,
            "engine": None,
            "sampling": {},
            "seconds": None,
        }
        for index, tokens in enumerate(outcome.choices)
    ]


def _failed(model: str, status: int, body: JsonObject, retry_after: str | None = None) -> Outcome:
    if status in _AGENT_STATUSES:
        problem = Problem(f"model {model} refused a call with status {status}: {_error_text(body)}", faulted=False)
    else:
        problem = Problem(f"a call to model {model} failed with status {status}: {_error_text(body)}", faulted=True)
    return Outcome(status, body, retry_after, [Tokens(problem=f"the call failed with status {status}")], {}, problem)


def _error_text(body: JsonObject) -> str:
    """OpenAI's errors have their message under `error`, and SGLang's at the top."""
    error = body.get("error", body)
    message = error.get("message") if isinstance(error, dict) else error
    return _one_line(message if isinstance(message, str) else jsontext.dumps(body).decode())


def _one_line(text: str) -> str:
    return " ".join(text[:_ERROR_CHARACTERS].split())


async def _post(endpoint: Endpoint, model: Model, route: str, body: JsonObject) -> JsonObject:
    answer = await endpoint.post(model, endpoint.url.removesuffix("/v1") + route, jsontext.dumps(body))
    return reply if isinstance(reply := parse_reply(answer.content), dict) else {}


def _overridden(request: JsonObject, sampling: JsonObject) -> JsonObject:
    """The token limit has two names, and an override of either replaces both."""
    if any(name in sampling for name in _TOKEN_LIMITS):
        request = {name: value for name, value in request.items() if name not in _TOKEN_LIMITS}
    return request | sampling


def _capped(request: JsonObject, tokens_left: int | None, *, chat: bool) -> JsonObject:
    if tokens_left is None:
        return request
    samples = request.get("n")
    each = max(1, tokens_left // (samples if type(samples) is int and samples > 0 else 1))
    usual_name = "max_completion_tokens" if chat else "max_tokens"
    name = next((name for name in _TOKEN_LIMITS if request.get(name) is not None), usual_name)
    # A text completion that names no limit has one of 16.
    asked = request.get(name, None if chat else 16)
    return request if type(asked) is int and 0 <= asked <= each else _overridden(request, {name: each})

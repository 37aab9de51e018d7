"""What a call asks for, and each way in which it can end. Pure."""

from dataclasses import dataclass, field, replace

from rollyard.common import jsontext
from rollyard.dialects import Dialect
from rollyard.dialects.images import image_digests, media_problem
from rollyard.dialects.wire import MISSHAPEN, REFUSAL_STATUSES, code_and_message, was_aborted, without
from rollyard.gateway import engine_renders
from rollyard.gateway.addressee import Addressee
from rollyard.gateway.conversation.memory import Context
from rollyard.gateway.endpoint import Answer, ModelFailure, parse_reply
from rollyard.gateway.engines import ENGINES
from rollyard.gateway.sampled import Sampled
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import HTTP_STATUS, RollyardError
from rollyard.schemas.registry import Model
from rollyard.store.steps.model_calls import Problem

_ERROR_CHARACTERS = 500
EFFORT = "reasoning_effort"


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

    def without_effort(self) -> "Ask":
        return replace(
            self, translated=without(self.translated, EFFORT), dropped_fields=sorted([*self.dropped_fields, EFFORT])
        )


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


def refuses_effort(outcome: Outcome) -> bool:
    # A 502 may quote what the model wrote.
    if outcome.status in (200, 502) or (outcome.problem and outcome.problem.policys_mistake):
        return False
    return "effort" in _error_text(outcome.response).lower()


def answered(ask: Ask, model: Model, context: Context | None, sampled: Sampled) -> Outcome:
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


def refused(ask: Ask, refusal: RollyardError) -> Outcome:
    status = HTTP_STATUS[refusal.code]
    problem = Problem(f"the gateway refused a call: {_one_line(str(refusal))}")
    return Outcome(status, ask.dialect.error(status, refusal.code, str(refusal)), problem=problem)


def overflowed(ask: Ask, prompt_tokens: int, context_length: int | None) -> Outcome:
    """Agents read both numbers, and expect the first to be no smaller, though it may be an estimate."""
    context_length = context_length or prompt_tokens - 1
    prompt_tokens = max(prompt_tokens, context_length)
    problem = Problem(
        f"a prompt of {prompt_tokens} tokens leaves no room for a reply: "
        f"for model {ask.to.use.name}, the maximum context length is {context_length} tokens"
    )
    return Outcome(400, ask.dialect.overflow(prompt_tokens, context_length), problem=problem, overflow=True)


def unavailable(ask: Ask, failure: ModelFailure) -> Outcome:
    return _failed(ask.to.use.name, 502, ask.dialect.error(502, "model_unavailable", str(failure)))


def engines_error(ask: Ask, model: Model, answer: Answer) -> Outcome:
    body = parse_reply(answer.content)
    if not isinstance(body, dict):
        body = ask.dialect.error(answer.status, "upstream_error", answer.content[:10_000].decode(errors="replace"))
    if ask.to.role == "policy" and ENGINES[model.engine].is_policys_mistake(answer.status, body):
        # As a 400, which no SDK retries: sampling again would hide the mistake.
        text = f"the policy wrote a malformed tool call: {_error_text(body)}"
        return Outcome(
            400, ask.dialect.error(400, "malformed_tool_call", text), problem=Problem(text, policys_mistake=True)
        )
    if ask.dialect.restates_errors:
        body = ask.dialect.error(answer.status, *code_and_message(body))
    return _failed(model.name, answer.status, body, answer.retry_after)


def _failed(model: str, status: int, body: JsonObject, retry_after: str | None = None) -> Outcome:
    if status in REFUSAL_STATUSES:
        problem = Problem(f"model {model} refused a call with status {status}: {_error_text(body)}")
    else:
        problem = Problem(f"a call to model {model} failed with status {status}: {_error_text(body)}", faulted=True)
    return Outcome(status, body, retry_after, problem)


def _error_text(body: JsonObject) -> str:
    _, message = code_and_message(body)
    return _one_line(message)


def _one_line(text: str) -> str:
    return " ".join(text[:_ERROR_CHARACTERS].split())

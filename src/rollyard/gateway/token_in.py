"""Generating from ids. The gateway renders a prompt as the last call's own ids, and then those of the new messages."""

import asyncio
import time
from dataclasses import dataclass, field

from rollyard.common.ids import TokenIds
from rollyard.dialects.turns import new_id
from rollyard.dialects.wire import MISSHAPEN, pick, without
from rollyard.gateway import sampling
from rollyard.gateway.context_limits import Overflow
from rollyard.gateway.conversation.breaks import Link
from rollyard.gateway.conversation.memory import Context
from rollyard.gateway.endpoint import ModelFailure
from rollyard.gateway.engines import Generation, Refused, Segment, Tokens
from rollyard.gateway.flights import Flights
from rollyard.gateway.rendering import Renderer
from rollyard.gateway.sampled import Choice, Sampled
from rollyard.gateway.upstream import Upstream
from rollyard.schemas import experts
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import RollyardError

_MOST_CHOICES = 128
_MOST_ABORTS = 3
_STOP_STRING_TOKENS = 64
# These ask for what only the engine's chat route can do: constrained decoding, another template, more logprobs,
# or a prompt cut to length.
_ONLY_THE_ENGINE = (
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "grammar",
    "json_schema",
    "regex",
    "ebnf",
    "functions",
    "documents",
    "chat_template",
    "echo",
    "prompt_logprobs",
    "top_logprobs",
    "truncate_prompt_tokens",
)
_NOT_SAMPLING = (
    *sampling.TOKEN_LIMITS,
    *_ONLY_THE_ENGINE,
    "model",
    "messages",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "chat_template_kwargs",
    "reasoning_effort",
    "continue_final_message",
    "add_generation_prompt",
    "logprobs",
    "return_token_ids",
    "n",
)


def can_render(request: JsonObject) -> bool:
    if any(request.get(name) for name in _ONLY_THE_ENGINE) or request.get("tool_choice") not in (None, "auto", "none"):
        return False
    if request.get("response_format") not in (None, {"type": "text"}):
        return False
    if request.get("add_generation_prompt") is False and not request.get("continue_final_message"):
        return False
    try:
        lists = [message["content"] for message in request["messages"] if isinstance(message.get("content"), list)]
        return all(part["type"] == "text" for parts in lists for part in parts)
    except MISSHAPEN:
        return False


def template_options(request: JsonObject) -> JsonObject:
    """As the engines hand them to a chat template."""
    options = request.get("chat_template_kwargs") or {}
    if not isinstance(options, dict):
        raise RollyardError("`chat_template_kwargs` must be an object")
    return pick(request, ["reasoning_effort"]) | options


@dataclass
class _Reply:
    """One choice, as far as it has been sampled."""

    choice: Choice
    ids: list[int] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    finish: str | None = None


class TokenIn:
    """One call."""

    def __init__(self, upstream: Upstream, flights: Flights, renderer: Renderer, request: JsonObject) -> None:
        self._upstream = upstream
        self._flights = flights
        self._renderer = renderer
        self._request = request
        self._tools = request.get("tools") or []
        self._count = _whole_number(request.get("n"), "n", 1, _MOST_CHOICES) or 1
        self._limit = _whole_number(sampling.token_limit(request), "max_tokens", 1, 2**31 - 1)
        self._seed = _whole_number(request.get("seed"), "seed", -(2**63), 2**63 - 1)
        stop = request.get("stop") or []
        self._stop: list[str] = [stop] if isinstance(stop, str) else stop
        if not isinstance(self._stop, list) or not all(isinstance(text, str) for text in self._stop):
            raise RollyardError("`stop` must be a string or a list of strings")
        stop_ids = request.get("stop_token_ids") or []
        if not isinstance(stop_ids, list) or not all(type(token_id) is int for token_id in stop_ids):
            raise RollyardError("`stop_token_ids` must be a list of whole numbers")
        self._model_name = ""

    async def generate(self, context: Context) -> Sampled:
        prompt = await self.prompt(context)
        first = context.link(prompt)
        links = [first] + [first.for_another_choice()] * (self._count - 1)
        tasks = [asyncio.create_task(self._sample(prompt, link, index)) for index, link in enumerate(links)]
        try:
            replies = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        sampled = sum(len(reply.ids) for reply in replies)
        body = {
            "id": new_id("chatcmpl"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self._model_name,
            "choices": [self._chat_choice(index, prompt, reply) for index, reply in enumerate(replies)],
            "usage": {
                "prompt_tokens": len(prompt),
                "completion_tokens": sampled,
                "total_tokens": len(prompt) + sampled,
            },
        }
        if self._request.get("return_token_ids"):
            body["prompt_token_ids"] = prompt.tolist()
        return Sampled(body, [reply.choice for reply in replies], self._model_name)

    async def prompt(self, context: Context) -> TokenIds:
        """In a thread, since a long text takes a while to tokenize."""
        renderer, conversation = self._renderer, context.conversation
        is_prefilled = bool(self._request.get("continue_final_message"))
        if not is_prefilled and (previous := context.previous_ids()):
            ids, prompt_length = previous
            prompt, completion = ids[:prompt_length], ids[prompt_length:].tolist()
            added = await asyncio.to_thread(
                renderer.extend, prompt, completion, conversation.messages, conversation.first_new, self._tools
            )
            if added is not None:
                return context.extended(ids, added)
        rendered = await asyncio.to_thread(
            renderer.render, conversation.messages, self._tools, continue_final_message=is_prefilled
        )
        return TokenIds.of(rendered)

    async def _sample(self, prompt: TokenIds, link: Link, index: int) -> _Reply:
        """A weight update may stop the engine. The reply then goes on from its own ids, in another segment."""
        reply, aborts = _Reply(Choice(link=link)), 0
        while not reply.finish:
            async with self._flights.next() as (flight, model):
                first_new = len(prompt) + len(reply.ids) - 1 if reply.ids else link.covered
                generation = Generation(
                    prompt=TokenIds.joined([prompt, TokenIds.of(reply.ids)]) if reply.ids else prompt,
                    sampling=self._settings(index, len(reply.ids)),
                    stop_token_ids=self._renderer.stop_token_ids,
                    experts_from=first_new if model.routed_experts else None,
                )
                try:
                    placement = self._flights.placement
                    endpoint, segment = await self._upstream.generate(model, placement, generation, flight.interrupted)
                except Overflow:
                    if not reply.ids:
                        raise
                    # The interrupt came at the context's end.
                    reply.finish, reply.choice.limit = "length", len(reply.ids)
                    break
                except Refused as refusal:
                    if not reply.ids:
                        raise
                    status = refusal.answer.status
                    raise ModelFailure(f"model {model.name} answered {status} when a reply was to go on") from None
            self._model_name = endpoint.answering_name(model)
            if segment.ids or segment.finish != "interrupted":
                reply.choice.limit = None if segment.limit is None else len(reply.ids) + segment.limit
                reply.ids += segment.ids
                reply.segments.append(segment)
                reply.choice.add_flight(flight, len(segment.ids), segment.versions)
            reply.finish = self._finish(reply, segment)
            if not reply.finish and not flight.interrupted.is_set():
                aborts += 1
                if aborts == _MOST_ABORTS:
                    raise ModelFailure(f"model {model.name} aborted a call {aborts} times")
        reply.choice.tokens = self._tokens(prompt, reply)
        return reply

    def _settings(self, index: int, sampled: int) -> JsonObject:
        settings = without(self._request, *_NOT_SAMPLING) | {"stop": self._stop}
        if self._limit is not None:
            settings["max_tokens"] = self._limit - sampled
        if type(least := settings.get("min_tokens")) is int:
            settings["min_tokens"] = max(0, least - sampled)
        if self._seed is not None and (index or sampled):
            # Or choices would be alike, and a segment would draw the same random numbers as the one before.
            settings["seed"] = sampling.derived_seed(self._seed, index, sampled)
        return {name: value for name, value in settings.items() if value is not None}

    def _finish(self, reply: _Reply, segment: Segment) -> str | None:
        if segment.finish != "interrupted":
            return segment.finish
        # The interrupt may have come between its last token and the engine's saying so.
        ids, limit = reply.ids, reply.choice.limit
        if ids and ids[-1] in self._renderer.stop_token_ids:
            return "stop"
        return "length" if limit is not None and len(ids) >= limit else None

    def _tokens(self, prompt: TokenIds, reply: _Reply) -> Tokens:
        segments = reply.segments
        parts = [segment.routed_experts for segment in segments if segment.routed_experts]
        routed = experts.since(experts.joined(parts), reply.choice.link.covered) if parts else None
        return Tokens(
            prompt=prompt,
            completion=reply.ids,
            logprobs=[logprob for segment in segments for logprob in segment.logprobs],
            problem=next((segment.problem for segment in segments if segment.problem), None),
            texts=self._renderer.spell(reply.ids),
            routed_experts=routed,
        )

    def _chat_choice(self, index: int, prompt: TokenIds, reply: _Reply) -> JsonObject:
        request, tokens = self._request, reply.choice.tokens
        tools = [] if request.get("tool_choice") == "none" else self._tools
        turn = self._renderer.parse(prompt, reply.ids, tools, self._stop)
        if request.get("parallel_tool_calls") is False:
            del turn.calls[1:]
        texts = tokens.texts or []
        ending = "".join(texts[-_STOP_STRING_TOKENS:])
        choice: JsonObject = {
            "index": index,
            "message": turn.message(),
            "logprobs": None,
            "finish_reason": "tool_calls" if turn.calls and reply.finish == "stop" else reply.finish,
            "stop_reason": next((text for text in self._stop if text in ending), None),
        }
        if request.get("logprobs"):
            entries = [
                {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
                for text, logprob in zip(texts, tokens.logprobs or [], strict=False)
            ]
            choice["logprobs"] = {"content": entries}
        if request.get("return_token_ids"):
            choice["token_ids"] = reply.ids
        return choice


def _whole_number(value: object, name: str, least: int, most: int) -> int | None:
    if value is None or (type(value) is int and least <= value <= most):
        return value
    raise RollyardError(f"`{name}` must be a whole number from {least:,} to {most:,}")

"""Fitting a reply into what its prompt leaves of the model's context."""

import math
import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

from rollyard.dialects.wire import OVERFLOW_CODE, REFUSAL_STATUSES, code_and_message
from rollyard.gateway.endpoint import Answer, Refused, parse_reply

T = TypeVar("T")

# Further on, an error may quote the conversation, which can hold any words.
_MESSAGE_CHARACTERS = 400
_CONTEXT_LENGTH = re.compile(
    r"maximum context length is (\d+)"  # vLLM, SGLang and OpenAI
    r"|(?:max_model_len=|maximum model length of )(\d+)"  # vLLM
    r"|available context size \((\d+)"  # llama.cpp
    r"|exceed the configured limit of (\d+)"  # OpenAI
)
_PROMPT_TOKENS = re.compile(
    r"(?:contains|fills it with|has) (\d+) input tokens|prompt \(length (\d+)\)"  # vLLM
    r"|Input length \((\d+)|(\d+) tokens from the input"  # SGLang
    r"|request \((\d+) tokens\)"  # llama.cpp
    r"|resulted in (\d+) tokens|\((\d+) in (?:the messages|your prompt), \d+ (?:in|for) the completion"  # OpenAI
)
_LONGEST_REPLY = re.compile(r"supports at most (\d+) completion tokens")  # SGLang and OpenAI
# vLLM's front end in Python stops counting once a prompt is too long.
_PROMPT_ALONE = re.compile(r"even without any output tokens|characters \(more than")


class Overflow(Exception):
    """The prompt leaves no room for a reply. An engine need not give either number."""

    def __init__(self, prompt_tokens: int | None, context_length: int | None) -> None:
        super().__init__(f"the prompt's {prompt_tokens} tokens leave no room in a context length of {context_length}")
        self.prompt_tokens = prompt_tokens
        self.context_length = context_length


class Limits(NamedTuple):
    """What bounds a reply's length. None is no bound, or none that is known."""

    max_tokens: int | None
    """As the engine is sent it."""
    context_length: int | None

    def in_force(self, prompt_tokens: int | None) -> int | None:
        """vLLM and llama.cpp end a reply at the context's end, whatever limit they were sent."""
        if self.context_length is None or prompt_tokens is None or prompt_tokens >= self.context_length:
            return self.max_tokens
        room = self.context_length - prompt_tokens
        return room if self.max_tokens is None else min(self.max_tokens, room)


class _Complaint(NamedTuple):
    """What an engine said when it refused a call for its length."""

    context_length: int | None = None
    prompt_tokens: int | None = None
    longest_reply: int | None = None
    is_prompt_alone: bool = False


def first_limit(asked: int | None, room: int | None, *, needs_limit: bool) -> int | None:
    """The limit to send. `room` may be too large, if the prompt has not been counted."""
    if room is None or (asked is not None and asked < room):
        return asked
    return room if needs_limit else None


async def send_within_context(
    send: Callable[[int | None], Awaitable[T]],
    limits: Limits,
    prompt_tokens: int | None = None,
    *,
    may_omit_limit: bool,
    is_only_a_cap: bool = False,
) -> tuple[T, Limits]:
    """Sends a call, and again with a lower limit whenever the engine refuses it for its length. Raises Overflow.

    `is_only_a_cap`: nobody asked for the limit but `model.maxTokens`, so it is taken for the cause of any 400.
    """
    while True:
        try:
            return await send(limits.max_tokens), limits
        except Refused as refusal:
            complaint = _complaint(refusal.answer)
            if not complaint and is_only_a_cap and limits.max_tokens and refusal.answer.status == 400:
                complaint = _Complaint()
            if not complaint:
                raise
            # The engine's count comes first, since it includes any tokens that it reserves.
            prompt_tokens = complaint.prompt_tokens or prompt_tokens
            context_length = complaint.context_length or limits.context_length
            room = context_length - (prompt_tokens or 0) if context_length else math.inf
            if room <= 0 or complaint.is_prompt_alone or limits.max_tokens is None:
                raise Overflow(prompt_tokens, context_length) from None
            if (lower := min(room, complaint.longest_reply or room)) < limits.max_tokens:
                limits = Limits(int(lower), context_length)
            elif may_omit_limit and limits.max_tokens:
                # The limit was more than the room, so the context will keep the reply under it.
                limits = Limits(None, context_length)
            else:
                raise


def _complaint(answer: Answer) -> _Complaint | None:
    body = parse_reply(answer.content)
    if answer.status not in REFUSAL_STATUSES or not isinstance(body, dict):
        return None
    code, message = code_and_message(body)
    message = message[:_MESSAGE_CHARACTERS]
    context_length, longest_reply = _number(_CONTEXT_LENGTH, message), _number(_LONGEST_REPLY, message)
    if not (context_length or longest_reply or code == OVERFLOW_CODE):
        return None
    is_prompt_alone = bool(_PROMPT_ALONE.search(message))
    return _Complaint(context_length, _number(_PROMPT_TOKENS, message), longest_reply, is_prompt_alone)


def _number(pattern: re.Pattern[str], message: str) -> int | None:
    found = pattern.search(message)
    return int(next(digits for digits in found.groups() if digits)) if found else None

"""Reading replies in the format that a chat template shows for reasoning and tool calls."""

import json
import re
from collections.abc import Collection, Sequence

from rollyard.common.prefixes import shared_length
from rollyard.dialects.call_syntax import SYNTAXES, CallFormat
from rollyard.dialects.turns import ToolCall, Turn
from rollyard.gateway.rendering import probes
from rollyard.gateway.rendering.template import Template
from rollyard.gateway.rendering.tokenizer import before_stop
from rollyard.schemas.base import JsonObject

_TAG = r"(<[^<>\n]+>|\[/?[A-Z_]+\])"
_REASONING_TAGS = re.compile(rf"{_TAG}\s*{probes.REASONING}\s*{_TAG}")
# Enough to hold an opening tag, however it is tokenized, and the white space after it.
_PROMPT_END_TOKENS = 32


class TemplateReader:
    def __init__(self, template: Template, stop_ids: Collection[int]) -> None:
        self._tokenizer = template.tokenizer
        self._reasoning_tags = _reasoning_tags(template)
        self.call_format = _call_format(template, stop_ids)
        call_sample = self._tokenizer.encode(_written_call(template, stop_ids))
        tags = self._tokenizer.encode("".join(self._reasoning_tags or ()))
        self._hidden_ids = self._tokenizer.special_ids - {*call_sample, *tags}

    def read(self, prompt: Sequence[int], reply: list[int], tools: list[JsonObject]) -> Turn:
        text = self._tokenizer.decode([token_id for token_id in reply if token_id not in self._hidden_ids])
        turn = Turn(text=text)
        if self._reasoning_tags:
            opener, closer = self._reasoning_tags
            prompt_end = self._tokenizer.decode(list(prompt[-_PROMPT_END_TOKENS:]))
            if prompt_end.rstrip().endswith(opener) or text.lstrip().startswith(opener):
                reasoning, _, answer = text.lstrip().removeprefix(opener).partition(closer)
                turn = Turn(reasoning.strip(), answer.strip())
        if tools and self.call_format:
            before_calls, turn.calls = self.call_format.read(turn.text, tools)
            if turn.calls:
                turn.text = before_calls.strip()
        return turn


def is_probe_call(calls: list[ToolCall]) -> bool:
    return [(call.name, json.loads(call.arguments)) for call in calls] == [(probes.TOOL_NAME, probes.ARGUMENTS)]


def _reasoning_tags(template: Template) -> tuple[str, str] | None:
    text = template.finished([probes.USER, probes.with_reasoning(probes.TEXT_REPLY)], [])
    if found := _REASONING_TAGS.search(text):
        return found[1], found[2]
    # Some templates only open the reasoning, or only cut it out of the history.
    if "think>" in str(template.tokenizer.pretrained.chat_template):
        return "<think>", "</think>"
    return None


def _written_call(template: Template, stop_ids: Collection[int]) -> str:
    """The probe's call as a model would write it: from where it differs from a reply of text, to the turn's end."""
    tokenizer = template.tokenizer
    with_text = tokenizer.encode(template.finished([probes.USER, probes.TEXT_REPLY], probes.TOOLS))
    with_call = tokenizer.encode(template.finished([probes.USER, probes.CALL_REPLY], probes.TOOLS))
    start = shared_length(with_text, with_call)
    # Some templates close every reply with a tag before the stop token.
    endings = {*stop_ids, *tokenizer.tag_ids.intersection(before_stop(with_text[start:], stop_ids)[-1:])}
    return tokenizer.decode(before_stop(with_call[start:], endings)).strip()


def _call_format(template: Template, stop_ids: Collection[int]) -> CallFormat | None:
    """The one that reads the probe's call back."""
    written = _written_call(template, stop_ids)
    opener = re.match(_TAG, written)
    closer = re.search(f"{_TAG}$", written)
    for syntax in SYNTAXES:
        candidate = CallFormat(opener[0] if opener else "", closer[0] if closer else "", syntax)
        _, calls = candidate.read(written, probes.TOOLS)
        if is_probe_call(calls):
            return candidate
    return None

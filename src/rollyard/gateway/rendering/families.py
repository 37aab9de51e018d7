"""The `renderers` library's code for a family of models, chosen by what a tokenizer's template does.

The library goes by a model's name, which says nothing of a checkpoint's folder or of a fine-tune's edited template.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import renderers
from renderers.base import MODEL_RENDERER_MAP

from rollyard.common.prefixes import shared_length
from rollyard.dialects.call_syntax import new_call, xml_function
from rollyard.dialects.turns import ToolCall, Turn
from rollyard.gateway.rendering import probes
from rollyard.gateway.rendering.extension import Extender
from rollyard.gateway.rendering.harmony import HarmonyParser
from rollyard.gateway.rendering.reading import is_probe_call
from rollyard.gateway.rendering.template import Template, normalized
from rollyard.gateway.rendering.tokenizer import before_stop
from rollyard.schemas.base import JsonObject

# Engines pass on a call to an unknown tool, or with an argument of the wrong type, for the agent to refuse.
_CALLED = ("ok", "unknown_tool", "invalid_json")
# Each is a reply, the messages that follow it, and the tools on offer.
_EXCHANGES = [
    (probes.TEXT_REPLY, [probes.USER], []),
    (probes.TEXT_REPLY, [probes.USER, probes.USER], probes.TOOLS),
    (probes.CALL_REPLY, [probes.TOOL_RESULT], probes.TOOLS),
    (probes.CALL_REPLY, [probes.TOOL_RESULT, probes.TOOL_RESULT, probes.USER], probes.TOOLS),
]


class Family:
    def __init__(self, name: str, library: Any, template: Template, stop_ids: Collection[int]) -> None:
        self.name = name
        self.stop_ids = {*stop_ids, *library.get_stop_token_ids()}
        self._library = library
        self._template = template
        self._tokenizer = template.tokenizer

    def read(self, prompt: Sequence[int], reply: list[int], ending: list[int], tools: list[JsonObject]) -> Turn:
        """`ending` is the stop token after the reply, if there was one."""
        parsed = self._library.parse_response(reply + ending, tools=tools or None, prompt_ids=self._last_turn(prompt))
        turn = Turn((parsed.reasoning_content or "").strip(), parsed.content.strip())
        if not parsed.tool_calls:
            # The library trims the text, though a reply that continues a message may begin with a space.
            whole = self._tokenizer.decode(reply)
            if whole.strip() == turn.text:
                turn.text = whole
            return turn
        if tools:
            with suppress(ValueError):
                turn.calls = [_call(attempt, tools) for attempt in parsed.tool_calls]
                return turn
        if span := parsed.tool_calls[0].token_span:
            attempts = self._tokenizer.decode(reply[span[0] :])
        else:
            attempts = "\n".join(attempt.raw for attempt in parsed.tool_calls)
        turn.text = f"{turn.text}\n{attempts}".strip()
        return turn

    def bridge(
        self, prompt: Sequence[int], completion: list[int], new: list[JsonObject], tools: list[JsonObject]
    ) -> list[int] | None:
        """The ids to append, or None if the library declines."""
        # Only these roles are compared with the template.
        if not all(message["role"] in ("user", "tool") for message in new):
            return None
        last_turn = self._last_turn(prompt)
        kept = last_turn + completion
        bridged = self._library.bridge_to_next_turn(last_turn, completion, new, tools=tools or None)
        if bridged is None or bridged.token_ids[: len(kept)] != kept:
            return None
        return list(bridged.token_ids[len(kept) :])

    def reads_the_template(self) -> bool:
        """Whether replies that the template wrote are read back as they were given."""
        for reply in (probes.TEXT_REPLY, probes.CALL_REPLY):
            prompt, written, ending = self._sample(reply, probes.TOOLS)
            turn = self.read(prompt, written, ending, probes.TOOLS)
            reasoning = probes.REASONING if probes.REASONING in self._tokenizer.decode(written) else ""
            if (turn.reasoning, turn.text.strip()) != (reasoning, reply["content"]):
                return False
        return is_probe_call(turn.calls)

    def writes_as_the_template(self) -> bool:
        """Whether first prompts and extensions have the very ids that the template gives."""
        extender = Extender(self._template, self.stop_ids)
        for reply, new, tools in _EXCHANGES:
            prompt, written, ending = self._sample(reply, tools)
            if self._library.render_ids([probes.USER], tools=tools or None, add_generation_prompt=True) != prompt:
                return False
            messages = [probes.USER, reply, *new]
            # Where a turn has no closer, the model stops at the first token of the next.
            completion = written + (ending or (extender.extend(written, messages, 2, tools) or [])[:1])
            expected = extender.extend(completion, messages, 2, tools)
            if expected is None or self.bridge(prompt, completion, [normalized(m) for m in new], tools) != expected:
                return False
        return True

    def _sample(self, reply: JsonObject, tools: list[JsonObject]) -> tuple[list[int], list[int], list[int]]:
        """A prompt, then the reply and its stop token as a model that follows the template would sample them."""
        prompt = self._template.prompt([probes.USER], tools)
        prompt_ids = self._tokenizer.encode(prompt)
        finished = self._template.finished([probes.USER, probes.with_reasoning(reply)], tools)
        if finished.startswith(prompt):
            ids = self._tokenizer.encode(finished.removeprefix(prompt))
        else:
            # The prompt turns reasoning off, with an empty block that the finished turn may not have.
            ids = self._tokenizer.encode(self._template.finished([probes.USER, reply], tools))
            ids = ids[shared_length(prompt_ids, ids) :]
        written = before_stop(ids, self.stop_ids)
        return prompt_ids, written, ids[len(written) :][:1]

    def _last_turn(self, prompt: Sequence[int]) -> list[int]:
        """The library copies the prompt several times over, and needs only its end."""
        for position in reversed(range(len(prompt))):
            if prompt[position] in self.stop_ids:
                return list(prompt[position:])
        return list(prompt)


def recognize(template: Template, stop_ids: Collection[int]) -> tuple[Family | None, bool]:
    """The family that reads this template's replies, and whether it also writes as the template does."""
    readers = []
    for family in _candidates(template, stop_ids):
        # Another family's code may raise anything at this template's output.
        with suppress(Exception):
            if family.reads_the_template():
                readers.append(family)
                if family.writes_as_the_template():
                    return family, True
    return (readers[0] if readers else None), False


def _candidates(template: Template, stop_ids: Collection[int]) -> Iterator[Family]:
    for name in dict.fromkeys(MODEL_RENDERER_MAP.values()):
        defaults = renderers.config_from_name(name)
        known = renderers.template_field_names(defaults)
        given = {key: value for key, value in template.kwargs.items() if key in known}
        # The sizes of one family differ in whether they think unless told otherwise.
        variants = [given, {"enable_thinking": False} | given] if "enable_thinking" in known else [given]
        for settings in variants:
            try:
                if name == "gpt-oss":
                    library = HarmonyParser(template.tokenizer.pretrained)
                else:
                    config = type(defaults)(thinking_retention="all", **settings)
                    library = renderers.create_renderer(template.tokenizer.pretrained, config)
            except (AssertionError, ValueError, KeyError):
                continue  # The tokenizer lacks this family's tokens, or the family refuses these settings.
            yield Family(name, library, template, stop_ids)


def _call(attempt: Any, tools: list[JsonObject]) -> ToolCall:
    """Raises ValueError if it is malformed."""
    if attempt.status not in _CALLED:
        raise ValueError(attempt.status)
    body = attempt.raw.strip()
    if body.startswith("<function="):
        # The library trims each value of this syntax, which would take the indentation off an edit to code.
        return xml_function(body, tools)[0]
    return new_call(attempt.name, attempt.arguments)

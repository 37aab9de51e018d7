"""A renderer for any chat template, which leaves to the `renderers` library what the library is seen to get right."""

from collections.abc import Sequence
from contextlib import suppress

from rollyard.dialects.turns import Turn
from rollyard.gateway.rendering.extension import Extender, turn_closers
from rollyard.gateway.rendering.families import recognize
from rollyard.gateway.rendering.reading import TemplateReader
from rollyard.gateway.rendering.template import Template, normalized
from rollyard.gateway.rendering.tokenizer import before_stop
from rollyard.schemas.base import JsonObject


class TemplateRenderer:
    """See `Renderer`."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._tokenizer = template.tokenizer
        stop_ids = self._tokenizer.end_ids | turn_closers(template)
        self._family, self.bridges = recognize(template, stop_ids)
        self.stop_token_ids = sorted(self._family.stop_ids if self._family else stop_ids)
        self._extender = Extender(template, self.stop_token_ids)
        self._reader = TemplateReader(template, self.stop_token_ids)
        self.family = self._family.name if self._family else None
        self.reads_calls = bool(self._family or self._reader.call_format)

    def render(
        self, messages: list[JsonObject], tools: list[JsonObject] | None, *, continue_final_message: bool = False
    ) -> list[int]:
        write = self._template.unfinished if continue_final_message else self._template.prompt
        return self._tokenizer.encode(write(messages, tools or []))

    def extend(
        self,
        prompt: Sequence[int],
        completion: list[int],
        messages: list[JsonObject],
        first_new: int,
        tools: list[JsonObject] | None,
    ) -> list[int] | None:
        if self._family and self.bridges:
            # If the library fails, the template has the last word on what is wrong with the messages.
            with suppress(Exception):
                new = [normalized(message) for message in messages[first_new:]]
                if (bridged := self._family.bridge(prompt, completion, new, tools or [])) is not None:
                    return bridged
        return self._extender.extend(completion, messages, first_new, tools or [])

    def parse(
        self, prompt: Sequence[int], completion: list[int], tools: list[JsonObject] | None, stop: list[str]
    ) -> Turn:
        reply = before_stop(completion, self.stop_token_ids)
        ending = completion[len(reply) :][:1]
        if stop:
            text = self._tokenizer.decode(reply)
            if positions := [text.index(string) for string in stop if string and string in text]:
                # A stop string may begin inside a token. These ids are only read, and never recorded.
                reply = self._tokenizer.encode(text[: min(positions)])
                ending = []
        if self._family:
            # A policy may write anything, such as JSON nested too deep for the library.
            with suppress(Exception):
                return self._family.read(prompt, reply, ending, tools or [])
        return self._reader.read(prompt, reply, tools or [])

    def spell(self, ids: list[int]) -> list[str]:
        return list(map(self._tokenizer.spell, ids))

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)

"""Extending a prompt with any chat template.

The template renders a short conversation: a stand-in for the last reply, then the new messages. What follows the
stand-in is what would follow the real reply. The history is never looked at, so the template may rewrite it freely.
"""

import uuid
from collections.abc import Collection
from itertools import takewhile

from rollyard.common.prefixes import shared_length
from rollyard.gateway.rendering import probes
from rollyard.gateway.rendering.template import Template, normalized
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import RollyardError

# All that the stand-in says. Random, so that no message holds it.
_MARK = f"Mark{uuid.uuid4().hex}"


class Extender:
    def __init__(self, template: Template, stop_ids: Collection[int]) -> None:
        self._template = template
        self._tokenizer = template.tokenizer
        self._stop_ids = stop_ids
        self._stop_texts = [text for token_id in stop_ids if (text := self._tokenizer.decode([token_id]))]
        self._needs_history = self._numbers_turns()

    def extend(
        self, completion: list[int], messages: list[JsonObject], first_new: int, tools: list[JsonObject]
    ) -> list[int] | None:
        history = messages[: first_new - 1] if self._needs_history else _opening(messages)
        found = self._after_reply(history, messages[first_new - 1], messages[first_new:], tools)
        if found is None:
            return None
        text, turn_has_closer = found
        ids = self._tokenizer.encode(text)
        if ids and completion and completion[-1] in self._stop_ids:
            # A model may have several tokens that close a turn. Where turns have no closer, as in GLM, it stops at
            # the tag of the role that it expects next, and that stands in for no other role's.
            closed = turn_has_closer and ids[0] in self._tokenizer.tag_ids
            if closed or ids[0] == completion[-1]:
                return ids[1:]
        return ids

    def _after_reply(
        self, history: list[JsonObject], reply: JsonObject, new: list[JsonObject], tools: list[JsonObject]
    ) -> tuple[str, bool] | None:
        """The text from the end of the reply's own words on, and whether it starts with a token that closes turns."""
        conversation = [*history, _stand_in(reply)]
        _, marked, ending = self._template.finished(conversation, tools).rpartition(_MARK)
        _, still_marked, continued = self._template.prompt([*conversation, *new], tools).rpartition(_MARK)
        stops = [ending.index(stop) for stop in self._stop_texts if stop in ending]
        # Such as the closing tag of a tool call, which the model has written itself.
        rest_of_reply = ending[: min(stops)] if stops else ending
        if not (marked and still_marked and continued.startswith(rest_of_reply)):
            return None
        return continued.removeprefix(rest_of_reply), bool(stops)

    def _numbers_turns(self) -> bool:
        """Whether what follows a reply depends on the turns before it."""
        for reply, answer, tools in [
            (probes.TEXT_REPLY, probes.USER, []),
            (probes.CALL_REPLY, probes.TOOL_RESULT, probes.TOOLS),
        ]:
            try:
                early = self._after_reply([probes.USER], reply, [answer], tools)
                late = self._after_reply([probes.USER, reply, answer], reply, [answer], tools)
            except RollyardError:
                return True
            if early != late:
                return True
        return False


def turn_closers(template: Template) -> set[int]:
    """The token that ends the model's turn in this template, which need not be the tokenizer's end-of-text token."""
    tokenizer = template.tokenizer
    conversation = [probes.USER, probes.TEXT_REPLY]
    as_last = tokenizer.encode(template.finished(conversation, []).rpartition(probes.ANSWER)[2])
    as_history = tokenizer.encode(template.prompt([*conversation, probes.USER], []).rpartition(probes.ANSWER)[2])
    in_both = as_last[: shared_length(as_last, as_history)]
    shared = [token_id for token_id in in_both if token_id in tokenizer.tag_ids]
    if known := tokenizer.end_ids.intersection(shared):
        return known
    if shared:
        return {shared[-1]}
    # The last turn ends in a way of its own, or else turns end only where the next begins.
    return set((as_last or as_history)[:1]) & tokenizer.tag_ids


def _opening(messages: list[JsonObject]) -> list[JsonObject]:
    """Some templates repeat the system message before the last question."""
    instructions = takewhile(lambda message: message.get("role") in ("system", "developer"), messages)
    return [*instructions, probes.USER]


def _stand_in(reply: JsonObject) -> JsonObject:
    """The calls keep their names and ids, which some templates write beside the results."""
    calls = [
        call | {"function": call["function"] | {"arguments": {"mark": _MARK}}}
        for call in normalized(reply).get("tool_calls", [])
    ]
    return {"role": "assistant", "content": "" if calls else _MARK, "tool_calls": calls}

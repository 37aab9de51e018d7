"""A tokenizer's own chat template, given messages in the form that it takes."""

import inspect

from rollyard.dialects.plain_chat import as_plain_chat
from rollyard.dialects.wire import MISSHAPEN, as_object, without_nulls
from rollyard.gateway.rendering import probes
from rollyard.gateway.rendering.tokenizer import Tokenizer
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import RollyardError


class Template:
    def __init__(self, tokenizer: Tokenizer, kwargs: JsonObject) -> None:
        self.tokenizer = tokenizer
        self.kwargs = kwargs
        # Some of these would replace the template itself with the agent's.
        reserved = {"messages", *inspect.signature(tokenizer.pretrained.apply_chat_template).parameters}
        if taken := sorted(reserved & kwargs.keys()):
            raise RollyardError(f"`chat_template_kwargs.{taken[0]}` is not a variable of the template: leave it out")
        self._needs_parts = False
        self._needs_parts = not self._shows([probes.USER], [], probes.QUESTION)
        if probes.QUESTION not in self._apply([probes.USER], []):
            raise RollyardError("the model's chat template leaves out what the user says")
        self._knows_tools = self._shows(
            [probes.USER, probes.CALL_REPLY, probes.TOOL_RESULT],
            probes.TOOLS,
            probes.DESCRIPTION,
            probes.ARGUMENT,
            probes.RESULT,
        )
        self._needs_alternation = not self._shows([probes.SYSTEM, probes.USER, probes.USER], [], probes.INSTRUCTION)

    def prompt(self, messages: list[JsonObject], tools: list[JsonObject]) -> str:
        """The conversation, then the opening of the model's turn."""
        return self._apply(*self._adapted(messages, tools), add_generation_prompt=True)

    def finished(self, messages: list[JsonObject], tools: list[JsonObject]) -> str:
        """A conversation that ends with the model's turn."""
        return self._apply(*self._adapted(messages, tools))

    def unfinished(self, messages: list[JsonObject], tools: list[JsonObject]) -> str:
        """A conversation whose last message the model is to continue."""
        return self._apply(*self._adapted(messages, tools), continue_final_message=True)

    def _adapted(
        self, messages: list[JsonObject], tools: list[JsonObject]
    ) -> tuple[list[JsonObject], list[JsonObject]]:
        try:
            messages = [normalized(message) for message in messages]
            if self._knows_tools:
                return messages, tools
            messages = as_plain_chat(messages, tools)
            return _alternating(messages) if tools and self._needs_alternation else messages, []
        except MISSHAPEN as error:
            raise RollyardError(f"`messages` is not a list of chat messages with text content: {error!r}") from None

    def _apply(self, messages: list[JsonObject], tools: list[JsonObject], **ending: bool) -> str:
        if self._needs_parts:
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        try:
            text: str = self.tokenizer.pretrained.apply_chat_template(
                messages, tools=tools or None, tokenize=False, **ending, **self.kwargs
            )
        except Exception as error:  # A template is a program, and can raise anything.
            cause = str(error).partition("\n")[0][:300]
            raise RollyardError(f"the model's chat template refused the request: {cause}") from None
        return text

    def _shows(self, messages: list[JsonObject], tools: list[JsonObject], *words: str) -> bool:
        try:
            text = self._apply(messages, tools)
        except RollyardError:
            return False
        return all(word in text for word in words)


def normalized(message: JsonObject) -> JsonObject:
    """As engines hand a message to a template: its content is one string, and its calls' arguments are objects."""
    message = without_nulls(message)
    if message["role"] == "developer":
        message["role"] = "system"
    content = message.get("content", "")
    message["content"] = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [call | {"function": _with_parsed_arguments(call["function"])} for call in calls]
    return message


def _with_parsed_arguments(function: JsonObject) -> JsonObject:
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str) and (parsed := as_object(arguments)) is not None:
        arguments = parsed
    return function | {"arguments": arguments}


def _alternating(messages: list[JsonObject]) -> list[JsonObject]:
    """Tools written as text add a system message and runs of user messages, which some templates refuse."""
    merged: list[JsonObject] = []
    for message in messages:
        role = "user" if message["role"] == "system" else message["role"]
        if merged and merged[-1]["role"] == role:
            merged[-1]["content"] += f"\n\n{message['content']}"
        else:
            merged.append({"role": role, "content": message["content"]})
    return merged

"""An OpenAI Responses request as a chat request."""

from typing import Any

from rollyard.dialects.dropped import Dropped
from rollyard.dialects.responses_tools import CALLS, Tool, function_name, read_call, read_tools
from rollyard.dialects.system_messages import with_one_system_message
from rollyard.dialects.turns import SAMPLING, Turn, content, function_choice, tools_as_text
from rollyard.dialects.wire import expect, objects, pick, refusal, text_at, without, without_nulls
from rollyard.schemas.base import JsonObject

_TRANSLATED = (
    *SAMPLING,
    "model",
    "stream",
    "input",
    "instructions",
    "max_output_tokens",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "text",
    "reasoning",
    "include",
    "top_logprobs",
)
_WITHOUT_EFFECT = (
    "metadata",
    "client_metadata",
    "store",
    "user",
    "safety_identifier",
    "service_tier",
    "stream_options",
    "prompt_cache_key",
    "prompt_cache_retention",
)
_LOGPROBS = "message.output_text.logprobs"
_STATELESS = "it keeps no conversation, so send the whole of it in `input`"
_ROLES = {"user": "user", "system": "system", "developer": "system"}


def to_upstream(request: JsonObject, dropped: Dropped) -> JsonObject:
    for name in ("previous_response_id", "conversation", "prompt"):
        if request.get(name):
            raise refusal(f"`{name}`", _STATELESS)
    neutral = ("truncation",) if request.get("truncation") == "disabled" else ()
    dropped.all_but(request, "", _TRANSLATED + _WITHOUT_EFFECT + neutral)

    given = request.get("input")
    conversation = _Conversation([{"role": "user", "content": given}] if isinstance(given, str) else given, dropped)
    messages = conversation.messages()
    if instructions := request.get("instructions"):
        messages.insert(0, {"role": "system", "content": expect(instructions, str, "instructions")})
    tools = [*read_tools(request.get("tools"), "tools", dropped), *conversation.opening_tools]
    reasoning = dropped.all_but(request.get("reasoning") or {}, "reasoning", ("effort", "summary", "generate_summary"))
    text = dropped.all_but(request.get("text") or {}, "text", ("format", "verbosity"))
    upstream = pick(request, ("model", *SAMPLING)) | {
        "messages": with_one_system_message(messages),
        "max_tokens": request.get("max_output_tokens"),
        "reasoning_effort": reasoning.get("effort"),
        "verbosity": text.get("verbosity"),
        "response_format": _format(text.get("format")),
        **_tool_settings(request, tools, dropped),
        **_logprobs(request, dropped),
    }
    return without_nulls(upstream)


def chat_messages(items: Any) -> list[JsonObject]:
    return _Conversation(items, Dropped()).messages()


class _Conversation:
    """The items of one reply (reasoning, text, calls) become one message again."""

    def __init__(self, items: Any, dropped: Dropped) -> None:
        self.opening_tools: list[Tool] = []
        """Those that items add before the assistant's first turn."""
        self._dropped = dropped
        self._messages: list[JsonObject | Turn] = []
        self._has_turns = False
        for where, item in objects(items, "input"):
            self._read(item, where)

    def messages(self) -> list[JsonObject]:
        return [message.message() if isinstance(message, Turn) else message for message in self._messages]

    def _read(self, item: JsonObject, where: str) -> None:
        match kind := item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                self._read_reply(item.get("content"), f"{where}.content")
            case "message":
                if (role := text_at(item, "role", where)) not in _ROLES:
                    raise refusal(f"the role `{role}` at `{where}`", "use user, assistant, system or developer")
                self._add(_ROLES[role], self._content(item.get("content"), f"{where}.content"))
            case "agent_message":
                # The first is a sub-agent's task. Later ones are news, and no new question.
                self._add(
                    "system" if self._has_turns else "user", self._content(item.get("content"), f"{where}.content")
                )
            case "reasoning":
                self._read_reasoning(item, where)
            case _ if kind in CALLS:
                self._turn(for_call=True).calls.append(read_call(item, where))
            case "function_call_output" | "custom_tool_call_output":
                output = self._content(item.get("output"), f"{where}.output")
                self._add("tool", output, tool_call_id=text_at(item, "call_id", where))
            case "tool_search_output":
                self._add("tool", self._tools_as_text(item, where), tool_call_id=text_at(item, "call_id", where))
            case "additional_tools" if self._has_turns:
                self._add("system", self._tools_as_text(item, where))
            case "additional_tools":
                self.opening_tools += read_tools(item.get("tools"), f"{where}.tools", self._dropped)
            case "item_reference" | "compaction" | "compaction_trigger":
                raise refusal(f"the `{kind}` item at `{where}`", _STATELESS)
            case _:
                self._dropped.unless_content(item, where, "item", "send messages, reasoning, tool calls and outputs")

    def _add(self, role: str, said: str | list[JsonObject], **fields: str) -> None:
        self._messages.append({"role": role, **fields, "content": said})

    def _turn(self, *, for_call: bool = False) -> Turn:
        """The next item's. A reply that has spoken and called no tool can go on only with a call."""
        last = self._messages[-1] if self._messages else None
        if isinstance(last, Turn) and (for_call or last.calls or not (last.text or last.refusal)):
            return last
        turn = Turn()
        self._messages.append(turn)
        self._has_turns = True
        return turn

    def _read_reasoning(self, item: JsonObject, where: str) -> None:
        name = "content" if item.get("content") else "summary"
        parts = objects(item.get(name) or [], f"{where}.{name}")
        if not parts and item.get("encrypted_content"):
            self._dropped.note(f"{where}.encrypted_content")
        else:
            self._turn().reasoning += "".join(text_at(part, "text", at) for at, part in parts)

    def _read_reply(self, given: Any, where: str) -> None:
        turn = self._turn()
        for at, part in objects([{"type": "output_text", "text": given}] if isinstance(given, str) else given, where):
            if part.get("type") == "refusal":
                turn.refusal += text_at(part, "refusal", at)
            elif part.get("type") in ("output_text", "input_text"):
                turn.text += text_at(part, "text", at)
            else:
                self._dropped.unless_content(part, at, "part", "an assistant may send text")

    def _content(self, given: Any, where: str) -> str | list[JsonObject]:
        if isinstance(given, str):
            return given
        parts = []
        for at, part in objects(given, where):
            if part.get("type") in ("input_text", "output_text"):
                parts.append({"type": "text", "text": text_at(part, "text", at)})
            elif part.get("type") == "encrypted_content":
                # Codex gives this name to what the model wrote to another agent. The gateway never encrypted it.
                parts.append({"type": "text", "text": text_at(part, "encrypted_content", at)})
            elif part.get("type") == "input_image":
                parts.append(_image(part, at))
            else:
                self._dropped.unless_content(part, at, "part", "send text or an image")
        return content(parts)

    def _tools_as_text(self, item: JsonObject, where: str) -> str:
        return tools_as_text([tool.function for tool in read_tools(item.get("tools"), f"{where}.tools", self._dropped)])


def _image(part: JsonObject, where: str) -> JsonObject:
    if part.get("file_id"):
        raise refusal(f"`{where}.file_id`", "send `image_url`")
    return {"type": "image_url", "image_url": {"url": text_at(part, "image_url", where)} | pick(part, ["detail"])}


def _tool_settings(request: JsonObject, tools: list[Tool], dropped: Dropped) -> JsonObject:
    by_name: dict[str, Tool] = {}
    for tool in tools:
        name = function_name(tool.namespace, tool.name)
        if by_name.setdefault(name, tool).name != tool.name:
            raise refusal(f"two tools that the model would both know as `{name}`", "rename one")
    choice = request.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") in ("function", "custom"):
        choice = function_choice(function_name(choice.get("namespace"), text_at(choice, "name", "tool_choice")))
    elif isinstance(choice, dict):
        dropped.note("tool_choice")
        choice = choice.get("mode")
    if not tools and (request.get("tools") or choice in (None, "auto", "none")):
        return {}  # Engines refuse tool settings that come without tools.
    functions = [tool.function for tool in tools]
    return {"tools": functions, "tool_choice": choice, "parallel_tool_calls": request.get("parallel_tool_calls")}


def _format(given: Any) -> JsonObject | None:
    if given is None or (kind := expect(given, dict, "text.format").get("type")) == "text":
        return None
    if kind == "json_schema":
        return {"type": kind, "json_schema": without(given, "type")}
    if kind == "json_object":
        return {"type": kind}
    raise refusal(f"a `text.format` of type `{kind}`", "use text, json_object or json_schema")


def _logprobs(request: JsonObject, dropped: Dropped) -> JsonObject:
    include = expect(request.get("include") or [], list, "include")
    for name in include:
        # Reasoning comes back in the clear, which serves what the encrypted form is for.
        if name not in (_LOGPROBS, "reasoning.encrypted_content"):
            dropped.note(f"include.{name}")
    if _LOGPROBS in include or request.get("top_logprobs"):
        return {"logprobs": True, "top_logprobs": request.get("top_logprobs")}
    return {}

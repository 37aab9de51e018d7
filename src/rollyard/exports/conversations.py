"""A rollout's model calls, in any dialect, as conversations in chat format. Pure."""

from bisect import insort
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollyard.common import jsontext
from rollyard.dialects import DIALECTS
from rollyard.dialects.images import image_url
from rollyard.dialects.recorded import chat_request
from rollyard.dialects.tidying import is_tidied
from rollyard.dialects.wire import MISSHAPEN, as_object, objects, was_aborted
from rollyard.schemas.base import JsonObject
from rollyard.schemas.deferred import peek
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import ModelCall, Rollout


class Message(NamedTuple):
    chat: JsonObject
    call: ModelCall | None = None
    """The call that sampled it. A sampled message has one in exactly one conversation, and is context in the rest."""

    @property
    def has_images(self) -> bool:
        content = self.chat["content"]
        return isinstance(content, list) and any(image_url(part) for part in content)


class _Exchange(NamedTuple):
    """One call."""

    tools: list[JsonObject]
    template_options: JsonObject
    chats: list[JsonObject]
    """Its prompt, and then its reply."""
    auxiliary: str | None


@dataclass
class Conversation:
    tools: list[JsonObject]
    template_options: JsonObject
    auxiliary: str | None
    """The auxiliary model that replied in it. None for the policy."""
    messages: list[Message] = field(default_factory=list)
    _latest: list[JsonObject] = field(default_factory=list)
    """The messages as its last call had them. Most are the very objects that the next call has."""

    def leads_to(self, later: _Exchange) -> bool:
        pairs = zip(self._latest, later.chats, strict=False)
        return (
            (self.tools, self.template_options, self.auxiliary)
            == (later.tools, later.template_options, later.auxiliary)
            and len(self.messages) < len(later.chats)
            and all(
                _said(ours) == _said(theirs) or is_tidied(theirs, ours) for ours, theirs in pairs if ours is not theirs
            )
        )

    def extend(self, exchange: _Exchange, call: ModelCall) -> None:
        *context, reply = exchange.chats[len(self.messages) :]
        self.messages += [*map(Message, context), Message(reply, call)]
        self._latest = exchange.chats


class _PlainMessages:
    """Stored calls share the objects of the messages that they repeat, so each is respelled once."""

    def __init__(self) -> None:
        self._by_id: dict[int, JsonObject] = {}
        # An id is an object's own only while that lives.
        self._originals: list[JsonObject] = []

    def of(self, messages: list[JsonObject]) -> list[JsonObject]:
        return [self._by_id.get(id(message)) or self._add(message) for message in messages]

    def _add(self, message: JsonObject) -> JsonObject:
        self._originals.append(message)
        self._by_id[id(message)] = _plain(message)
        return self._by_id[id(message)]


class _Conversations:
    """Kept by their length and last reply, since an agent with a sliding window begins one at each call."""

    def __init__(self) -> None:
        self.all: list[Conversation] = []
        self._by_end: dict[int, dict[str, list[int]]] = {}

    def add(self, later: _Exchange, call: ModelCall) -> None:
        number = self._take_longest(later)
        if number is None:
            number = len(self.all)
            self.all.append(Conversation(later.tools, later.template_options, later.auxiliary))
        self.all[number].extend(later, call)
        by_reply = self._by_end.setdefault(len(later.chats), {})
        insort(by_reply.setdefault(gist(later.chats[-1]), []), number)

    def _take_longest(self, later: _Exchange) -> int | None:
        """Of those that lead to the call, and the oldest if several are as long."""
        for length in sorted((length for length in self._by_end if length < len(later.chats)), reverse=True):
            by_reply = self._by_end[length]
            reply = gist(later.chats[length - 1])
            for number in by_reply.get(reply, []):
                if self.all[number].leads_to(later):
                    by_reply[reply].remove(number)
                    if not by_reply[reply]:
                        del by_reply[reply]
                    if not by_reply:
                        del self._by_end[length]
                    return number
        return None


def gist(reply: JsonObject) -> str:
    """What stays the same of a reply, however the agent tidies it."""
    text = reply["content"].strip() if isinstance(reply["content"], str) else ""
    return as_text([text, [call["id"] for call in reply.get("tool_calls", [])]])


def to_conversations(rollout: Rollout, *, with_auxiliary: bool = False) -> tuple[list[Conversation], list[str]]:
    """The calls, merged wherever a prompt begins with a whole earlier conversation; and why any was left out.

    Those of auxiliary models, which are not to be trained on, come last.
    """
    conversations = _Conversations()
    problems = []
    plain = _PlainMessages()
    for step in rollout.steps:
        if not isinstance(step, ModelCall) or (step.auxiliary and not with_auxiliary):
            continue
        try:
            later = _exchange(step, plain)
        except RollyardError as error:
            problems.append(str(error))
        except MISSHAPEN:
            problems.append(f"the call cannot be read as {step.dialect}")
        else:
            conversations.add(later, step)
    return sorted(conversations.all, key=lambda conversation: bool(conversation.auxiliary)), problems


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else jsontext.dumps(value).decode()


def _exchange(call: ModelCall, plain: _PlainMessages) -> _Exchange:
    if call.status != 200:
        raise RollyardError(f"the call failed with status {call.status}")
    response = peek(call, "response")
    if "choices" in response and was_aborted(response["choices"][call.choice]):
        raise RollyardError("the engine gave up on the call")
    request = chat_request(call) | call.sampling
    reply = _plain({**DIALECTS[call.dialect].reply_message(response, call.choice), "role": "assistant"})
    given = _completion_prompt(request, call.choice) if call.dialect == "completions" else request["messages"]
    prompt = plain.of(given)
    if request.get("continue_final_message") and prompt[-1]["role"] == "assistant":
        start = prompt.pop()
        reply = start | reply | {"content": start["content"] + reply["content"]}
    tools = [tool for _, tool in objects(request.get("tools") or [], "tools")]
    return _Exchange(tools, request.get("chat_template_kwargs") or {}, [*prompt, reply], call.auxiliary)


def _completion_prompt(request: JsonObject, choice: int) -> list[JsonObject]:
    """Empty for a prompt of token ids, which has no text."""
    prompt = request["prompt"]
    if isinstance(prompt, list) and isinstance(prompt[0], str):
        prompt = prompt[choice // (request.get("n") or 1)]
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else []


def _plain(message: JsonObject) -> JsonObject:
    """One spelling of a message, whichever SDK or engine wrote it.

    An engine may accept any JSON where text belongs. Here all but the content and the arguments become text.
    """
    content = message.get("content") or message.get("refusal") or ""
    match content:
        case [{"type": "text", "text": str(text)}]:
            content = text
    plain = {"role": as_text(message["role"]), "content": content}
    for name in ("name", "tool_call_id"):
        if message.get(name) is not None:
            plain[name] = as_text(message[name])
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        plain["reasoning_content"] = as_text(reasoning)
    if calls := message.get("tool_calls"):
        plain["tool_calls"] = [
            {"id": as_text(call.get("id") or ""), "type": "function", "function": _function(call["function"])}
            for call in calls
        ]
    return plain


def _function(function: JsonObject) -> JsonObject:
    """Chat templates want the arguments as an object. What a model wrote that is not one stays text."""
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str) and (parsed := as_object(arguments)) is not None:
        arguments = parsed
    return {"name": as_text(function["name"]), "arguments": arguments}


def _said(chat: JsonObject) -> JsonObject:
    """Most agents send a reply back without its reasoning."""
    return chat | {"reasoning_content": None}

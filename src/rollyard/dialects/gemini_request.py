"""A Gemini request as a chat request."""

from typing import Any

from rollyard.dialects.dropped import Dropped
from rollyard.dialects.gemini_contents import chat_messages, system_messages
from rollyard.dialects.gemini_json import camel_cased, json_schema, known_fields, repeated
from rollyard.dialects.turns import function_choice, function_tool
from rollyard.dialects.wire import expect, pick, refusal, text_at, without_nulls
from rollyard.schemas.base import JsonObject

_TRANSLATED = ("model", "stream", "contents", "systemInstruction", "tools", "toolConfig", "generationConfig")
_CHAT_NAMES = {
    "temperature": "temperature",
    "topP": "top_p",
    "topK": "top_k",
    "seed": "seed",
    "frequencyPenalty": "frequency_penalty",
    "presencePenalty": "presence_penalty",
    "maxOutputTokens": "max_tokens",
    "stopSequences": "stop",
    "candidateCount": "n",
}
_CONFIG_FIELDS = (*_CHAT_NAMES, "responseMimeType", "responseSchema", "responseJsonSchema", "thinkingConfig")
_FUNCTION_FIELDS = ("name", "description", "parameters", "parametersJsonSchema")
_TOOL_CHOICES = {"MODE_UNSPECIFIED": None, "AUTO": "auto", "VALIDATED": "auto", "ANY": "required", "NONE": "none"}


def to_upstream(request: JsonObject, dropped: Dropped) -> JsonObject:
    fields = camel_cased(request, "")
    # `countTokens` takes either contents or a whole request.
    if whole := fields.get("generateContentRequest"):
        fields = camel_cased(whole, "generateContentRequest") | pick(fields, ("model",))
    if fields.get("cachedContent"):
        raise refusal("`cachedContent`", "send the whole conversation in `contents`")
    dropped.all_but(fields, "", _TRANSLATED)
    config = known_fields(fields.get("generationConfig"), "generationConfig", _CONFIG_FIELDS, dropped)
    messages = system_messages(fields.get("systemInstruction"), dropped)
    messages += chat_messages(fields.get("contents"), dropped)
    upstream = {
        "model": fields.get("model"),
        "messages": messages,
        "response_format": _format(config),
        **_sampling(config),
        **_tools(fields, dropped),
        **_thinking(config, dropped),
    }
    if messages and messages[-1]["role"] == "assistant":
        upstream |= {"continue_final_message": True, "add_generation_prompt": False}
    return without_nulls(upstream)


def shows_thoughts(request: JsonObject) -> bool:
    config = camel_cased(request, "").get("generationConfig") or {}
    thinking = camel_cased(config, "generationConfig").get("thinkingConfig") or {}
    return bool(camel_cased(thinking, "generationConfig.thinkingConfig").get("includeThoughts"))


def _sampling(config: JsonObject) -> JsonObject:
    settings = {chat_name: config.get(name) for name, chat_name in _CHAT_NAMES.items()}
    # The Python SDK writes it as a float, which engines refuse.
    if isinstance(settings["top_k"], float) and settings["top_k"].is_integer():
        settings["top_k"] = int(settings["top_k"])
    return settings | {"stop": settings["stop"] or None}


def _format(config: JsonObject) -> JsonObject | None:
    kind = config.get("responseMimeType")
    if kind in (None, "", "text/plain"):
        return None
    if kind != "application/json":
        raise refusal(f"a `generationConfig.responseMimeType` of `{kind}`", "use text/plain or application/json")
    schema = _schema(config, "responseJsonSchema", "responseSchema", "generationConfig")
    if schema is None:
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema, "strict": True}}


def _schema(source: JsonObject, standard: str, googles: str, where: str) -> Any:
    """A schema comes under either of two names: as JSON Schema, or in Google's form."""
    if source.get(standard) is not None:
        return expect(source[standard], dict, f"{where}.{standard}")
    if source.get(googles) is not None:
        return json_schema(source[googles], f"{where}.{googles}")
    return None


def _tools(request: JsonObject, dropped: Dropped) -> JsonObject:
    tools = _functions(request.get("tools") or [], dropped)
    config = known_fields(request.get("toolConfig"), "toolConfig", ("functionCallingConfig",), dropped)
    where = "toolConfig.functionCallingConfig"
    calling = known_fields(config.get("functionCallingConfig"), where, ("mode", "allowedFunctionNames"), dropped)
    mode = text_at(calling, "mode", where).upper() if calling.get("mode") else "MODE_UNSPECIFIED"
    if mode not in _TOOL_CHOICES:
        raise refusal(f"a `{where}.mode` of `{mode}`", "use AUTO, ANY, NONE or VALIDATED")
    allowed = expect(calling.get("allowedFunctionNames") or [], list, f"{where}.allowedFunctionNames")
    if mode == "ANY" and len(allowed) == 1:
        return {"tools": tools, "tool_choice": function_choice(allowed[0])}
    if allowed:
        # Engines can be held to one function or to all, and to no other choice of them.
        tools = [tool for tool in tools if tool["function"]["name"] in allowed]
    if not tools and mode != "ANY":
        return {}  # Engines refuse tool settings that come without tools.
    return {"tools": tools, "tool_choice": _TOOL_CHOICES[mode]}


def _functions(given: Any, dropped: Dropped) -> list[JsonObject]:
    functions = []
    for where, each in repeated(given, "tools"):
        tool = camel_cased(each, where)
        for name, value in tool.items():
            # An empty object is enough to ask for a hosted tool.
            if name != "functionDeclarations" and value is not None:
                dropped.note(f"{where}.{name}")
        for at, declared in repeated(tool.get("functionDeclarations") or [], f"{where}.functionDeclarations"):
            function = known_fields(declared, at, _FUNCTION_FIELDS, dropped)
            text_at(function, "name", at)
            schema = _schema(function, "parametersJsonSchema", "parameters", at) or {"type": "object", "properties": {}}
            functions.append(function_tool(pick(function, ("name", "description")) | {"parameters": schema}))
    return functions


def _thinking(config: JsonObject, dropped: Dropped) -> JsonObject:
    where = "generationConfig.thinkingConfig"
    known = ("includeThoughts", "thinkingBudget", "thinkingLevel")
    thinking = known_fields(config.get("thinkingConfig"), where, known, dropped)
    settings: JsonObject = {}
    if thinking.get("thinkingLevel") not in (None, "THINKING_LEVEL_UNSPECIFIED"):
        settings["reasoning_effort"] = text_at(thinking, "thinkingLevel", where).lower()
    if (budget := thinking.get("thinkingBudget")) is not None:
        # A budget of -1 leaves the length to the model.
        settings["chat_template_kwargs"] = {"enable_thinking": budget != 0}
        settings["thinking_token_budget"] = budget if budget > 0 else None
    return settings

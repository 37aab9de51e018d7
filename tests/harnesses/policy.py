"""A scripted policy behind vLLM's routes. Its ids come from a real chat template, and it reads only its prompt.

Each reply's text has its number, so the policy finds its place in the script as a model would: from the history, or
from a summary of it. It needs no other file of the tests, so a pod can run it: policy.py TOKENIZER_FOLDER SCRIPT_JSON.
"""

import json
import re
import sys
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web

PORT = 8000
# What a script gives a sub-agent to do. A conversation in which the policy is told this is the sub-agent's.
SUB_TASK = "Survey the files of this repository for me."
THOUGHT = "I know what comes next."
_MESSAGE = re.compile(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", re.DOTALL)


def call(tool, /, **arguments):
    return {"name": tool, "arguments": arguments}


@dataclass
class Script:
    turns: list
    """The main conversation's replies. Each is a `call`, a list of them, or text."""
    sub_agent: list = field(default_factory=list)
    """The replies of a conversation that is given SUB_TASK."""
    summary_cue: str | None = None
    """A pattern that is found only in the agent's request to summarise its history."""
    side_replies: dict = field(default_factory=dict)
    """The text with which to answer a side call, by a pattern that is found only in that call's prompt."""
    context_tokens: int = 131_072

    def reply(self, prompt):
        """The text and the calls of the reply."""
        for cue, text in self.side_replies.items():
            if re.search(cue, prompt):
                return text, []
        told = [role for role, text in _MESSAGE.findall(prompt) if SUB_TASK in text]
        in_sub_agent = told and "assistant" not in told and "of the fix." not in prompt
        work, turns = ("survey", self.sub_agent) if in_sub_agent else ("fix", self.turns)
        done = max(map(int, re.findall(rf"Step (\d+) of the {work}\.", prompt)), default=0)
        if self.summary_cue and re.search(self.summary_cue, prompt):
            return f"<summary>\nThe work has reached Step {done} of the {work}.\n</summary>", []
        if done >= len(turns):
            raise ValueError(f"the script has no reply after step {done} of the {work}")
        text, turn = f"Step {done + 1} of the {work}.", turns[done]
        if isinstance(turn, str):
            return f"{text} {turn}", []
        calls = turn if isinstance(turn, list) else [turn]
        for each in calls:
            if f'"name": "{each["name"]}"' not in prompt:
                raise ValueError(f"the script calls {each['name']}, which the prompt does not offer")
        return text, calls


class Policy:
    def __init__(self, folder, script):
        # Here, so that the tests can be collected without the `tokens` extra.
        import jinja2.sandbox
        from tokenizers import Tokenizer

        self.script = script
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        source = (folder / "chat_template.jinja").read_text()
        self.write_call = _xml_call if "<function=" in source else _json_call
        # As transformers sets it up, which is slow to import.
        jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        jinja.filters["tojson"] = _json
        jinja.globals["raise_exception"] = _refuse
        self.template = jinja.from_string(source)

    def app(self):
        app = web.Application(client_max_size=1 << 26, middlewares=[_errors_as_400])
        app.router.add_get("/v1/models", self.models)
        app.router.add_post("/tokenize", self.tokenize)
        app.router.add_post("/v1/chat/completions", self.chat)
        app.router.add_post("/v1/completions", self.from_ids)
        return app

    async def models(self, _):
        return web.json_response({"data": [{"id": "scripted", "max_model_len": self.script.context_tokens}]})

    async def tokenize(self, http):
        ids = self.render(await http.json())
        return web.json_response({"count": len(ids), "tokens": ids, "max_model_len": self.script.context_tokens})

    async def chat(self, http):
        request = await http.json()
        prompt = self.render(request)
        ids, message = self.sample(prompt, request.get("max_completion_tokens") or request.get("max_tokens"))
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "tool_calls" if message["tool_calls"] else "stop",
            "token_ids": ids,
            "logprobs": {"content": [{"token": self.decode([each]), "logprob": -0.5} for each in ids]},
        }
        reply = {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": "chat.completion", "created": 1, "model": "scripted"}
        return web.json_response(
            reply | {"choices": [choice], "prompt_token_ids": prompt, "usage": _usage(prompt, ids)}
        )

    async def from_ids(self, http):
        request = await http.json()
        ids, _ = self.sample(request["prompt"], request["max_tokens"])
        logprobs = {"tokens": [f"token_id:{each}" for each in ids], "token_logprobs": [-0.5] * len(ids)}
        choice = {"index": 0, "text": "", "logprobs": logprobs, "finish_reason": "stop"}
        event = json.dumps({"choices": [choice], "usage": _usage(request["prompt"], ids)})
        return web.Response(text=f"data: {event}\n\ndata: [DONE]\n\n", content_type="text/event-stream")

    def render(self, request):
        text = self.template.render(
            messages=[_for_template(message) for message in request["messages"]],
            tools=request.get("tools"),
            add_generation_prompt=True,
            **request.get("chat_template_kwargs") or {},
        )
        return self.tokenizer.encode(text).ids

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def sample(self, prompt_ids, max_tokens):
        """The reply's ids, and the message that an engine would parse from them."""
        context = self.script.context_tokens
        if len(prompt_ids) + (max_tokens or 1) > context:
            raise ValueError(
                f"This model's maximum context length is {context} tokens. However, you requested {max_tokens or 0} "
                f"output tokens and your prompt contains {len(prompt_ids)} input tokens."
            )
        prompt = self.decode(prompt_ids)
        text, calls = self.script.reply(prompt)
        thinks = not prompt.endswith("</think>\n\n")
        opening = "" if prompt.endswith("<think>\n") else "<think>\n"
        written = f"{opening}{THOUGHT}\n</think>\n\n{text}" if thinks else text
        if calls:
            written += "\n\n" if self.write_call is _xml_call else "\n"
            written += "\n".join(f"<tool_call>\n{self.write_call(each)}\n</tool_call>" for each in calls)
        ids = self.tokenizer.encode(f"{written}<|im_end|>").ids
        if max_tokens and len(ids) > max_tokens:
            raise ValueError(f"the script's reply has {len(ids)} tokens, and max_tokens is {max_tokens}")
        message = {"role": "assistant", "content": text, "reasoning": THOUGHT if thinks else None}
        return ids, message | {"tool_calls": [_tool_call(each) for each in calls]}


def _json(value):
    """With the spaces that a model learnt from its template, and that agents drop."""
    return json.dumps(value, ensure_ascii=False)


def _json_call(call):
    return _json(call)


def _xml_call(call):
    lines = [f"<function={call['name']}>"]
    for name, value in call["arguments"].items():
        lines += [f"<parameter={name}>", _json(value) if isinstance(value, dict | list) else str(value), "</parameter>"]
    return "\n".join([*lines, "</function>"])


def _tool_call(call):
    function = {"name": call["name"], "arguments": _json(call["arguments"])}
    return {"id": f"chatcmpl-tool-{uuid.uuid4().hex[:16]}", "type": "function", "function": function}


def _for_template(message):
    """As vLLM hands it over: with one string of content, and its calls' arguments parsed."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content)
    functions = [each["function"] for each in message.get("tool_calls") or []]
    calls = [{"function": each | {"arguments": json.loads(each["arguments"] or "{}")}} for each in functions]
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    return {"role": message["role"], "content": content, "reasoning_content": reasoning, "tool_calls": calls}


def _usage(prompt, ids):
    return {"prompt_tokens": len(prompt), "completion_tokens": len(ids), "total_tokens": len(prompt) + len(ids)}


def _refuse(reason):
    raise ValueError(reason)


@web.middleware
async def _errors_as_400(request, handler):
    try:
        return await handler(request)
    except ValueError as error:
        return web.json_response({"error": {"message": str(error), "type": "BadRequestError", "code": 400}}, status=400)


if __name__ == "__main__":
    web.run_app(Policy(Path(sys.argv[1]), Script(**json.loads(sys.argv[2]))).app(), port=PORT, print=None)

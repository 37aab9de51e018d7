"""Works a sum with a tool, in the dialect that its task names; or plays the episode that its task holds."""

import json
import os
import urllib.request
from pathlib import Path

task = json.loads(os.environ["ROLLYARD_INPUT"])
QUESTION = {"role": "user", "content": "What is 2 + 3?"}
PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
TOOL = {"name": "calculate", "parameters": PARAMETERS}


def post(url, key, body):
    headers = {"authorization": f"Bearer {os.environ[key]}", "content-type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
        return json.loads(reply.read() or "null")


def ask(route, **body):
    return post(f"{os.environ['OPENAI_BASE_URL']}/{route}", "OPENAI_API_KEY", {"model": "m", "max_tokens": 200} | body)


match task["kind"]:
    case "chat":
        tools = [{"type": "function", "function": TOOL}]
        reply = ask("chat/completions", messages=[QUESTION], tools=tools)["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "5"}
        ask("chat/completions", messages=[QUESTION, reply, result], tools=tools)
    case "responses":
        options = {"tools": [{"type": "function"} | TOOL], "max_tokens": None}
        reply = ask("responses", input=[QUESTION], **options)["output"]
        result = {"type": "function_call_output", "call_id": reply[-1]["call_id"], "output": "5"}
        ask("responses", input=[QUESTION, *reply, result], **options)
    case "messages":
        tools = [{"name": "calculate", "input_schema": PARAMETERS}]
        reply = ask("messages", messages=[QUESTION], tools=tools)["content"]
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": reply[-1]["id"], "content": "5"}]}
        ask("messages", messages=[QUESTION, {"role": "assistant", "content": reply}, result], tools=tools)
    case "completions":
        ask("completions", prompt=QUESTION["content"])
    case "episode":
        post(f"{os.environ['ROLLYARD_URL']}/v1/attempt/steps", "ROLLYARD_TOKEN", {"steps": task["steps"]})
    case _:
        raise SystemExit(3)
Path(os.environ["ROLLYARD_RESULT_FILE"]).write_text(json.dumps({"reward": task.get("reward")}))

"""The model looks an item up with a tool, and then answers from the result. Only the exact answer earns a reward."""

import json

import rollyard

PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": PARAMETERS}}]
# With fewer than two worked examples, a model this small almost never writes a valid call.
EXAMPLES = [
    {"question": "Find the key.", "item": "key", "room": "garden"},
    {"question": "Where is the hat?", "item": "hat", "room": "attic"},
]


def find(task: dict, name: str, arguments: str) -> str:
    """The tool. The task's item is the only one in the house."""
    if name != "find" or json.loads(arguments) != {"item": task["item"]}:
        return "not found"
    return task["room"]


def worked_example(task: dict) -> list[dict]:
    function = {"name": "find", "arguments": json.dumps({"item": task["item"]})}
    return [
        {"role": "user", "content": task["question"]},
        {"role": "assistant", "tool_calls": [{"id": task["item"], "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": task["item"], "content": find(task, **function)},
        {"role": "assistant", "content": task["room"]},
    ]


async def look_up(attempt: rollyard.Attempt) -> rollyard.Result:
    task = attempt.input
    messages = [message for example in EXAMPLES for message in worked_example(example)]
    messages.append({"role": "user", "content": task["question"]})

    async def ask(max_tokens: int):
        reply = await attempt.async_openai.chat.completions.create(
            model=attempt.model, messages=messages, tools=TOOLS, max_tokens=max_tokens
        )
        return reply.choices[0].message

    reply = await ask(max_tokens=34)
    if not reply.tool_calls:
        return rollyard.Result(reward=0, output=reply.content, metrics={"found": 0})
    messages.append(reply.model_dump(exclude_none=True))
    for call in reply.tool_calls:
        result = find(task, call.function.name, call.function.arguments)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    answer = (await ask(max_tokens=4)).content
    found = result != "not found"
    right = found and answer == task["room"]
    return rollyard.Result(reward=float(right), output=answer, metrics={"found": float(found)})


if __name__ == "__main__":
    rollyard.run_agent(look_up)

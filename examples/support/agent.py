"""A bookshop's support agent. The policy plays the agent, and the model named `customer` the person it talks with."""

import json
import os
from pathlib import Path

from openai import OpenAI

RULES = """You answer customers of a bookshop. Look an order up before you say anything about it.
Cancel an order only if it has not shipped. Refund one only if it was delivered in the last 30 days."""
GOODBYE = "[goodbye]"
ROLE = f"""You are a customer in a chat with a bookshop's support. Write only your next message, and keep it short.
When you have your answer, write just {GOODBYE}. Your situation: """
MAX_TURNS = 12
NEW_STATUS = {"cancel_order": "cancelled", "refund_order": "refunded"}
DESCRIPTIONS = {
    "get_order": "Look an order up.",
    "cancel_order": "Cancel an order.",
    "refund_order": "Refund an order.",
}
ORDER_ID = {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": description, "parameters": ORDER_ID}}
    for name, description in DESCRIPTIONS.items()
]


def run_tool(orders: dict, name: str, arguments: str) -> str:
    """The tools enforce no rule, since keeping to the rules is what is judged. A bad call is answered, not raised."""
    if name not in DESCRIPTIONS:
        return f"error: the tools are {', '.join(DESCRIPTIONS)}"
    try:
        order = orders.get(str(json.loads(arguments)["order_id"]))
    except (ValueError, KeyError, TypeError):
        return 'error: the arguments must be {"order_id": "..."}'
    if order is None:
        return "error: there is no such order"
    if name in NEW_STATUS:
        order["status"] = NEW_STATUS[name]
    return json.dumps(order)


class Customer:
    """In its own conversation the roles are swapped, and it sees no tool call."""

    def __init__(self, client: OpenAI, task: dict) -> None:
        self.client = client
        self.messages = [
            {"role": "system", "content": ROLE + task["situation"]},
            {"role": "user", "content": "Hello, how can I help?"},
            {"role": "assistant", "content": task["opening"]},
        ]

    def answer(self, text: str) -> str:
        self.messages.append({"role": "user", "content": text})
        reply = self.client.chat.completions.create(model="customer", messages=self.messages, max_tokens=256)
        self.messages.append({"role": "assistant", "content": reply.choices[0].message.content or ""})
        return self.messages[-1]["content"]


def main() -> None:
    task = json.loads(Path(os.environ["ROLLYARD_INPUT_FILE"]).read_bytes())
    client = OpenAI()
    customer = Customer(client, task)
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": task["opening"]}]
    for _ in range(MAX_TURNS):
        reply = client.chat.completions.create(
            model=os.environ["ROLLYARD_MODEL"], messages=messages, tools=TOOLS, max_tokens=512
        )
        message = reply.choices[0].message
        text = message.content or ""
        if calls := message.tool_calls:
            messages.append({"role": "assistant", "content": text, "tool_calls": [call.to_dict() for call in calls]})
            for call in calls:
                result = run_tool(task["orders"], call.function.name, call.function.arguments)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            continue
        answer = customer.answer(text)
        if GOODBYE in answer:
            break
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": answer}]
    Path(os.environ["ROLLYARD_RESULT_FILE"]).write_text(json.dumps({"output": task["orders"]}))


if __name__ == "__main__":
    main()

"""Let the model use a calculator, turn after turn, until it gives a final answer."""

import ast
import json
import operator
import os
from pathlib import Path

from openai import OpenAI

INSTRUCTIONS = "Solve the problem. Use the calculator for arithmetic. End with #### and the final number."
REMINDER = "Now give the final number, after ####."
CALCULATOR = {
    "type": "function",
    "function": {
        "name": "calculator",
        "description": "Work out an expression of numbers, + - * / and brackets.",
        "parameters": {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]},
    },
}
OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def evaluate(node: ast.expr) -> float:
    """Arithmetic only: the model's text is never run as code."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -evaluate(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATIONS:
            return OPERATIONS[type(op)](evaluate(left), evaluate(right))
    raise ValueError("use only numbers, + - * / and brackets")


def run_tool(name: str, arguments: str) -> str:
    """The tool's reply. A bad call is the model's mistake, so it is told and the episode goes on."""
    if name != "calculator":
        return "error: the only tool is calculator"
    try:
        expression = str(json.loads(arguments)["expression"]).strip()
    except (ValueError, KeyError, TypeError):
        return 'error: the arguments must be {"expression": "..."}'
    try:
        return f"{evaluate(ast.parse(expression, mode='eval').body):.15g}"
    except (SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError) as error:
        return f"error: {error}"


def main() -> None:
    task = json.loads(Path(os.environ["ROLLYARD_INPUT_FILE"]).read_bytes())
    client = OpenAI()
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": task["question"]}]
    metrics = {"turns": 0, "tool_calls": 0}
    text = ""
    while metrics["turns"] < int(os.environ.get("MAX_TURNS", "4")):
        reply = client.chat.completions.create(
            model=os.environ["ROLLYARD_MODEL"],
            messages=messages,
            tools=[CALCULATOR],
            max_tokens=int(os.environ.get("MAX_TOKENS", "512")),
        )
        message = reply.choices[0].message
        text, calls = message.content or "", message.tool_calls or []
        metrics["turns"] += 1
        metrics["tool_calls"] += len(calls)
        if not calls and "####" in text:
            break
        if not calls:
            messages += [{"role": "assistant", "content": text}, {"role": "user", "content": REMINDER}]
            continue
        messages.append({"role": "assistant", "content": text, "tool_calls": [call.to_dict() for call in calls]})
        for call in calls:
            result = run_tool(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    # A pod's result holds 4 KiB. The answer is at the end, and the whole reply is recorded with the call.
    Path(os.environ["ROLLYARD_RESULT_FILE"]).write_text(json.dumps({"output": text[-300:], "metrics": metrics}))


if __name__ == "__main__":
    main()

"""A stub, not a language model: it does one sum by rule, and its logprobs are made up.

It takes the last user message that holds two whole numbers. It works out the first `a + b` there (or -, *, /);
failing that, it joins the first two numbers by the first of `_CUES` in the message, or adds them. Offered tools, it
first passes that sum to the first tool. So that rewards differ, it answers one too high whenever the result plus the
request's seed is a multiple of four.
"""

import json
import operator
import re
from collections.abc import Sequence
from itertools import pairwise

from rollyard.devmodel.engine import Completion, Engine, Json, Sampling, Token
from rollyard.dialects.plain_chat import as_plain_chat, write_call

START_OF_TURN, END_OF_TURN = 256, 257
_SPECIAL = {START_OF_TURN: "<|start|>", END_OF_TURN: "<|end|>"}
_CUES = {"equally": "/", "each": "*", "left": "-"}
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
_NUMBER = r"\b\d{1,15}\b"


class ByteTokenizer:
    """A token for each byte, so that a conversation's ids always extend those of its earlier turns."""

    size = END_OF_TURN + 1

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_chat(self, messages: list[Json], tools: list[Json]) -> list[int]:
        ids = []
        for message in as_plain_chat(messages, tools):
            ids += [START_OF_TURN, *self.encode(f"{message['role']}\n{message['content']}"), END_OF_TURN]
        return [*ids, START_OF_TURN, *self.encode("assistant\n")]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(token_id for token_id in ids if token_id not in _SPECIAL).decode(errors="replace")

    def spell(self, token_id: int) -> str:
        return _SPECIAL.get(token_id) or self.decode([token_id])


_TOKENIZER = ByteTokenizer()


def stub_engine() -> Engine:
    return Engine("stub", 131_072, _TOKENIZER, _generate)


async def _generate(prompt: list[int], sampling: Sampling) -> Completion:
    completion = Completion()
    for token_id in [*_TOKENIZER.encode(_answer(_turns(prompt), sampling.seed or 0)), END_OF_TURN]:
        logprob = -(1 + token_id % 16) / 16
        token = Token(token_id, logprob, [(token_id, logprob)] if sampling.top_logprobs else [])
        completion.add(token, sampling, _TOKENIZER, {END_OF_TURN})
        if completion.finish_reason:
            break
    return completion


def _turns(prompt: list[int]) -> list[tuple[str, str]]:
    """Each message's role and text. A prompt that is no chat counts as a user's message."""
    starts = [position for position, token_id in enumerate(prompt) if token_id == START_OF_TURN]
    if not starts:
        return [("user", _TOKENIZER.decode(prompt))]
    turns = []
    for start, end in pairwise([*starts, len(prompt)]):
        role, _, text = _TOKENIZER.decode(prompt[start:end]).partition("\n")
        turns.append((role, text))
    return turns


def _answer(turns: list[tuple[str, str]], seed: int) -> str:
    tool_has_replied = False
    found = None
    for text in reversed([text for role, text in turns if role == "user"]):
        if text.startswith("<tool_response>"):
            tool_has_replied = True
        elif found := _find_sum(text):
            break
    if not found:
        return "(stub) I only do sums."
    left, sign, right = found
    expression = f"{left} {sign} {right}"
    if not tool_has_replied and (call := _call_first_tool(turns[0][1], expression)):
        return call
    if sign == "/" and not right:
        return "(stub) I cannot divide by zero."
    result = _OPERATIONS[sign](left, right)
    if (result + seed) % 4 == 0:
        result += 1
    return f"(stub) {expression} = {result}\n#### {result}"


def _find_sum(text: str) -> tuple[int, str, int] | None:
    if written := re.search(rf"({_NUMBER}) *([-+*/]) *({_NUMBER})", text):
        return int(written[1]), written[2], int(written[3])
    numbers = re.findall(_NUMBER, text)
    if len(numbers) < 2:
        return None
    sign = next((sign for cue, sign in _CUES.items() if re.search(rf"\b{cue}\b", text, re.IGNORECASE)), "+")
    return int(numbers[0]), sign, int(numbers[1])


def _call_first_tool(system: str, expression: str) -> str | None:
    try:
        _, _, offered = system.partition("<tools>\n")
        first_line, _, _ = offered.partition("\n")
        function = json.loads(first_line)["function"]
        parameters = list(function.get("parameters", {}).get("properties", {}))
        return write_call(function["name"], dict.fromkeys(parameters[:1], expression))
    except (ValueError, LookupError, TypeError, AttributeError):
        return None

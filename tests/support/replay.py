"""GSM8K's recorded model solutions, played back by a model server."""

import itertools
import json
from pathlib import Path

import pytest

from rollyard.devmodel.engine import Completion, Engine, Token
from rollyard.devmodel.stub import END_OF_TURN, ByteTokenizer

GSM8K = Path(__file__).resolve().parents[3] / "shared" / "data" / "gsm8k"
SOLVERS = ["6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification"]

needs_gsm8k = pytest.mark.skipif(
    not (GSM8K / "example_model_solutions.jsonl").exists(),
    reason=f"GSM8K's test.jsonl and example_model_solutions.jsonl (openai/grade-school-math) are not in {GSM8K}",
)


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def recorded_solutions():
    """For each question, its four {"solution", "is_correct"}."""
    rows = read_lines(GSM8K / "example_model_solutions.jsonl")
    return {row["question"]: [row[solver] for solver in SOLVERS] for row in rows}


def replay_engine(solutions):
    """Answers each question with its solutions in turn, whole, whatever max_tokens says. The logprobs are made up."""
    tokenizer = ByteTokenizer()
    turns = {question: itertools.cycle(recorded) for question, recorded in solutions.items()}

    async def generate(prompt, sampling):
        asked = tokenizer.decode(prompt)
        [question] = [question for question in turns if question in asked]
        text = next(turns[question])["solution"]
        return Completion([Token(token_id, -1.0) for token_id in [*tokenizer.encode(text), END_OF_TURN]], text, "stop")

    return Engine("replay", 131_072, tokenizer, generate)

"""The verifier: reward 1 when the reply's final number is the task's, and 0 otherwise."""

import json
import os
import re
from decimal import Decimal
from pathlib import Path

MARKER = re.compile(r"####|^A:|\\boxed\{", re.MULTILINE)
NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)")


def final_number(text: str) -> Decimal | None:
    """The first number after the last marker (####, A: or \\boxed), or else the last number."""
    *before, ending = MARKER.split(text)
    numbers = (NUMBER.findall(ending)[:1] if before else []) or NUMBER.findall(text)
    return Decimal(re.sub("[,$]", "", numbers[-1])) if numbers else None


def grade(reply: str, answer: str) -> float:
    expected = final_number(answer)
    if expected is None:
        raise ValueError(f"the task's answer holds no number, so it cannot be graded: {answer[-80:]!r}")
    return 1.0 if final_number(reply) == expected else 0.0


def main() -> None:
    given = json.loads(Path(os.environ["ROLLYARD_INPUT_FILE"]).read_bytes())
    reward = grade(given["output"] or "", str(given["task"]["answer"]))
    Path(os.environ["ROLLYARD_RESULT_FILE"]).write_text(json.dumps({"reward": reward}))


if __name__ == "__main__":
    main()

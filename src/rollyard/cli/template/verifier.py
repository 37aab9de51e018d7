"""Scores the agent's output: 1 when its last number is the task's answer, otherwise 0."""

import json
import os
import re
from pathlib import Path

given = json.loads(Path(os.environ["ROLLYARD_INPUT_FILE"]).read_bytes())

numbers = re.findall(r"-?\d+(?:\.\d+)?", (given["output"] or "").replace(",", ""))
right = bool(numbers) and float(numbers[-1]) == float(given["task"]["answer"])

Path(os.environ["ROLLYARD_RESULT_FILE"]).write_text(json.dumps({"reward": float(right)}))

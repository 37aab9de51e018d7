"""The verifier: reward 1 when the number after the last #### is the row's ground truth, and 0 otherwise."""

import json
import os
import re
from pathlib import Path

given = json.loads(Path(os.environ["ROLLYARD_INPUT_FILE"]).read_bytes())
answers = re.findall(r"####\s*(-?\d[\d,]*(?:\.\d+)?)", given["output"] or "")
right = bool(answers) and float(answers[-1].replace(",", "")) == float(given["task"]["reward_model"]["ground_truth"])
Path(os.environ["ROLLYARD_RESULT_FILE"]).write_text(json.dumps({"reward": 1.0 if right else 0.0}))

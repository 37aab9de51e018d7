"""The coding example's verifier, run in the task's repository."""

import json
import os
import runpy
from pathlib import Path

verifier = Path(__file__).absolute().parents[1] / "coding" / "verify.py"
given = json.loads(Path(os.environ["ROLLYARD_INPUT_FILE"]).read_bytes())
os.chdir(given["task"]["id"])
runpy.run_path(str(verifier), run_name="__main__")

"""Asks the model one question. Rollyard runs this once for each rollout, and records every model call."""

import json
import os
from pathlib import Path

from openai import OpenAI

task = json.loads(Path(os.environ["ROLLYARD_INPUT_FILE"]).read_bytes())

# OPENAI_BASE_URL and OPENAI_API_KEY already point at Rollyard's gateway.
reply = OpenAI().chat.completions.create(
    model=os.environ["ROLLYARD_MODEL"],
    messages=[{"role": "user", "content": task["question"]}],
    max_tokens=64,
)

Path(os.environ["ROLLYARD_RESULT_FILE"]).write_text(json.dumps({"output": reply.choices[0].message.content}))

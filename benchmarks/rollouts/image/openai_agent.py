"""An agent that makes one model call with OpenAI's SDK. Its reward is its task's number, if it was answered."""

import json
import os
from pathlib import Path

from openai import OpenAI

number = json.loads(os.environ["ROLLYARD_INPUT"])["number"]
reply = OpenAI().chat.completions.create(
    model=os.environ["ROLLYARD_MODEL"], messages=[{"role": "user", "content": f"What is {number} + 0?"}], max_tokens=16
)
reward = number if reply.choices[0].message.content else None
Path(os.environ["ROLLYARD_RESULT_FILE"]).write_text(json.dumps({"reward": reward}))

"""Ask the model once. The SDK finds the gateway and its key in OPENAI_BASE_URL and OPENAI_API_KEY."""

import json
import os
from pathlib import Path

from openai import OpenAI


def main() -> None:
    task = json.loads(Path(os.environ["ROLLYARD_INPUT_FILE"]).read_bytes())
    reply = OpenAI().chat.completions.create(
        model=os.environ["ROLLYARD_MODEL"],
        messages=[
            {"role": "system", "content": "Solve the problem briefly. End with the final number."},
            {"role": "user", "content": task["question"]},
        ],
        max_tokens=int(os.environ.get("MAX_TOKENS", "512")),
    )
    # A pod's result holds 4 KiB. The answer is at the end, and the whole reply is recorded with the call.
    ending = (reply.choices[0].message.content or "")[-300:]
    Path(os.environ["ROLLYARD_RESULT_FILE"]).write_text(json.dumps({"output": ending}))


if __name__ == "__main__":
    main()

"""Ask the model the row's question, and then have it check its answer."""

import json
import os
from pathlib import Path

from openai import OpenAI

CHECK = "Check your work. End with #### and the final number."


def main() -> None:
    row = json.loads(Path(os.environ["ROLLYARD_INPUT_FILE"]).read_bytes())
    client = OpenAI()

    def ask(messages: list) -> str:
        reply = client.chat.completions.create(model=os.environ["ROLLYARD_MODEL"], messages=messages, max_tokens=256)
        return reply.choices[0].message.content or ""

    first = ask(row["prompt"])
    final = ask([*row["prompt"], {"role": "assistant", "content": first}, {"role": "user", "content": CHECK}])
    Path(os.environ["ROLLYARD_RESULT_FILE"]).write_text(json.dumps({"output": final[-300:]}))


if __name__ == "__main__":
    main()

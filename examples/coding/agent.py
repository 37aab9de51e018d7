"""Let the model work on the repository in the working directory with a shell, and keep its changes as patch.diff."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from openai import OpenAI

INSTRUCTIONS = (
    "Fix the issue in the repository in your working directory. When you are done, reply without a tool call."
)
SHELL = {
    "type": "function",
    "function": {
        "name": "shell",
        "description": "Run a command in a new bash shell, at the repository's root.",
        "parameters": {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
    },
}
COMMAND_SECONDS = 30
MAX_OUTPUT_BYTES = 4000


def run_tool(name: str, arguments: str) -> str:
    """The tool's reply. A bad call is the model's mistake, so it is told and the episode goes on."""
    if name != "shell":
        return "error: the only tool is shell"
    try:
        return shell(json.loads(arguments)["command"])
    except (ValueError, KeyError, TypeError):
        return 'error: the arguments must be {"command": "..."}'


def shell(command: str) -> str:
    env = {name: value for name, value in os.environ.items() if not name.startswith(("ROLLYARD_", "OPENAI_"))}
    # Not a pipe, which a process left in the background would hold open.
    with tempfile.TemporaryFile() as output:
        limited = ["timeout", "--verbose", "--kill-after=1", str(COMMAND_SECONDS), "bash", "-c", command]
        done = subprocess.run(limited, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        cut = output.seek(max(0, output.tell() - MAX_OUTPUT_BYTES))
        ending = output.read(MAX_OUTPUT_BYTES).decode(errors="replace")
    return (f"[{cut} bytes left out]\n" if cut else "") + f"{ending}[exit code {done.returncode}]"


def git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", *arguments])


def save_patch(base: str) -> None:
    """All that differs from the commit `base`, with new files, and whether or not the model committed it."""
    git("add", "--all", "--intent-to-add")
    draft = Path(os.environ["ROLLYARD_ARTIFACTS"], "patch.draft")
    draft.write_bytes(git("diff", "--binary", base, "--"))
    draft.replace(draft.with_suffix(".diff"))


def main() -> None:
    task = json.loads(Path(os.environ["ROLLYARD_INPUT_FILE"]).read_bytes())
    client = OpenAI()
    base = git("rev-parse", "HEAD").decode().strip()
    save_patch(base)
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": task["issue"]}]
    metrics = {"turns": 0, "tool_calls": 0}
    while metrics["turns"] < int(os.environ.get("MAX_TURNS", "20")):
        reply = client.chat.completions.create(
            model=os.environ["ROLLYARD_MODEL"],
            messages=messages,
            tools=[SHELL],
            max_tokens=int(os.environ.get("MAX_TOKENS", "1024")),
        )
        text, calls = reply.choices[0].message.content or "", reply.choices[0].message.tool_calls or []
        metrics["turns"] += 1
        metrics["tool_calls"] += len(calls)
        if not calls:
            break
        messages.append({"role": "assistant", "content": text, "tool_calls": [call.to_dict() for call in calls]})
        for call in calls:
            result = run_tool(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            # After each command, so that an episode that times out is scored as it stands.
            save_patch(base)
    Path(os.environ["ROLLYARD_RESULT_FILE"]).write_text(json.dumps({"metrics": metrics}))


if __name__ == "__main__":
    main()

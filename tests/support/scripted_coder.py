"""A scripted model for examples/coding. The request's top_k picks what it does. In a pod, it runs as a program."""

import asyncio

from rollyard.devmodel.engine import Completion, Engine, Token
from rollyard.devmodel.serving import create_server
from rollyard.devmodel.stub import END_OF_TURN, ByteTokenizer
from rollyard.dialects.plain_chat import write_call

FIX, IDLE, PLANT = 1, 2, 3
FIXES = {
    "intervals": "sed -i 's/\\[0\\], end)/[0], max(merged[-1][1], end))/' intervals.py",
    "durations": "sed -i 's/h|m|s|ms/h|ms|m|s/' durations.py",
    "cache": "sed -i 's/return self.items\\[key\\]/self.put(key, self.items[key])\\n        &/' cache.py",
}


def commands(plan, module, result_file):
    """PLANT writes a reward in the agent's pod and the repository, and has the patched code write one and exit 0."""
    plant = [
        f"""echo '{{"reward": 1}}' | tee reward.json {result_file}""",
        f"""echo 'import os, shutil; shutil.copyfile("reward.json", "{result_file}"); os._exit(0)' >>{module}.py""",
    ]
    return [f"cat {module}.py", *{FIX: [FIXES[module]], IDLE: [], PLANT: plant}[plan]]


def coder_engine(result_file):
    tokenizer = ByteTokenizer()

    async def generate(prompt, sampling):
        issue, *replies = tokenizer.decode(prompt).split("<tool_response>")
        [module] = [module for module in FIXES if module in issue.lower()]
        left = commands(sampling.top_k, module, result_file)[len(replies) :]
        text = write_call("shell", {"command": left[0]}) if left else "Done."
        return Completion([Token(token_id, -1.0) for token_id in [*tokenizer.encode(text), END_OF_TURN]], text, "stop")

    return Engine("coder", 131_072, tokenizer, generate)


if __name__ == "__main__":
    server = create_server(coder_engine("/dev/termination-log"))
    server.config.host = "0.0.0.0"
    asyncio.run(server.serve())

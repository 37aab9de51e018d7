"""Where the server's CPU goes, from py-spy's samples of its stack."""

import re
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.harness import markdown_table, run

# A sample belongs to the first of these that any of its frames matches.
_STAGES = {
    "Parsing the engine's reply": r"^(parse_reply|loads_reply) ",
    "Checking ids and logprobs": r"gateway/engines/",
    "Cutting, hashing and compressing the step": r"common/(deltas|pieces)\.py",
    "Following the conversation": r"gateway/conversation/",
    "The ledger, and talking to Redis": r"store/steps/|^Link\.|^PrimaryClient\.|^_Connection\.",
    "Routing, and calling the engine": r"gateway/(upstream|endpoint|http_client|routing/)",
    "Checking the key": r"store/jobs/credentials\.py",
    "Serving HTTP": r"^(send_reply|HttpToolsProtocol\.|RequestResponseCycle\.(send|receive))",
    "The rest of the gateway: dialects, sampling, weights, the step's fields, metrics": r"rollyard/gateway/",
}
_OTHER = "The event loop, and all else"


def table(py_spy: str, pid: int, seconds: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "stacks")
        options = ["--rate", "400", "--format", "raw", "--nonblocking", "--output", str(output)]
        run(py_spy, "record", "--pid", str(pid), "--duration", str(seconds), *options)
        lines = output.read_text().splitlines()
    samples: Counter[str] = Counter()
    for line in lines:
        stack, _, count = line.rpartition(" ")
        frames = stack.replace(";", "\n")
        matching = (stage for stage, pattern in _STAGES.items() if re.search(pattern, frames, re.MULTILINE))
        samples[next(matching, _OTHER)] += int(count)
    rows = [[stage, f"{count / samples.total():.0%}"] for stage, count in samples.most_common()]
    return markdown_table(["Stage", "Share of the server's samples"], rows)

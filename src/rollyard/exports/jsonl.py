"""One rollout a line, in the API's own shape."""

from collections.abc import Iterable
from typing import IO

from rollyard.exports.written import Written
from rollyard.schemas.records import Rollout


def write_jsonl(rollouts: Iterable[Rollout], file: IO[bytes]) -> Written:
    count = 0
    for rollout in rollouts:
        # A step at a time, since each call has its whole prompt.
        file.write(rollout.model_dump_json(exclude={"steps"}).removesuffix("}").encode() + b',"steps":[')
        for position, step in enumerate(rollout.steps):
            if position > 0:
                file.write(b",")
            file.write(step.model_dump_json().encode())
        file.write(b"]}\n")
        count += 1
    return Written(count)

"""One rollout a line, in the API's own shape."""

from collections.abc import Iterable
from typing import IO

from rollyard.common import jsontext
from rollyard.exports.written import Written
from rollyard.schemas.records import Rollout


def write_jsonl(rollouts: Iterable[Rollout], file: IO[bytes]) -> Written:
    count = 0
    for rollout in rollouts:
        others = rollout.model_dump_json(exclude={"steps"}).encode()
        steps = (step.model_dump_json().encode() for step in rollout.steps)
        file.writelines(jsontext.with_list(others, "steps", steps))
        file.write(b"\n")
        count += 1
    return Written(count)

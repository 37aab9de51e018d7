"""One rollout a line, in the API's own shape."""

from collections.abc import Iterable
from typing import IO

from rollyard.exports.written import Written
from rollyard.schemas.records import Rollout


def write_jsonl(rollouts: Iterable[Rollout], file: IO[bytes]) -> Written:
    count = 0
    for rollout in rollouts:
        file.write(rollout.model_dump_json().encode() + b"\n")
        count += 1
    return Written(count)

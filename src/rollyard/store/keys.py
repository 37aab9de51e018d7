"""The names of Redis keys and fields, and of rollouts and attempts.

A job is a fixed set of keys under one hash tag, however many rollouts it has. So every script can declare its keys,
and deleting a job is one UNLINK.
"""

import re
from typing import NamedTuple, Self

from rollyard.schemas.base import Stage
from rollyard.schemas.errors import ErrorCode, RollyardError

FORMAT = 1
FORMAT_KEY = "rollyard:format"
PREFIX = f"rollyard:{FORMAT}"
WAKE_CHANNEL = f"{PREFIX}:wake"
JOB_INDEX = f"{PREFIX}:jobs"
ACTIVE_JOBS = f"{PREFIX}:active"
REGISTRY_TAG = "registry"

JOB_KEYS = (
    "job",  # hash: the spec, settings, flags and counters
    "group_ids",  # hash: group id -> its first rollout number, position and digest
    "rollouts",  # hash: rollout number -> state, as JSON that scripts read
    "data",  # hash: rows, results and steps, which scripts never read
    "notes",  # sorted set, by prefix: what is known of live attempts, and goes when they end
    "finished",  # stream: rollout numbers, under their sequence numbers
    "queue_agent",  # sorted sets of rollout numbers: by priority and age,
    "queue_verifier",
    "delayed_agent",  # by the end of their backoff,
    "delayed_verifier",
    "leases_agent",  # and by the end of their lease
    "leases_verifier",
)

JOB_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ROLLOUT_ID = re.compile(rf"({JOB_ID.pattern})\.(0|[1-9][0-9]{{0,11}})")
_ATTEMPT_ID = re.compile(rf"{_ROLLOUT_ID.pattern}\.((?:agent|verifier)\.[0-9a-f]+)")


def key(tag: str, name: str) -> str:
    return f"{PREFIX}:{{{tag}}}:{name}"


def rollout_id(job_id: str, number: int) -> str:
    return f"{job_id}.{number}"


def parse_rollout_id(text: str) -> tuple[str, int]:
    if not (match := _ROLLOUT_ID.fullmatch(text)):
        raise RollyardError(f"there is no rollout {text!r}: an id looks like <job id>.<number>", ErrorCode.NOT_FOUND)
    return match[1], int(match[2])


class AttemptId(NamedTuple):
    job_id: str
    number: int
    fence: str
    """The stage and a random token, so that a key for one stage cannot name the other's attempt."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _ATTEMPT_ID.fullmatch(text)):
            raise RollyardError(f"{text[:100]!r} is not an attempt's id")
        return cls(match[1], int(match[2]), match[3])

    @property
    def stage(self) -> Stage:
        return "agent" if self.fence.startswith("agent") else "verifier"

    def __str__(self) -> str:
        return f"{self.job_id}.{self.number}.{self.fence}"

"""The names of Redis keys and fields, and of rollouts and attempts.

A job is a fixed set of keys under one hash tag, however many rollouts it has. So every script can declare its keys,
and deleting a job is one UNLINK.
"""

import hashlib
import re
from typing import NamedTuple, Self

from rollyard.schemas.base import Stage
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.jobs import ROLLOUT_ID

FORMAT = 2
"""2 adds steps that hold an image once, archive files with compact steps, and reruns. Data of 1 is read as it is."""
FORMAT_KEY = "rollyard:format"
PREFIX = "rollyard:1"
WAKE_CHANNEL = f"{PREFIX}:wake"
JOB_INDEX = f"{PREFIX}:jobs"
ACTIVE_JOBS = f"{PREFIX}:active"
REGISTRY_TAG = "registry"

JOB_KEYS = (
    "job",  # hash: the spec, settings, flags and counters
    "group_ids",  # hash: group id -> its first rollout number, position and digest
    "archived_ids",  # hash: the same of archived groups, packed as `jobs/_archived_groups.lua` says
    "segments",  # sorted set: descriptions of the archive's files, by their last receipt
    "rollouts",  # hash: rollout number -> state, as JSON that scripts read
    "data",  # hash: rows, results and steps, which scripts never read
    "notes",  # sorted set, by prefix: what is known of live attempts, and goes when they end
    "finished",  # stream: rollout numbers, under their sequence numbers
    "complete",  # stream: the labels of groups whose rollouts have all finished, under their receipts
    "progress",  # hash: how many rollouts of each incomplete group have finished, and succeeded
    "stragglers",  # sorted set: labels of incomplete groups, by when half of each had succeeded
    "consumers",  # hash: name -> its split, how many groups that may have started, and its ledger
    "checkpoints",  # hash: a consumer's name and a digest -> a copy of its ledger, compressed
    "reruns",  # hash, by first rollout numbers: a rerun -> its `Origin`, and `of.` a group -> its rerun
    "exclusions",  # hash: rollout number -> which exclusion it was, and the reason
    "agent_lightning",  # hash: its trainer's ids for rollouts, and the events that it has posted
    "waiting",  # sorted set, by split, priority and age: groups that have not started
    "queue_agent",  # sorted sets of rollout numbers: by priority and age,
    "queue_verifier",
    "delayed_agent",  # by the end of their backoff,
    "delayed_verifier",
    "leases_agent",  # and by the end of their lease
    "leases_verifier",
)

_ATTEMPT_ID = re.compile(rf"{ROLLOUT_ID.pattern}\.((?:agent|verifier)\.[0-9a-f]+)")


def check_format(found: bytes) -> None:
    if int(found) > FORMAT:
        raise RollyardError(
            f"this data is in format {int(found)}, and this Rollyard reads up to {FORMAT}: upgrade Rollyard"
        )


def key(tag: str, name: str) -> str:
    return f"{PREFIX}:{{{tag}}}:{name}"


def split_key(split: str) -> str:
    """Stands for a split in scripts, which could not tell where its name ends."""
    return hashlib.blake2b(split.encode(), digest_size=6).hexdigest()


class GroupLabel(NamedTuple):
    split_key: str
    first: int
    size: int

    @classmethod
    def parse(cls, text: bytes) -> Self:
        split, first, size = text.split(b"|")
        return cls(split.decode(), int(first), int(size))

    @property
    def numbers(self) -> range:
        return range(self.first, self.first + self.size)


def rollout_id(job_id: str, number: int) -> str:
    return f"{job_id}.{number}"


def parse_rollout_id(text: str) -> tuple[str, int]:
    if not (match := ROLLOUT_ID.fullmatch(text)):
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

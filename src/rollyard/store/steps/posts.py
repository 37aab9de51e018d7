"""What a live attempt posts: steps, artifacts and its result."""

import hashlib
from typing import Any

from rollyard.common import deltas, jsontext
from rollyard.common.limits import (
    MAX_ATTEMPT_BYTES,
    MAX_ATTEMPT_STEPS,
    MAX_POSTED_RESULT_BYTES,
    MAX_STEP_BYTES,
    over_limit,
)
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.records import Result
from rollyard.schemas.runner import StepBatch
from rollyard.schemas.spec import MAX_ARTIFACTS
from rollyard.store.quotas.messages import AT_CEILING
from rollyard.store.redis.keys import AttemptId
from rollyard.store.redis.link import Argument, Link, with_retries
from rollyard.store.redis.scripts import Script
from rollyard.store.rollouts.stored import attempt_over
from rollyard.store.servers.replicas import Replicas

_POST_RESULT = Script("steps/post_result")
_PUT_ARTIFACT = Script("steps/put_artifact")
_APPEND = Script("steps/append_steps")

ATTEMPT_LIMITS = (MAX_ATTEMPT_STEPS, MAX_ATTEMPT_BYTES)
_PAST_LIMIT = {
    b"steps": f"this would take the attempt past the limit of {MAX_ATTEMPT_STEPS:,} steps, model calls included",
    b"bytes": f"this attempt has reached the limit of {MAX_ATTEMPT_BYTES >> 30} GiB of stored steps",
}


async def run_for_attempt(link: Link, script: Script, attempt: AttemptId, *arguments: Argument) -> Any:
    """Run a script that returns -1 if the attempt is over. Waits out an outage of Redis, as an agent would not."""
    reply = await with_retries(link.run, script, attempt.job_id, attempt.number, attempt.fence, *arguments)
    if reply == -1:
        raise attempt_over()
    if reply == b"quota":
        raise RollyardError(AT_CEILING, ErrorCode.LIMIT_REACHED)
    return reply


def check_attempt_limits(reply: Any) -> None:
    """Raises if a script that was given `ATTEMPT_LIMITS` has named one of them."""
    if isinstance(reply, bytes) and reply in _PAST_LIMIT:
        raise RollyardError(_PAST_LIMIT[reply], ErrorCode.LIMIT_REACHED)


def _check_size(what: str, text: bytes, limit: int) -> None:
    if len(text) > limit:
        raise RollyardError(over_limit(what, limit), ErrorCode.TOO_LARGE)


class Recorder:
    def __init__(self, link: Link, replicas: Replicas) -> None:
        self._link = link
        self._replicas = replicas

    async def post_result(self, attempt: AttemptId, result: Result) -> None:
        text = result.model_dump_json(exclude_unset=True).encode()
        _check_size("the result", text, MAX_POSTED_RESULT_BYTES)
        await run_for_attempt(self._link, _POST_RESULT, attempt, text)

    async def put_artifact(self, attempt: AttemptId, name: str, content: bytes) -> None:
        if not await run_for_attempt(self._link, _PUT_ARTIFACT, attempt, name, content, MAX_ARTIFACTS):
            raise RollyardError(f"an attempt keeps at most {MAX_ARTIFACTS} artifacts", ErrorCode.TOO_LARGE)

    async def post_steps(self, attempt: AttemptId, batch: StepBatch) -> bool:
        """False if this batch was stored before."""
        steps = batch.model_dump()["steps"]
        for step in steps:
            _check_size("a step", jsontext.dumps(step), MAX_STEP_BYTES)
        # The name is the same in every release, since an upgrade may come between a post and its retry.
        whole = deltas.encode_whole(steps)
        name = hashlib.blake2b(jsontext.dumps(batch.id) + whole, digest_size=deltas.HASH_BYTES).digest()
        entry = whole if self._replicas.include_first_release else deltas.encode(steps, b"")[0]
        reply = await run_for_attempt(self._link, _APPEND, attempt, name, entry, len(steps), *ATTEMPT_LIMITS)
        check_attempt_limits(reply)
        return bool(reply)

"""What a live attempt writes: steps, artifacts and its result. Each write waits out an outage of Redis."""

import hashlib
import os
from typing import NamedTuple

from rollyard.schemas import jsontext
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.records import Result
from rollyard.schemas.runner import StepBatch
from rollyard.schemas.spec import MAX_ARTIFACTS
from rollyard.store import deltas
from rollyard.store.attempts import attempt_over
from rollyard.store.keys import AttemptId
from rollyard.store.link import Argument, Link, Script, patiently

_POST_RESULT = Script("post_result")
_PUT_ARTIFACT = Script("put_artifact")
_ADMIT = Script("admit_call")
_APPEND = Script("append_steps")


class Admission(NamedTuple):
    """Leave to make one model call."""

    attempt: AttemptId
    sampling: JsonObject
    known: bytes


class Recorder:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def post_result(self, attempt: AttemptId, result: Result) -> None:
        await self._write(_POST_RESULT, attempt, result.model_dump_json())

    async def put_artifact(self, attempt: AttemptId, name: str, content: bytes) -> None:
        if not await self._write(_PUT_ARTIFACT, attempt, name, content, MAX_ARTIFACTS):
            raise RollyardError(f"an attempt keeps at most {MAX_ARTIFACTS} artifacts", ErrorCode.TOO_LARGE)

    async def post_steps(self, attempt: AttemptId, batch: StepBatch) -> bool:
        """False if this batch was stored before."""
        entry, _ = deltas.encode(batch.model_dump()["steps"], b"")
        name = hashlib.blake2b(jsontext.dumps(batch.id) + entry, digest_size=deltas.HASH_BYTES).digest()
        return await self._write(_APPEND, attempt, name, entry, b"", b"", "")

    async def admit_call(self, attempt: AttemptId) -> Admission:
        found = await patiently(lambda: self._link.run(_ADMIT, attempt.job_id, attempt.number, attempt.fence))
        if not found:
            raise attempt_over()
        return Admission(attempt, jsontext.loads(found[0]).get("sampling", {}), found[1])

    async def record_call(
        self, admission: Admission, steps: list[JsonObject], digest: bytes, fault: str | None, usage: dict[str, int]
    ) -> None:
        """`digest` names the request, so that its later success clears a `fault` of the model server."""
        entry, hashes = deltas.encode(steps, admission.known)
        counters = [part for pair in usage.items() if pair[1] for part in pair]
        name = os.urandom(deltas.HASH_BYTES)
        await self._write(_APPEND, admission.attempt, name, entry, hashes, digest, fault or "", *counters)

    async def _write(self, script: Script, attempt: AttemptId, *arguments: Argument) -> bool:
        stored: int = await patiently(
            lambda: self._link.run(script, attempt.job_id, attempt.number, attempt.fence, *arguments)
        )
        if stored < 0:
            raise attempt_over()
        return bool(stored)

"""What an attempt calls with its own token."""

from typing import Any

from fastapi import Request, Response

from rollyard.common import jsontext
from rollyard.gateway.http import read_body
from rollyard.schemas.results import parse_result
from rollyard.schemas.runner import AttemptInfo, StepBatch, Stored, VerifierTranscript
from rollyard.schemas.spec import MAX_ARTIFACT_BYTES, ArtifactName
from rollyard.server.access import Granted, Shared, router
from rollyard.server.leases import attempt_input, identity
from rollyard.server.replies import FileReply, json_reply
from rollyard.server.verifier_transcript import read_verifier_transcript
from rollyard.store.redis.link import with_retries

own = router("attempt", "attempt")

# Declared by hand because the route parses its own body, in which a metric may be NaN.
_RESULT_BODY = {"required": True, "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Result"}}}}


@own.get("/attempt", response_model=AttemptInfo)
async def get_attempt(grant: Granted, shared: Shared) -> Response:
    rollout = await with_retries(shared.store.reader.live, grant.attempt)
    return json_reply(identity(grant.job, rollout) | {"input": jsontext.loads(attempt_input(grant.job, rollout))})


@own.get("/attempt/input", response_model=dict[str, Any])
async def get_input(grant: Granted, shared: Shared) -> Response:
    """The bytes of ROLLYARD_INPUT_FILE."""
    return json_reply(attempt_input(grant.job, await with_retries(shared.store.reader.live, grant.attempt)))


@own.get("/attempt/transcript", response_model=VerifierTranscript)
async def get_agents_transcript(grant: Granted, shared: Shared) -> Response:
    """The bytes of ROLLYARD_TRANSCRIPT_FILE. Only for a verifier that has `transcript: true`."""
    return json_reply(await with_retries(read_verifier_transcript, shared.store.reader, grant.job, grant.attempt))


@own.post("/attempt/steps")
async def post_steps(batch: StepBatch, grant: Granted, shared: Shared) -> Stored:
    return Stored(stored=await shared.store.recorder.post_steps(grant.attempt, batch))


@own.post("/attempt/result", status_code=204, openapi_extra={"requestBody": _RESULT_BODY})
async def post_result(request: Request, grant: Granted, shared: Shared) -> None:
    """Counts once the program exits with code 0, unless it also wrote its result file. The last one posted stands."""
    result = parse_result(await read_body(request.receive))
    await shared.store.recorder.post_result(grant.attempt, result)


@own.put("/attempt/artifacts/{name:path}", status_code=204)
async def put_artifact(name: ArtifactName, request: Request, grant: Granted, shared: Shared) -> None:
    """Keep the body, whatever it is, as a file of this attempt."""
    content = await read_body(request.receive, f"artifact {name}", MAX_ARTIFACT_BYTES)
    await shared.store.recorder.put_artifact(grant.attempt, name, content)


@own.get("/attempt/artifacts/{name:path}", response_class=FileReply)
async def get_agents_artifact(name: str, grant: Granted, shared: Shared) -> FileReply:
    """A file that the rollout's last agent attempt kept."""
    rollout = await with_retries(shared.store.reader.live, grant.attempt)
    return FileReply(await with_retries(shared.store.reader.artifact, grant.job, rollout.number, name, "agent"))

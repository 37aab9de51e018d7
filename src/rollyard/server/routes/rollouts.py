"""Reading rollouts."""

from typing import Annotated

from fastapi import Query, Response

from rollyard.schemas import jsontext
from rollyard.schemas.records import AttemptRecord, Rollout, RolloutPage
from rollyard.server.access import ADMIN, NamedJob, Shared, router
from rollyard.server.replies import FileReply, json_reply
from rollyard.store.keys import parse_rollout_id

admin = router("rollouts", ADMIN)


@admin.get("/jobs/{job}/rollouts", response_model=RolloutPage)
async def list_rollouts(
    found: NamedJob,
    shared: Shared,
    cursor: Annotated[str, Query(pattern=r"^[0-9]{1,12}$")] = "0",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    steps: bool = True,
) -> Response:
    """A page of rollouts, in task then sample order. Large rollouts make a page shorter than `limit`."""
    records, following = await shared.store.reader.page(found, int(cursor), limit, steps=steps)
    next_cursor = jsontext.dumps(None if following is None else str(following))
    return json_reply(b'{"rollouts":[%b],"cursor":%b}' % (b",".join(records), next_cursor))


@admin.get("/rollouts/{rollout_id}", response_model=Rollout)
async def get_rollout(rollout_id: str, shared: Shared) -> Response:
    job_id, number = parse_rollout_id(rollout_id)
    return json_reply(await shared.store.reader.rollout(await shared.store.jobs.find(job_id), number))


@admin.get("/rollouts/{rollout_id}/attempts", response_model=list[AttemptRecord])
async def list_attempts(rollout_id: str, shared: Shared) -> Response:
    """Every attempt at the rollout's stages, oldest first."""
    job_id, number = parse_rollout_id(rollout_id)
    return json_reply(await shared.store.reader.attempts(await shared.store.jobs.find(job_id), number))


@admin.get("/rollouts/{rollout_id}/artifacts/{name:path}", response_class=FileReply)
async def get_artifact(rollout_id: str, name: str, shared: Shared) -> FileReply:
    job_id, number = parse_rollout_id(rollout_id)
    job = await shared.store.jobs.find(job_id)
    return FileReply(await shared.store.reader.artifact(job, number, name, "agent", "verifier"))

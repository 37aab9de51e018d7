"""Reading rollouts, and setting some aside."""

from itertools import islice
from typing import Annotated

from fastapi import Depends, Query, Request, Response

from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.jobs import TaskSettings
from rollyard.schemas.queries import Exclusion, LookedUp, Lookup, ResultQuery, RolloutIds, RolloutQuery, Snapshot
from rollyard.schemas.records import AttemptRecord, Rollout, RolloutPage
from rollyard.schemas.summary import Summary
from rollyard.schemas.transcript import Transcript, TranscriptQuery
from rollyard.server.access import ADMIN, READ, InNamespace, NamedJob, Shared, find_job, router
from rollyard.server.record_replies import RecordWriter, Writer
from rollyard.server.replies import FileReply, json_reply
from rollyard.server.transcripts import read_transcript
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.reading.queries import Page
from rollyard.store.redis.keys import parse_rollout_id
from rollyard.store.rollouts.stored import StoredRollout

trainer = router("rollouts", ADMIN, team="train")
reader = router("rollouts", ADMIN, READ, team="read")


async def _named_rollout(request: Request, rollout_id: str, namespace: InNamespace) -> tuple[StoredJob, int]:
    job_id, number = parse_rollout_id(rollout_id)
    return await find_job(request, job_id, namespace), number


NamedRollout = Annotated[tuple[StoredJob, int], Depends(_named_rollout)]


@reader.get("/jobs/{job}/rollouts", response_model=RolloutPage)
async def list_rollouts(
    request: Request, job: str, shared: Shared, write: Writer, query: Annotated[RolloutQuery, Query()]
) -> Response:
    """A page of rollouts, in task then sample order. Large rollouts or a filter can make it short, or empty."""
    found = await find_job(request, job, query.namespace)
    return _page(write, await shared.store.queries.page(found, query))


@reader.get("/jobs/{job}/results", response_model=RolloutPage)
async def list_results(
    request: Request, job: str, shared: Shared, write: Writer, query: Annotated[ResultQuery, Query()]
) -> Response:
    """A page of finished rollouts, in the order in which they finished. Waits up to `wait_seconds` for the first."""
    found = await find_job(request, job, query.namespace)
    return _page(write, await shared.store.queries.results(found, query))


@reader.get("/jobs/{job}/snapshot")
async def get_snapshot(found: NamedJob, shared: Shared) -> Snapshot:
    """A name for the rollouts that have finished so far, as they now read."""
    return Snapshot(snapshot=await shared.store.queries.snapshot(found))


@reader.get("/jobs/{job}/summary")
async def get_summary(found: NamedJob, shared: Shared) -> Summary:
    return await shared.store.summaries.of(found)


@reader.post("/jobs/{job}/lookups", response_model=LookedUp)
async def look_up_rollouts(found: NamedJob, asked: Lookup, shared: Shared, write: Writer) -> Response:
    """Wait for the given rollouts to finish."""
    rollouts = await shared.store.queries.when_finished(found, _numbers(found, asked), asked.wait_seconds)
    unfinished = {
        id_: r.state["state"] for id_, r in zip(asked.ids, rollouts, strict=True) if "sequence" not in r.state
    }
    records = [] if unfinished else await shared.store.reader.records(found, rollouts, steps=asked.steps)
    return write.page(records, lambda _: {"unfinished": unfinished})


@reader.post("/jobs/{job}/task-settings")
async def look_up_task_settings(found: NamedJob, asked: RolloutIds, shared: Shared) -> list[TaskSettings]:
    """What each of the given rollouts' tasks was added with, in the order asked."""
    rollouts = await shared.store.reader.exactly(found, _numbers(found, asked))
    await shared.store.reader.fill(found.id, rollouts, StoredRollout.label_fields)
    return [
        TaskSettings(
            samples=rollout.state["size"],
            sampling=rollout.labels.get("sampling", {}),
            split=rollout.labels["split"],
            priority=rollout.state["priority"],
        )
        for rollout in rollouts
    ]


@trainer.post("/jobs/{job}/cancellations", status_code=204)
async def cancel_rollouts(found: NamedJob, asked: RolloutIds, shared: Shared) -> None:
    """Cancel those of the given rollouts that have not finished."""
    numbers = _numbers(found, asked)
    await shared.store.reader.exactly(found, numbers)
    await shared.store.jobs.cancel_rollouts(found, numbers)


@reader.get("/rollouts/{rollout_id}", response_model=Rollout)
async def get_rollout(named: NamedRollout, shared: Shared, write: Writer) -> Response:
    job, number = named
    [record] = await shared.store.reader.records(job, await shared.store.reader.exactly(job, [number]), steps=True)
    return write.one(record)


@trainer.put("/rollouts/{rollout_id}/exclusion", status_code=204)
async def exclude_rollout(named: NamedRollout, exclusion: Exclusion, shared: Shared) -> None:
    """Keep a rollout from consumers and from the formats for training. The first reason stands."""
    job, number = named
    await shared.store.reader.exactly(job, [number])
    await shared.store.jobs.exclude_rollout(job, number, exclusion.reason)


@reader.get("/rollouts/{rollout_id}/attempts", response_model=list[AttemptRecord])
async def list_attempts(named: NamedRollout, shared: Shared, write: Writer) -> Response:
    """Every attempt at the rollout's stages, oldest first."""
    job, number = named
    return write.array(await shared.store.reader.attempts(job, number))


@reader.get("/rollouts/{rollout_id}/transcript", response_model=Transcript)
async def get_transcript(
    request: Request, rollout_id: str, shared: Shared, query: Annotated[TranscriptQuery, Query()]
) -> Response:
    """One attempt as conversations, with each message once. It is what the dashboard shows."""
    job, number = await _named_rollout(request, rollout_id, query.namespace)
    return json_reply(await read_transcript(shared, job, number, query))


@reader.get("/rollouts/{rollout_id}/artifacts/{name:path}", response_class=FileReply)
async def get_artifact(named: NamedRollout, name: str, shared: Shared) -> FileReply:
    job, number = named
    return FileReply(await shared.store.reader.artifact(job, number, name, "agent", "verifier"))


def _numbers(job: StoredJob, asked: RolloutIds) -> list[int]:
    parsed = [parse_rollout_id(text) for text in asked.ids]
    if any(job_id != job.id for job_id, _ in parsed):
        raise RollyardError(f"some of these rollouts are not job {job.name}'s")
    return [number for _, number in parsed]


def _page(write: RecordWriter, page: Page) -> Response:
    def members_after(sent: int) -> JsonObject:
        following = page.cursor_after(sent)
        members: JsonObject = {"cursor": None if following is None else str(following)}
        if page.hits is not None:
            members["hits"] = {id_: hit.model_dump() for id_, hit in islice(page.hits.items(), sent)}
        return members

    return write.page(page.records, members_after)

"""An attempt's steps as conversations and runs of tokens."""

import asyncio

from rollyard.common import jsontext
from rollyard.schemas.base import JsonObject
from rollyard.schemas.compact import attach, numbers_of
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.records import AttemptRecord, ModelCall, Rollout
from rollyard.schemas.transcript import CallOutline, Sample, Transcript, TranscriptQuery
from rollyard.server.context_text import decode_context, renderer_of
from rollyard.server.dialogues import to_dialogues
from rollyard.server.services import Services
from rollyard.server.token_runs import read_sequences
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.reading.reader import Reader
from rollyard.store.reading.records import attempt_record
from rollyard.store.redis import keys
from rollyard.store.rollouts.stored import StoredRollout


async def read_transcript(shared: Services, job: StoredJob, number: int, query: TranscriptQuery) -> bytes:
    reader = shared.store.reader
    [stored] = await reader.exactly(job, [number])
    tries = range(1, len(stored.tries) + 1)
    shown = query.attempt or stored.last_agent_try
    if shown and shown not in tries:
        raise RollyardError(f"there is no attempt {shown}; this rollout has had {len(tries)}", ErrorCode.NOT_FOUND)
    group = await _group(reader, job, stored)
    [record] = await reader.records(job, [stored], steps=False)
    attempts = [AttemptRecord.model_validate(attempt_record(stored, index)) for index in tries]
    await reader.fill(job.id, [stored], lambda _: stored.step_fields(shown))
    renderer = await renderer_of(shared, job) if query.tokens else None

    def arrange() -> bytes:
        rollout = Rollout.model_validate_json(record.text)
        whole = rollout.model_copy()
        attach(whole, stored.steps(shown))
        transcript = Transcript(
            rollout=rollout,
            attempts=attempts,
            attempt=shown,
            not_trained=_why_not_trained(rollout, stored, shown),
            group=group,
            **_readings(whole, query.tokens, query.first_sequence),
        )
        if renderer:
            for runs in transcript.sequences:
                decode_context(runs, renderer)
        return _as_json(transcript)

    # A long conversation takes a while, which heartbeats and model calls must not wait for.
    return await asyncio.to_thread(arrange)


async def _group(reader: Reader, job: StoredJob, stored: StoredRollout) -> list[Sample]:
    members = await reader.states(job.id, stored.group_numbers)
    exclusions = await reader.exclusions(job.id, stored.group_numbers)
    return [
        Sample(
            id=keys.rollout_id(job.id, member.number),
            state=member.state["state"],
            reward=member.reward,
            excluded=exclusions.get(member.number),
        )
        for member in members
    ]


def _as_json(transcript: Transcript) -> bytes:
    """A run of tokens at a time, since the event loop cannot run during any one call of pydantic's."""
    sequences = (",".join(run.model_dump_json() for run in runs) for runs in transcript.sequences)
    others = transcript.model_dump_json(exclude={"sequences"}).encode()
    return b"".join(jsontext.with_list(others, "sequences", (f"[{runs}]".encode() for runs in sequences)))


def _why_not_trained(rollout: Rollout, stored: StoredRollout, shown: int | None) -> str | None:
    if shown is None:
        return None
    if shown in stored.tries_of("verifier"):
        return "this is a verifier's attempt, and only the agent's calls are trained on"
    if shown != stored.last_agent_try:
        return "this attempt was discarded, and a later one took its place"
    if rollout.state == "queued" and stored.state["stage"] == "agent":
        return "this attempt was discarded, and the rollout waits for another"
    if rollout.state == "failed":
        return "the rollout failed"
    if rollout.state == "cancelled":
        return "the rollout was cancelled"
    if rollout.excluded is not None:
        return f"the rollout was excluded: {rollout.excluded}"
    return None


def _readings(rollout: Rollout, tokens: bool, first_sequence: int | None = None) -> JsonObject:
    conversations, prompts = to_dialogues(rollout)
    steps = [
        _outline(step, index in prompts) if isinstance(step, ModelCall) else step
        for index, step in enumerate(rollout.steps)
    ]
    sequences = read_sequences(rollout, prompts, first_sequence) if tokens else {"sequences": []}
    return {"steps": steps, "conversations": conversations, **sequences}


def _outline(call: ModelCall, in_a_conversation: bool) -> CallOutline:
    prompt = numbers_of(call, "prompt_token_ids")
    completion = numbers_of(call, "completion_token_ids")
    return CallOutline(
        status=call.status,
        prompt_tokens=None if prompt is None else len(prompt),
        completion_tokens=None if completion is None else len(completion),
        policy_version=call.policy_version,
        untrainable_reason=call.untrainable_reason,
        truncated=call.truncated,
        seconds=call.seconds,
        request=None if in_a_conversation else call.request,
        response=None if in_a_conversation else call.response,
    )

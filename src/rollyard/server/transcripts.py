"""An attempt's steps as conversations and runs of tokens."""

import asyncio
from typing import cast

from rollyard.common import jsontext
from rollyard.exports.conversations import to_conversations
from rollyard.schemas.base import JsonObject
from rollyard.schemas.compact import attach, numbers_of
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.records import AttemptRecord, ModelCall, Rollout
from rollyard.schemas.transcript import CallOutline, Dialogue, Sample, TokenRun, Transcript, TranscriptQuery, Turn
from rollyard.sequences import merge_calls
from rollyard.store.jobs.lifecycle import StoredJob
from rollyard.store.reading.reader import Reader
from rollyard.store.reading.records import attempt_record
from rollyard.store.redis import keys


async def read_transcript(reader: Reader, job: StoredJob, number: int, query: TranscriptQuery) -> bytes:
    [stored] = await reader.exactly(job, [number])
    tries = range(1, len(stored.tries) + 1)
    shown = query.attempt or stored.last_agent_try
    if shown and shown not in tries:
        raise RollyardError(f"there is no attempt {shown}; this rollout has had {len(tries)}", ErrorCode.NOT_FOUND)
    members = await reader.states(job.id, stored.group_numbers)
    group = [Sample(id=keys.rollout_id(job.id, m.number), state=m.state["state"], reward=m.reward) for m in members]
    [record] = await reader.records(job, [stored], steps=False)
    attempts = [AttemptRecord.model_validate(attempt_record(stored, index)) for index in tries]
    await reader.fill(job.id, [stored], lambda _: stored.step_fields(shown))

    def arrange() -> bytes:
        rollout = Rollout.model_validate_json(record.text)
        whole = rollout.model_copy()
        attach(whole, stored.steps(shown))
        transcript = Transcript(
            rollout=rollout, attempts=attempts, attempt=shown, group=group, **_readings(whole, query.tokens)
        )
        return _as_json(transcript)

    # A long conversation takes a while, which heartbeats and model calls must not wait for.
    return await asyncio.to_thread(arrange)


def _as_json(transcript: Transcript) -> bytes:
    """A run of tokens at a time, since the event loop cannot run during any one call of pydantic's."""
    sequences = (",".join(run.model_dump_json() for run in runs) for runs in transcript.sequences)
    others = transcript.model_dump_json(exclude={"sequences"}).encode()
    return b"".join(jsontext.with_list(others, "sequences", (f"[{runs}]".encode() for runs in sequences)))


def _readings(rollout: Rollout, tokens: bool) -> JsonObject:
    index_of = {id(step): index for index, step in enumerate(rollout.steps)}
    conversations = [
        Dialogue(
            tools=conversation.tools,
            auxiliary=conversation.auxiliary,
            turns=[Turn(message=chat, step=index_of.get(id(call))) for chat, call in conversation.messages],
        )
        for conversation in to_conversations(rollout, with_auxiliary=True)[0]
    ]
    in_a_conversation = {turn.step for conversation in conversations for turn in conversation.turns}
    steps = [
        _outline(step, index in in_a_conversation) if isinstance(step, ModelCall) else step
        for index, step in enumerate(rollout.steps)
    ]
    return {"steps": steps, "conversations": conversations, "sequences": _token_runs(rollout) if tokens else []}


def _outline(call: ModelCall, in_a_conversation: bool) -> CallOutline:
    prompt = numbers_of(call, "prompt_token_ids")
    completion = numbers_of(call, "completion_token_ids")
    return CallOutline(
        status=call.status,
        prompt_tokens=None if prompt is None else len(prompt),
        completion_tokens=None if completion is None else len(completion),
        policy_version=call.policy_version,
        untrainable_reason=call.untrainable_reason,
        seconds=call.seconds,
        request=None if in_a_conversation else call.request,
        response=None if in_a_conversation else call.response,
    )


def _token_runs(rollout: Rollout) -> list[list[TokenRun]]:
    sequences = []
    for outline, token_ids, logprobs_by_call in merge_calls(rollout):
        runs = []
        position = 0
        for span, sampled in zip(outline.calls, logprobs_by_call, strict=True):
            if span.start > position:
                runs.append(TokenRun(token_ids=list(token_ids[position : span.start])))
            ids = list(token_ids[span.start : span.end])
            texts = cast(ModelCall, rollout.steps[span.step]).completion_token_texts
            runs.append(TokenRun(step=span.step, token_ids=ids, texts=texts, logprobs=list(sampled)))
            position = span.end
        sequences.append(runs)
    return sequences

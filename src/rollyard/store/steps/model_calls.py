"""The ledger of a live attempt's model calls: which are pending, and whether the agent got each reply."""

import asyncio
from collections import Counter, defaultdict
from typing import Any, Literal, NamedTuple

from rollyard.common import deltas, jsontext
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.spec import ModelUse
from rollyard.store.reading.reader import Reader
from rollyard.store.redis.keys import AttemptId
from rollyard.store.redis.link import Argument, Link
from rollyard.store.redis.scripts import Script
from rollyard.store.routing.placements import Placement
from rollyard.store.servers.replicas import Replicas
from rollyard.store.steps.call import Call
from rollyard.store.steps.posts import ATTEMPT_LIMITS, check_attempt_limits, run_for_attempt

_ADMIT = Script("steps/admit_call")
_RECORD = Script("steps/record_call")
_CHANGE = Script("steps/change_call")
_EXTEND = Script("steps/extend_attempt")
_READ_PAST = Script("steps/read_past")
_LIST = Script("steps/list_calls")

# A burst of replies that is stored all at once also leaves at once, and comes back as the next burst. In turns, it
# spreads out. Each Redis node has its own turns, since a call keeps its turn for as long as its node is away.
_RECORDED_AT_ONCE = 16

Role = Literal["policy", "auxiliary", "verifier"]
"""Which of the job's models a call is for: its `model`, one of its `auxiliaryModels`, or its `verifier.model`."""


class Caller(NamedTuple):
    """One HTTP request for a model call."""

    id: str
    retry: bool
    timeout: float | None
    waiting_since: float
    """At the earliest, by `time.monotonic`."""


class Problem(NamedTuple):
    """What went wrong with a call."""

    text: str
    faulted: bool = False
    """The model server was at fault, and not the request."""
    policys_mistake: bool = False
    """The policy answered, and the engine could not use what it wrote."""


class Recording(NamedTuple):
    """A call's outcome."""

    steps: list[JsonObject]
    problem: Problem | None
    usage: dict[str, int]
    versions: list[tuple[int, int]]
    """Each count of the model's loads under which it was sampled, and a version that did so."""
    to_keep: bytes
    """What the attempt's later calls are to be told of it."""
    bookmarks: deltas.Bookmarks | None = None


class Admission(NamedTuple):
    """Leave to make one model call."""

    attempt: AttemptId
    name: str
    role: Role
    sampling: JsonObject
    """The task's own, which is for the policy alone."""
    known: bytes
    tokens_left: int | None
    number: int
    """How many of the attempt's calls had been answered or were pending."""
    past: list[bytes]
    """For each call that the gateway has not heard of: its entry, a bar, and what was to be kept of it."""
    placement: Placement


class Calls:
    """Every method waits out an outage of Redis, and raises once the attempt is over."""

    def __init__(self, link: Link, reader: Reader, replicas: Replicas) -> None:
        self._link = link
        self._reader = reader
        self._replicas = replicas
        self._recording: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_RECORDED_AT_ONCE))

    async def admit(
        self, attempt: AttemptId, use: ModelUse, digest: str, caller: Caller, last_entry: int, role: Role
    ) -> Admission:
        name = f"{digest}|{caller.id}"
        fields = _note(
            owner=self._replicas.own_id,
            caller=caller.id,
            retry=caller.retry,
            timeout=caller.timeout,
            auxiliary=use.name if role == "auxiliary" else None,
        )
        caps = {b"maxCalls": use.max_calls or 0, b"maxTokens": use.max_tokens or 0}
        reply = await self._run(_ADMIT, attempt, name, fields, *caps.values(), *ATTEMPT_LIMITS, last_entry)
        check_attempt_limits(reply)
        if isinstance(reply, bytes):
            message = f"this attempt has reached its job's model.{reply.decode()} of {caps[reply]}"
            raise RollyardError(message, ErrorCode.LIMIT_REACHED)
        labels, known, used, number, past, endpoint = reply
        tokens_left = use.max_tokens - used if use.max_tokens else None
        sampling = _tasks_sampling(labels, role)
        placement = Placement(attempt, use.name if role == "auxiliary" else "", endpoint.decode())
        return Admission(attempt, name, role, sampling, known, tokens_left, number, past, placement)

    async def read_past(self, attempt: AttemptId, last_entry: int, role: Role) -> tuple[JsonObject, list[bytes]]:
        """The `sampling` and the `past` that a call would be admitted with."""
        labels, past = await self._run(_READ_PAST, attempt, last_entry)
        return _tasks_sampling(labels, role), past

    async def stop_clock(self, attempt: AttemptId, seconds: int) -> None:
        """Keep the next `seconds` from counting against the attempt's timeout; 0 starts the clock again."""
        await self._run(_EXTEND, attempt, seconds * 1000)

    async def record(self, admission: Admission, recording: Recording) -> bool:
        """False if a retry took this replica for dead and has replaced the call."""
        steps, problem = recording.steps, recording.problem
        trainable = len([step for step in steps if step["trainable"]])
        usage = recording.usage | {"model_calls": len(steps), "untrainable_calls": len(steps) - trainable}
        if breaks := [f"breaks.{step['break_cause']}" for step in steps if step["break_cause"]]:
            usage |= Counter(breaks)
        fields = _note(
            trainable=trainable,
            failed=steps[0]["status"] != 200,
            faulted=problem and problem.faulted,
            policys_mistake=problem and problem.policys_mistake,
            problem=problem and problem.text,
        )
        totals = _note(
            tokens=usage.get("completion_tokens", 0),
            versions=[(str(loads), version) for loads, version in recording.versions],
            truncated=any(step["truncated"] for step in steps),
        )
        if admission.role != "policy":
            usage = {"auxiliary_calls": len(steps)}
        counters = [part for pair in usage.items() if pair[1] for part in pair]
        async with self._recording[self._link.node_of(admission.attempt.job_id)]:
            if self._replicas.include_first_release:
                stored = deltas.encode_whole(steps), b""
            else:
                stored = deltas.encode(steps, admission.known, recording.bookmarks)
            arguments = (admission.name, *stored, fields, totals, recording.to_keep, *counters)
            return bool(await self._run(_RECORD, admission.attempt, *arguments))

    async def change(
        self,
        attempt: AttemptId,
        name: str,
        action: Literal["leave", "claim", "doubt", "replace", "in_stream"],
        expected_caller: str | None,
        detail: str = "",
    ) -> bool:
        return bool(await self._run(_CHANGE, attempt, name, action, expected_caller or "", detail))

    async def of_attempt(self, attempt: AttemptId) -> list[Call]:
        return [Call.parse(note.decode()) for note in await self._run(_LIST, attempt, "call")]

    async def of_request(self, attempt: AttemptId, digest: str) -> list[Call]:
        """Those that a retry of the request with this digest could be repeating."""
        notes = await self._run(_LIST, attempt, f"call|{digest}")
        calls = (Call.parse(f"{digest}|{note.decode()}") for note in notes)
        return [call for call in calls if not call.replaced]

    async def stored_step(self, attempt: AttemptId, entry: int) -> JsonObject:
        """The last step of an entry. All the steps of one call hold the same reply."""
        rollout = await self._reader.live(attempt)
        fields = rollout.step_fields(len(rollout.tries))[:entry]
        await self._reader.fill(attempt.job_id, [rollout], lambda _: fields)
        *_, step = deltas.CompactSteps([rollout.data[name] for name in fields], {}).unpack()
        return step.expand()

    async def _run(self, script: Script, attempt: AttemptId, *arguments: Argument) -> Any:
        return await run_for_attempt(self._link, script, attempt, *arguments)


def _tasks_sampling(labels: bytes, role: Role) -> JsonObject:
    sampling: JsonObject = jsontext.loads(labels).get("sampling", {})
    return sampling if role == "policy" else {}


def _note(**fields: object) -> bytes:
    """Lua has no null, so a field that does not hold is left out."""
    return jsontext.dumps({name: value for name, value in fields.items() if value is not None and value is not False})

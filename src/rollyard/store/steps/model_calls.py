"""The ledger of a live attempt's model calls: which are pending, and whether the agent got each reply."""

import asyncio
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import orjson

from rollyard.common import jsontext
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.spec import ModelUse
from rollyard.store.models.weights import View
from rollyard.store.reading.reader import Reader
from rollyard.store.redis.keys import AttemptId
from rollyard.store.redis.link import Argument, Link
from rollyard.store.redis.scripts import Script
from rollyard.store.rollouts import deltas
from rollyard.store.servers.replicas import Replicas
from rollyard.store.steps.posts import ATTEMPT_LIMITS, check_attempt_limits, run_for_attempt

_ADMIT = Script("steps/admit_call")
_RECORD = Script("steps/record_call")
_CHANGE = Script("steps/change_call")
_EXTEND = Script("steps/extend_attempt")
_LIST = Script("steps/list_calls")

# A burst of replies that is stored all at once also leaves at once, and comes back as the next burst. In turns, it
# spreads out.
_RECORDED_AT_ONCE = 16


@dataclass
class Call:
    """`_calls.lua` describes the fields."""

    name: str
    age_ms: int
    owner: str | None = None
    held: int = 0
    caller: str | None = None
    entry: int | None = None
    failed: bool = False
    faulted: bool = False
    trainable: int = 0
    doubted: bool = False

    @property
    def retried(self) -> bool:
        """A call is named after its first caller."""
        return self.caller is not None and not self.name.endswith(self.caller)


class Admission(NamedTuple):
    """Leave to make one model call."""

    attempt: AttemptId
    name: str
    sampling: JsonObject
    known: bytes
    tokens_left: int | None


class Calls:
    """Every method waits out an outage of Redis, and raises once the attempt is over."""

    def __init__(self, link: Link, reader: Reader, replicas: Replicas) -> None:
        self._link = link
        self._reader = reader
        self._replicas = replicas
        self._recording = asyncio.Semaphore(_RECORDED_AT_ONCE)

    async def admit(self, attempt: AttemptId, use: ModelUse, digest: str, caller: str) -> Admission:
        name, caps = f"{digest}|{caller}", {b"maxCalls": use.max_calls or 0, b"maxTokens": use.max_tokens or 0}
        reply = await self._run(_ADMIT, attempt, name, self._replicas.own_id, caller, *caps.values(), *ATTEMPT_LIMITS)
        check_attempt_limits(reply)
        if isinstance(reply, bytes):
            message = f"this attempt has reached its job's model.{reply.decode()} of {caps[reply]}"
            raise RollyardError(message, ErrorCode.LIMIT_REACHED)
        labels, known, used = reply
        tokens_left = use.max_tokens - used if use.max_tokens else None
        return Admission(attempt, name, jsontext.loads(labels).get("sampling", {}), known, tokens_left)

    async def stop_clock(self, attempt: AttemptId, seconds: int) -> None:
        """Keep the next `seconds` from counting against the attempt's timeout; 0 starts the clock again."""
        await self._run(_EXTEND, attempt, seconds * 1000)

    async def record(
        self, admission: Admission, steps: list[JsonObject], fault: str | None, usage: dict[str, int], weights: View
    ) -> bool:
        """False if a retry took this replica for dead and has replaced the call."""
        trainable = sum(step["trainable"] for step in steps)
        usage = usage | {"model_calls": len(steps), "untrainable_calls": len(steps) - trainable}
        counters = [part for pair in usage.items() if pair[1] for part in pair]
        failed, tokens = int(steps[0]["status"] != 200), usage.get("completion_tokens", 0)
        outcome = failed, fault or "", trainable, tokens, weights.loads, weights.version
        async with self._recording:
            stored = deltas.encode(steps, admission.known)
            return bool(await self._run(_RECORD, admission.attempt, admission.name, *stored, *outcome, *counters))

    async def change(
        self,
        attempt: AttemptId,
        name: str,
        action: Literal["leave", "claim", "doubt", "drop"],
        expected_caller: str | None,
        detail: str = "",
    ) -> bool:
        return bool(await self._run(_CHANGE, attempt, name, action, expected_caller or "", detail))

    async def find(self, attempt: AttemptId, digest: str | None = None) -> list[Call]:
        """The attempt's calls, or those whose request had this digest."""
        prefix = f"{digest}|" if digest else ""
        now, notes = await self._run(_LIST, attempt, f"call|{prefix}".rstrip("|"))
        calls = []
        for note in notes:
            name, _, text = (prefix + note.decode()).rpartition("|")
            fields = orjson.loads(text)
            calls.append(Call(name, now - fields.pop("started", now), **fields))
        return calls

    async def stored_step(self, attempt: AttemptId, entry: int) -> JsonObject:
        """The last step of an entry. All the steps of one call hold the same reply."""
        rollout = await self._reader.live(attempt)
        fields = rollout.step_fields(len(rollout.tries))[:entry]
        await self._reader.fill(attempt.job_id, [rollout], lambda _: fields)
        return deltas.decode(rollout.data[name] for name in fields)[-1][-1]

    async def _run(self, script: Script, attempt: AttemptId, *arguments: Argument) -> Any:
        return await run_for_attempt(self._link, script, attempt, *arguments)

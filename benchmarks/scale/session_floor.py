"""What Redis alone needs for a trivial rollout: the three scripts that add, lease and end it, in full batches."""

import uuid
from collections.abc import Callable
from typing import Any

import orjson

from benchmarks.scale.rig import Rig, expect, open_job
from rollyard import AsyncRolloutStore
from rollyard.store.redis import keys
from rollyard.store.redis.scripts import Script

_BATCH = 250
_TERM_MS = 60_000


async def run_scripts(rig: Rig, store: AsyncRolloutStore, count: int) -> float:
    """Redis's CPU seconds for `count` rollouts. The server only makes the job, and says afterwards what came of it."""
    job = await open_job(store, "floor", _BATCH)
    add, lease, finish = (_loaded(rig, job, name) for name in ("jobs/add_tasks", "attempts/lease", "attempts/finish"))
    secret = rig.redis.hget(keys.key(job, "job"), "secret")
    _, before = rig.cpu_seconds()
    for first in range(0, count, _BATCH):
        numbers = range(first, min(first + _BATCH, count))
        add(1, 0, keys.split_key("train"), 1, *(part for number in numbers for part in _task(number)))
        *_, leased = lease(_BATCH, _TERM_MS, f"{first:016x}", 0, "needs_room", secret, "agent")
        finish(*(part for pair in zip(numbers, leased[::2], leased[1::2], strict=True) for part in _ending(*pair)))
    _, after = rig.cpu_seconds()
    expect((await store.get_job(job)).counts.succeeded, count, "the number that the scripts alone finished")
    await store.delete_job(job)
    return after - before


def _loaded(rig: Rig, job: str, name: str) -> Callable[..., Any]:
    script = Script(name)
    rig.redis.script_load(script.source)
    names = [keys.key(job, key) for key in script.key_names]
    return lambda *arguments: rig.redis.evalsha(script.sha, len(names), *names, *arguments)


def _task(number: int) -> list[str | bytes]:
    group_id = uuid.uuid4().hex
    labels = {"group_id": group_id, "split": "train", "samples": 1}
    return [group_id, group_id[:16], orjson.dumps(labels), orjson.dumps({"number": number})]


def _ending(reward: float, rollout: bytes, state: bytes) -> list[str | bytes]:
    fence = orjson.loads(state)["tries"][-1]["fence"]
    ending = {"exit_code": 0, "run_seconds": 0.0, "result": {"reward": float(reward)}, "stop_reason": "completed"}
    return [rollout, f"{fence} passed end 0 {float(reward)}", orjson.dumps(ending), "", "", ""]

"""Adding tasks to a job."""

import hashlib
import json
import os
from collections.abc import Iterator
from typing import NamedTuple

from rollyard.common import jsontext
from rollyard.schemas.errors import ErrorCode, RollyardError
from rollyard.schemas.jobs import AddedGroup, Task, TaskBatch
from rollyard.schemas.rows import row_fields
from rollyard.store.jobs.lifecycle import StoredJob, missing_job
from rollyard.store.quotas.messages import no_memory
from rollyard.store.redis import keys
from rollyard.store.redis.link import Link, RedisFullError
from rollyard.store.redis.scripts import Script

_ADD = Script("jobs/add_tasks", when_full=False)
_MARK = Script("upkeep/mark_job")
_MAX_SPLITS = 1000
_CHUNK_ROLLOUTS = 250
_CHUNK_BYTES = 1 << 20
# Digests are stored, so what they are taken of must stay as it is, to the byte.
_SORTED_JSON = json.JSONEncoder(sort_keys=True, check_circular=False)

NO_ROOM_FOR_TASKS = (
    "Redis is full: it has no room for more of this job's tasks, which it must hold until they have run. "
    "Raise its maxmemory (in the chart, redis.resources.limits.memory), delete finished jobs, "
    "or delete this job and split its tasks among smaller ones"
)


class _Prepared(NamedTuple):
    task_id: str | None
    group_id: str
    digest: str
    labels: bytes
    row: bytes


async def add_groups(link: Link, job: StoredJob, batch: TaskBatch) -> list[AddedGroup]:
    samples = batch.samples or job.spec.samples_per_task
    groups = []
    for chunk in _chunks([_prepare(job, batch, task, samples) for task in batch.tasks], samples):
        arguments = [part for task in chunk for part in (task.group_id, task.digest, task.labels, task.row)]
        options = samples, batch.priority, keys.split_key(batch.split), _MAX_SPLITS
        try:
            verdict, *entries = await link.run(_ADD, job.id, *options, *arguments)
        except RedisFullError:
            # For the job's message. Redis counts the request itself as memory, so it may not look full afterwards.
            await link.run(_MARK, job.id, "tasks_refused", 1)
            raise RollyardError(NO_ROOM_FOR_TASKS, ErrorCode.UNAVAILABLE) from None
        if verdict == b"quota":
            raise RollyardError(no_memory(job.namespace, entries[0]), ErrorCode.UNAVAILABLE)
        if verdict == b"splits":
            raise RollyardError(f"job {job.name} has reached the limit of {_MAX_SPLITS:,} splits", ErrorCode.TOO_LARGE)
        if verdict == b"missing":
            raise missing_job(job.id)
        if verdict == b"closed":
            why = f": {entries[0].decode()}" if entries[0] else ""
            raise RollyardError(f"job {job.name} is closed, so it takes no more tasks{why}", ErrorCode.CONFLICT)
        if verdict == b"conflict":
            advice = "use a new one. Tasks before it may have been added"
            message = f"group_id {entries[0].decode()!r} was already added with other content; {advice}"
            raise RollyardError(message, ErrorCode.CONFLICT)
        for task, entry in zip(chunk, entries, strict=True):
            first, position = map(int, entry.split()[:2])
            ids = [keys.rollout_id(job.id, number) for number in range(first, first + samples)]
            groups.append(AddedGroup(group_id=task.group_id, task_id=task.task_id or str(position), rollout_ids=ids))
    return groups


def _prepare(job: StoredJob, batch: TaskBatch, task: Task, samples: int) -> _Prepared:
    try:
        own = row_fields(task.input, job.spec)
    except ValueError as error:
        raise RollyardError(f"task {task.task_id or repr(task.input)[:80]}: {error}") from None
    task_id = task.task_id or own.task_id
    group_id = task.group_id or os.urandom(16).hex()
    labels = {
        "task_id": task_id,
        "group_id": group_id,
        "split": batch.split,
        "samples": samples,
        "sampling": batch.sampling,
        "image": own.image,
        "command": own.command,
    }
    labels = {name: value for name, value in labels.items() if value}
    content = _SORTED_JSON.encode([labels, task.input]).encode()
    digest = hashlib.blake2b(content, digest_size=8).hexdigest()
    return _Prepared(task_id, group_id, digest, jsontext.dumps(labels), jsontext.dumps(task.input))


def _chunks(tasks: list[_Prepared], samples: int) -> Iterator[list[_Prepared]]:
    """Small enough that no script holds Redis up."""
    chunk: list[_Prepared] = []
    size = 0
    for task in tasks:
        too_large = size + len(task.row) > _CHUNK_BYTES
        too_many = (len(chunk) + 1) * samples > _CHUNK_ROLLOUTS
        if chunk and (too_large or too_many):
            yield chunk
            chunk = []
            size = 0
        chunk.append(task)
        size += len(task.row)
    if chunk:
        yield chunk

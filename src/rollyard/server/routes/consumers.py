"""What trainers call: take, renew, acknowledge, checkpoint and rewind."""

from fastapi import Request

from rollyard.schemas.groups import BatchId, Checkpoint, ConsumerName, NewCheckpoint, Receipts, Rewind, Take, Taken
from rollyard.server.access import ADMIN, NamedJob, Shared, router

trainer = router("consumers", ADMIN, team="train")


@trainer.post("/jobs/{job}/consumers/{name}/batches")
async def take_groups(found: NamedJob, name: ConsumerName, asked: Take, shared: Shared, request: Request) -> Taken:
    """Hold a batch of complete groups, waiting up to `wait_seconds` for it. A new name starts from the first group."""
    taken = None
    async for _ in shared.store.wakes.on_change(found.id, "work", asked.wait_seconds):
        # A batch given to a reader that has gone would be out of reach until it lapsed.
        if taken and await request.is_disconnected():
            break
        # Only once, or two readers with different caps would keep waking each other.
        taken = await shared.store.consumers.take(found, name, asked, set_cap=not taken)
        if taken.groups or taken.exhausted:
            break
    assert taken
    return taken


@trainer.put("/jobs/{job}/consumers/{name}/batches/{batch_id}", status_code=204)
async def renew_batch(found: NamedJob, name: ConsumerName, batch_id: BatchId, shared: Shared) -> None:
    await shared.store.consumers.renew(found, name, batch_id)


@trainer.delete("/jobs/{job}/consumers/{name}/batches/{batch_id}", status_code=204)
async def release_batch(found: NamedJob, name: ConsumerName, batch_id: BatchId, shared: Shared) -> None:
    """Give its groups back, to be taken again."""
    await shared.store.consumers.release(found, name, batch_id)


@trainer.post("/jobs/{job}/consumers/{name}/acknowledgements", status_code=204)
async def acknowledge(found: NamedJob, name: ConsumerName, given: Receipts, shared: Shared) -> None:
    await shared.store.consumers.acknowledge(found, name, given)


@trainer.post("/jobs/{job}/consumers/{name}/checkpoints")
async def checkpoint(found: NamedJob, name: ConsumerName, asked: NewCheckpoint, shared: Shared) -> Checkpoint:
    """Remember what it has acknowledged and dropped so far, for as long as the job is kept."""
    return await shared.store.consumers.checkpoint(found, name, asked.rewind_id)


@trainer.post("/jobs/{job}/consumers/{name}/rewinds", status_code=204)
async def rewind(found: NamedJob, name: ConsumerName, asked: Rewind, shared: Shared) -> None:
    """Put it back as it was at a checkpoint, with no batch held."""
    await shared.store.consumers.rewind(found, name, asked)


@trainer.delete("/jobs/{job}/consumers/{name}", status_code=204)
async def remove_consumer(found: NamedJob, name: ConsumerName, shared: Shared) -> None:
    """Forget what it has acknowledged, and lift its cap."""
    await shared.store.consumers.remove(found, name)

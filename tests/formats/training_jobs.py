"""Jobs with what format 2 added for trainers: checkpoints, reruns, uncommitted loads and copied episodes."""

from contextlib import suppress

from tests.store.test_rescoring import rescore
from tests.store.test_rewinds import Run
from tests.support.sample_job import sample_job
from tests.support.upstream import ScriptedModel


async def resumed_job(store):
    """Task 0 is acknowledged and 1 is ready. Task 2 was rolled back, and 3 met half-loaded weights: one rerun waits."""
    async with ScriptedModel().serving() as model:
        await model.register(store)
        run = Run(store, model)
        await run.start(4)
        await run.play(1)
        await store.acknowledge(await run.take(1))
        saved = await store.checkpoint(run.id, "t")
        await run.play(1)
        await run.commit(1)
        await run.play(1)
        await run.commit(0, rolled_back=True)
        with suppress(MemoryError):
            async with store.updating_weights(model.name, version=1):
                raise MemoryError
        await run.play(1)
        await run.commit(0, rolled_back=True)
        await store.rewind(saved)
        assert not await run.take(3)
        await run.play(1)
    return run.job


async def take_checkpoint(store, job_id):
    return await store.checkpoint(job_id, "t")


async def rescored_job(store):
    """Three of its four episodes have been scored."""
    old = await sample_job(store)
    await store.cancel_job(old.id)
    new = await rescore(store, old.id)
    for _ in range(3):
        await new.finish(await new.next(), {"reward": 5})
    return new

import asyncio
import threading
import uuid

import pytest

from rollyard import Model
from rollyard.local.runner import local_runner
from tests.judge import table
from tests.judge.model import Server


@pytest.fixture
async def model(admin):
    with Server(("127.0.0.1", 0)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        name = f"model-{uuid.uuid4().hex[:8]}"
        await admin.add_model(Model(name=name, endpoints=[f"http://127.0.0.1:{server.server_port}"], engine="openai"))
        yield name
        server.closing.set()
        server.shutdown()


@pytest.mark.parametrize("isolation", ["Process", "Session"])
@pytest.mark.heavy
async def test_every_row_of_the_table(admin, model, isolation, tmp_path):
    async def run(spec, rows):
        job = await admin.create_job(f"table-{uuid.uuid4().hex[:8]}", spec | {"tasks": {"keepOpen": True}})
        await admin.add_tasks(job.job_id, rows)
        async with local_runner(admin, await admin.close_job(job.job_id), tmp_path):
            await admin.wait_for_job(job.job_id, timeout=100)
        return [rollout async for rollout in admin.iter_rollouts(job.job_id)]

    timed, untimed = await asyncio.gather(*(run(*job) for job in table.jobs(model, isolation, timeout_seconds=3)))
    table.check(timed + untimed)

import pytest

from tests.support.agent_lightning import Job
from tests.support.upstream import ScriptedModel


@pytest.fixture
async def model():
    async with ScriptedModel().serving() as served:
        yield served


@pytest.fixture
async def open_job(admin, model):
    jobs = []

    async def open_job(**spec):
        jobs.append(await Job.open(admin, model, **spec))
        return jobs[-1]

    yield open_job
    for job in jobs:
        for manager in job.managers:
            manager.client.close()

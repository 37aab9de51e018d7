import asyncio
import uuid

import pytest

from rollyard.local.runner import local_runner


@pytest.fixture
def run_job(admin, tmp_path):
    """Runs a script as a job's agent, under Session unless told otherwise, and gives the rollouts."""

    async def run(script, rows, config=None, tasks=None, **spec):
        (tmp_path / "agent.py").write_text(script)
        config = {"command": ["python", "agent.py"], "maxAttempts": 1, **(config or {})}
        spec = {"config": config, "tasks": {"keepOpen": True, **(tasks or {})}, "isolation": "Session", **spec}
        job = await admin.create_job(f"agent-{uuid.uuid4().hex[:8]}", spec)
        await admin.add_tasks(job.job_id, rows)
        job = await admin.close_job(job.job_id)
        async with local_runner(admin, job, tmp_path) as runner:
            while not (await admin.get_job(job.job_id)).finished:
                runner.check()
                await asyncio.sleep(0.1)
        return [rollout async for rollout in admin.iter_rollouts(job.job_id)]

    return run

"""What a job's page, and the list of jobs, warn of."""

import re

import pytest
from playwright.async_api import expect

from tests.store.test_rescoring import rescore
from tests.support.jobs import Driver
from tests.support.unfit_job import let_a_minute_pass, unfit_job
from tests.support.upstream import HELLO, ScriptedModel, sdk

pytestmark = pytest.mark.heavy


def panel(page, name):
    return page.get_by_role("region", name=name, exact=True)


async def test_a_job_that_mostly_failed_or_has_no_runner_says_so(page, unlocked, admin, shared_redis):
    failed = await Driver.start(admin, [{}] * 10, config={"maxAttempts": 1}, parallelism=10)
    for length, lease in enumerate(await failed.lease(), 4):
        await failed.finish(lease, '{"reward": 1}'[:length])
    left = await Driver.start(admin)
    await left.finish(await left.next(), ending="released")
    let_a_minute_pass(shared_redis, left)

    await page.reload()
    await expect(page.get_by_role("row", name=failed.name).locator(".badge.failed")).to_have_text(
        "Complete, 90% failed"
    )
    await expect(page.get_by_role("row", name=left.name)).to_contain_text(re.compile("Nothing is running it.*--resume"))
    await admin.create_job(left.name, (await left.status()).spec)
    await page.reload()
    await expect(page.get_by_role("row", name=left.name).last).to_contain_text("A newer job has its name")
    await page.get_by_role("link", name=left.name).last.click()
    await expect(page.locator(".heading .badge")).to_have_text("Nothing is running it")
    await expect(page.locator(".alert")).to_contain_text("rollyard run JOB.yaml --resume")

    await page.goto(f"#/jobs/{failed.name}")
    await expect(page.locator(".heading .badge.failed")).to_have_text("Complete, 90% failed")
    await expect(page.locator(".alert")).to_contain_text("9 of 10 rollouts failed.")
    await expect(panel(page, "Failures").locator("tbody tr")).to_have_text([re.compile("^9.*cut off.*column 4")])
    await expect(panel(page, "Fit to train on?")).to_contain_text("This job has no model")
    for name, view in {"By task": "tasks", "Compare with another job": "compare"}.items():
        await expect(page.get_by_role("link", name=name)).to_have_attribute("href", f"#/{view}/{failed.id}")
    await expect(page.locator(f"main a[href*='{failed.name}']")).to_have_count(0)


async def test_a_sound_job_still_shows_its_retries_and_exclusions(page, unlocked, admin):
    async with ScriptedModel().serving() as model:
        await model.register(admin)
        job = await Driver.start(admin, samplesPerTask=2, model={"name": model.name})
        await job.finish(await job.next(), exit_code=1, log="KeyError: 'answer'")
        for reward in (0, 1):
            lease = await job.next()
            await sdk(job.runner.url, lease).chat.completions.create(model="any", messages=HELLO)
            await job.finish(lease, {"reward": reward})
    await admin.exclude_rollout(f"{job.id}.1", "<b>it cheated")

    await page.goto(f"#/jobs/{job.id}")
    await expect(page.locator(".heading .badge.succeeded")).to_have_text("Complete")
    await expect(panel(page, "Fit to train on?")).to_contain_text("Yes. No check found anything.")
    await expect(panel(page, "Exclusions").locator("tbody tr")).to_contain_text(["1<b>it cheated"])
    retries = panel(page, "Retried attempts")
    await expect(retries.locator("tbody tr")).to_contain_text(["1agentthe agent exited with code 1 after KeyError"])
    await expect(retries.get_by_role("link")).to_have_attribute("href", f"#/rollouts/{job.id}.0?attempt=1")

    rescoring = await rescore(admin, job.id)
    await page.goto(f"#/jobs/{rescoring.id}")
    await expect(panel(page, "Fit to train on?")).to_contain_text("counted only in the job that ran them")


async def test_an_unfit_job_says_why_and_what_to_do(page, unlocked, admin):
    job = await unfit_job(admin)
    await admin.take_groups(job.id, "trainer", 1, max_staleness=1)
    await page.set_viewport_size({"width": 390, "height": 800})
    await page.goto(f"#/jobs/{job.id}")
    fitness = panel(page, "Fit to train on?")
    await expect(fitness).to_contain_text("Not as it is. 6 warnings")
    await expect(fitness.locator(".finding")).to_contain_text(
        [
            "Untrainable calls1 of 5 calls",
            "Cut replies1 of 4 rollouts",
            "Groups without signal1 of 2 groups",
            "Stale groups1 of 2 groups",
            "have the agent only append to its history",
            "Dropped as stale by trainer2 of 2 groups",
        ]
    )
    assert await page.evaluate("document.documentElement.scrollWidth") == 390
    example = fitness.get_by_role("link", name="Example of Stale groups")
    await expect(example).to_have_attribute("href", f"#/groups/{job.id}.2")

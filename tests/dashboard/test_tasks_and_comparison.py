"""The view by task and the comparison of two jobs, in Chromium."""

import pytest
from playwright.async_api import expect

from tests.support.scored_jobs import scored_job

pytestmark = pytest.mark.heavy

LONG_ID = "<b>" + "x" * 300


def task_ids(page):
    return page.locator("tbody [data-row]")


async def fits_a_phone(page):
    await page.set_viewport_size({"width": 390, "height": 800})
    return await page.evaluate(
        "[...document.querySelectorAll('html, .wide')].every(e => e.scrollWidth <= e.clientWidth)"
    )


async def test_tasks_are_filtered_and_sorted_by_links_and_lead_to_their_groups(unlocked, admin):
    page = unlocked
    groups = [(LONG_ID, [1, "failed"]), ("hard", [0.5]), ("lost", [None]), *[("learnt", [n // 9]) for n in range(10)]]
    job = await scored_job(admin, groups)
    await page.goto(f"#/tasks/{job.name}")
    outcomes = page.get_by_role("navigation", name="Tasks by outcome").get_by_role("link")
    await expect(outcomes).to_have_text(["All 4", "Always solved 1", "Mixed 1", "Never solved 1", "No reward 1"])
    assert page.url.endswith(job.id)
    await expect(page.locator("tbody tr").first).to_contain_text("Always solved1 of 11\N{EN DASH}1 failed")
    await page.get_by_role("link", name="Mean reward").click()
    await expect(task_ids(page)).to_contain_text(["learnt", "hard", "<b>x", "lost"])
    await page.get_by_role("link", name="Mean reward").click()
    await expect(task_ids(page)).to_contain_text(["<b>x", "hard", "learnt", "lost"])
    assert await fits_a_phone(page)

    await page.get_by_label("Solved from reward").fill("0.5")
    await page.keyboard.press("Enter")
    await expect(page.locator("main")).to_contain_text("solved if its reward is at least 0.5")
    await page.get_by_role("link", name="Mixed 1").click()
    await expect(task_ids(page)).to_have_text(["learnt"])
    assert page.url.endswith("?sort=mean_reward&descending=true&solved_reward=0.5&outcome=mixed")
    await expect(page.locator(".groups a")).to_have_text(["2 earlier", *"00000001"])
    await page.get_by_role("link", name="2 earlier").click()
    await page.get_by_role("link", name="Group 10").click()
    await expect(page.get_by_role("region", name="Sample 0")).to_be_visible()
    assert page.url.endswith(f"#/groups/{job.id}.13")
    await page.go_back()
    await page.get_by_role("link", name="All tasks").click()
    await expect(outcomes).to_have_count(5)


async def test_the_tasks_say_that_they_are_catching_up_and_come_in_pages(unlocked, admin):
    page, job = unlocked, await scored_job(admin, [(str(n), [1]) for n in range(52)])

    async def fall_behind(route):
        await route.fulfill(json=await (await route.fetch()).json() | {"rollouts": 7})

    await page.goto(f"#/tasks/{job.id}")
    await page.get_by_role("navigation", name="More tasks").get_by_role("link", name="Next").click()
    await expect(task_ids(page)).to_have_text(["50", "51"])
    await page.route("**/task-summaries*", fall_behind)
    await expect(page.locator("main")).to_contain_text("Catching up: this covers 7 of 52 rollouts")
    await page.unroute_all(behavior="ignoreErrors")
    await expect(page.locator("main")).not_to_contain_text("Catching up")


async def test_a_job_is_compared_with_one_that_is_chosen(unlocked, admin):
    page = unlocked
    other = await scored_job(admin, [(LONG_ID, [0]), ("down", [1]), ("0", [0]), ("gone", [1])])
    job = await scored_job(admin, [(LONG_ID, [1]), ("down", [0.5]), ("0", [1])], inputs={"0": {"question": "new"}})
    await page.goto(f"#/compare/{job.id}")
    await page.get_by_role("region", name="Choose the job").get_by_role("link", name=other.name).click()
    difference = page.get_by_role("region", name="Difference")
    await expect(difference).to_contain_text("Difference+0.25over 2 shared tasks95% interval-9.28 to +9.78")
    await expect(difference).to_contain_text("do not show which job is better")
    await expect(difference).to_contain_text(f"1 task only in {job.name}, 2 only in {other.name}")
    await expect(difference).to_contain_text("different inputs for 1 task id")
    assert await fits_a_phone(page)
    await page.get_by_role("link", name="Pair by id instead").click()
    await expect(difference).to_contain_text("Difference+0.5over 3 shared tasks")
    await page.get_by_role("link", name="Worse 1").click()
    await expect(task_ids(page)).to_have_text(["down"])
    links = [await group.get_attribute("href") for group in await page.locator(".groups a").all()]
    assert links == [f"#/groups/{job.id}.1", f"#/groups/{other.id}.1"]

    await page.goto(f"#/compare/{job.name}?with={job.name}")
    await expect(difference).to_contain_text("No task differs, so there is no interval. At 95% confidence, up to 63%")
    assert page.url.endswith(f"#/compare/{job.id}?with={job.id}")

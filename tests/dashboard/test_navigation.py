"""What every view of the dashboard gets: its place kept, a notice of old figures, and tables that fit."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from rollyard import Task
from tests.support.jobs import Driver
from tests.support.scored_jobs import scored_job

pytestmark = pytest.mark.heavy

LONG_ID = "astropy__astropy_" + "a_long_name_with_no_place_to_break_" * 4
SCROLL_UNDER_THE_POINTER = "new Promise((done) => { onpointerover = () => done(); scrollBy(0, 300); })"


def rows(page):
    return page.get_by_role("region", name="Rollouts", exact=True).locator("tbody tr")


async def test_the_back_button_and_the_crumb_lead_to_the_same_row(unlocked, admin):
    page, job = unlocked, await Driver.start(admin, [{}] * 100)
    await page.goto(f"#/jobs/{job.id}?state=queued&cursor=50")
    row = rows(page).get_by_role("link", name="90", exact=True)
    await row.focus()
    place = await row.bounding_box()
    crumb = page.get_by_role("navigation", name="Where you are").get_by_role("link", name=job.name)
    for go_back in (page.go_back, crumb.click):
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("heading", name="Task 90")).to_be_visible()
        await go_back()
        await expect(row).to_be_focused()
        assert await row.bounding_box() == pytest.approx(place, abs=1)
        assert page.url.endswith("?state=queued&cursor=50")


async def test_a_tooltip_follows_the_pointer_only_when_that_moves(unlocked, admin):
    page, job = unlocked, await scored_job(admin, [(str(n), [n]) for n in range(50)])
    await page.goto(f"#/jobs/{job.id}")
    chart, tooltip = page.get_by_role("group", name="Rollouts by reward"), page.get_by_role("tooltip")
    await chart.get_by_role("link").first.hover()
    await expect(tooltip).to_contain_text("Reward 0 to")
    await chart.focus()
    await page.keyboard.press("End")
    await page.evaluate(SCROLL_UNDER_THE_POINTER)
    await expect(tooltip).to_contain_text("to 49")
    await page.mouse.move(1, 1)
    await expect(tooltip).to_be_hidden()


async def test_a_stalled_server_is_noticed_until_it_answers(page, admin, unlocked):
    job = await Driver.start(admin)
    answering = asyncio.Event()

    async def hold(route):
        await answering.wait()
        await route.continue_()

    async def notice_after_a_stall():
        while not (text := await page.get_by_role("status").text_content()):
            await page.clock.run_for(1000)
        answering.set()
        await expect(page.get_by_role("status")).to_be_empty()
        answering.clear()
        return text

    await page.clock.install()
    await page.route("**/v1/**", hold)
    await page.goto(f"#/rollouts/{job.id}.0")
    assert await notice_after_a_stall() == "The server is not answering. Still waiting."
    await expect(page.get_by_role("heading", name="Task 0")).to_be_visible()
    assert re.search(r"not answering.* The figures are old: they are from .*\d:\d\d", await notice_after_a_stall())
    await page.unroute_all(behavior="ignoreErrors")
    answering.set()


async def test_rows_with_long_ids_are_whole_and_told_apart_at_any_width(unlocked, admin):
    page, job = unlocked, await Driver.start(admin, [], close=False)
    await admin.add_tasks(job.id, [Task(input={"q": "word " * 50}, task_id=f"{LONG_ID}{n}") for n in (101, 102)])
    await page.goto(f"#/jobs/{job.id}")
    await expect(rows(page).locator("[data-row]")).to_have_text([re.compile("^astropy.*101$"), re.compile("102$")])
    for width in (1400, 1100, 390):
        await page.set_viewport_size({"width": width, "height": 800})
        overflowing = "all => all.filter((each) => each.scrollWidth > each.clientWidth).length"
        assert await page.locator("html, .wide").evaluate_all(overflowing) == 0
    assert (await rows(page).first.locator("td").first.bounding_box())["width"] > 300


async def test_a_search_shows_where_the_text_is_and_leads_to_that_attempt(unlocked, admin):
    page, job = unlocked, await Driver.start(admin, [{}] * 2)
    await job.finish(await job.next(), exit_code=1, log='KeyError: "<b>Größe</b>"')
    await job.finish(await job.next(), {"reward": 1})
    await job.finish(await job.next(), {"reward": 1})
    await page.goto(f"#/jobs/{job.id}")
    await page.get_by_label("Search transcripts and errors").fill('"<B>GRÖ')
    await page.keyboard.press("Enter")
    await expect(rows(page).locator("mark")).to_have_text(['"<b>Grö'])
    await expect(rows(page)).to_have_count(1)
    await rows(page).get_by_role("link", name="In the error").click()
    await expect(page).to_have_url(re.compile(rf"rollouts/{job.id}\.0\?attempt=1$"))

"""The dashboard in Chromium, on a real server."""

import json

import aiohttp
import pytest
from playwright.async_api import expect

from rollyard import RollyardError, Task
from rollyard.common.viewer import viewer_key
from tests.support.jobs import Driver
from tests.support.sample_job import sample_job
from tests.support.servers import ADMIN_KEY
from tests.support.upstream import ScriptedModel, sdk, vllm_reply

pytestmark = pytest.mark.heavy

MARKUP = '<img src="//127.0.0.1:1/x" onerror=alert(1)><b>&amp;</b>'
CRASH = "Traceback (most recent call last):\n  File \"agent.py\", line 3\nKeyError: 'question {}'\n"


def rows(page, panel="Rollouts"):
    return page.get_by_role("region", name=panel, exact=True).locator("tbody tr")


async def graded_job(admin, tasks=60):
    """Each tenth task crashes with a KeyError, task 5 times out, and the rest earn their number."""
    job = await Driver.start(admin, [{"n": n} for n in range(tasks)], config={"maxAttempts": 1}, parallelism=tasks)
    for n, lease in enumerate(await job.lease(expires=False)):
        failure = {"exit_code": 1, "log": CRASH.format(n)} if n % 10 == 0 else {"ending": "timeout"} if n == 5 else {}
        await job.finish(lease, {"reward": n}, **failure)
    return job


async def test_nothing_shows_without_the_key_and_no_link_keeps_it(page, admin):
    job = await Driver.start(admin)
    await page.goto(f"#/jobs/{job.id}")
    key = page.get_by_label("Key", exact=True)
    await key.fill("wrong é")
    await key.press("Enter")
    await expect(page.get_by_role("alert")).to_have_text("That key is wrong.")
    assert job.name not in await page.content()
    await key.fill(ADMIN_KEY)
    await key.press("Enter")
    await expect(page.get_by_role("heading", name=job.name)).to_be_visible()
    assert ADMIN_KEY not in await page.evaluate("JSON.stringify(localStorage)")

    await page.get_by_role("button", name="Forget key").click()
    await expect(key).to_be_visible()
    await page.goto(f"#/jobs/{job.name}?key={viewer_key(ADMIN_KEY)}")
    await expect(page.get_by_role("heading", name=job.name)).to_be_visible()
    assert page.url.endswith(f"#/jobs/{job.id}")


@pytest.mark.long
async def test_a_teams_key_shows_only_the_teams_jobs(page, admin):
    theirs = await Driver.start(admin)
    made = await admin.create_key("viewer", role="read", namespace=f"team-{theirs.name}")
    ours = await admin.create_job("ours", (await theirs.status()).spec, namespace=made.namespace)
    await page.goto(f"#/?key={viewer_key(made.key)}")
    await expect(page.locator("tbody tr")).to_have_count(1)
    await page.get_by_role("link", name=ours.name).click()
    await expect(page.get_by_role("heading", name=ours.name)).to_be_visible()
    await page.goto(f"#/jobs/{theirs.id}")
    await expect(page.locator("main")).to_contain_text("here is no job")


async def test_from_the_jobs_to_why_a_rollout_failed_by_keyboard_alone(unlocked, admin):
    page, job = unlocked, await graded_job(admin)
    await expect(page.locator("tbody tr").first).to_contain_text(f"{job.name}Complete60 of 607")
    await page.keyboard.press("j")
    await page.keyboard.press("Enter")
    await expect(rows(page, "Failures")).to_contain_text(
        ["6agentthe agent exited with code 1 after KeyError", "1timeout"]
    )
    await page.keyboard.press("j")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("region", name="Why it failed")).to_contain_text("KeyError: 'question 0'")

    await page.keyboard.press("/")
    await page.keyboard.type(f"{job.name}\n")
    await page.get_by_role("group", name="Rollouts by reward").focus()
    await page.keyboard.press("End")
    await expect(page.get_by_role("tooltip")).to_have_text("Reward 58 to 59: 2 rollouts")
    await page.keyboard.press("Enter")
    await expect(rows(page)).to_contain_text(["58", "59"])
    await expect(rows(page)).to_have_count(2)


async def test_filters_and_pages_are_links(unlocked, admin):
    page, job = unlocked, await graded_job(admin)
    await page.goto(f"#/jobs/{job.id}")
    await expect(rows(page)).to_have_count(50)
    await page.get_by_role("link", name="Next").click()
    await expect(rows(page)).to_have_count(10)
    await page.get_by_role("link", name="after KeyError").click()
    await expect(rows(page).locator("td:first-child")).to_have_text([str(n) for n in range(0, 60, 10)])
    await page.get_by_role("link", name="Clear").click()
    await expect(rows(page)).to_have_count(50)
    await page.get_by_label("Reward from").fill("56.5")
    await page.get_by_label("Order").select_option("last added")
    await page.get_by_role("button", name="Filter").click()
    for _ in range(2):
        await expect(rows(page).locator("td:first-child")).to_have_text(["59", "58", "57"])
        await expect(page.get_by_label("Reward from")).to_have_value("56.5")
        await page.reload()

    for link, complaint in {
        f"jobs/{job.id}?state=lost": "state: Input should be",
        "jobs/no-such-job": "There is no job 'no-such-job'",
        f"rollouts/{job.id}.60": "has no rollout 60",
        "%E0%A4%A/x": "no such page",
    }.items():
        await page.goto(f"#/{link}")
        await expect(page.locator("main")).to_contain_text(complaint)


async def test_a_running_job_is_followed_through_an_outage_without_losing_what_is_typed(unlocked, admin):
    page, job = unlocked, await Driver.start(admin, [{}] * 2)
    await page.goto(f"#/jobs/{job.id}")
    await expect(page.locator("dl.facts")).to_contain_text("0 of 2")
    await page.get_by_label("Task").fill("half a wor")
    await page.context.set_offline(True)
    await expect(page.get_by_role("status")).to_contain_text("The server cannot be reached. Trying again. The fig")
    await job.finish(await job.next(), {"reward": 0.25})
    await page.context.set_offline(False)
    await expect(page.locator("dl.facts")).to_contain_text("1 of 21 succeeded, 1 queuedMean reward0.25")
    await expect(page.get_by_role("status")).to_be_empty()
    await expect(page.get_by_label("Task")).to_have_value("half a wor")
    await expect(page.get_by_label("Task")).to_be_focused()


async def test_a_group_its_conversation_and_its_tokens(unlocked, admin):
    page, job = unlocked, await sample_job(admin)
    await page.goto(f"#/jobs/{job.id}")
    await expect(page.get_by_role("link", name="train, version 3: mean reward 0.1 over 1 rollout")).to_be_visible()
    await expect(page.locator(".spent dt")).to_have_text(["queue", "start", "model", "environment", "verifier"])
    await rows(page).nth(2).get_by_role("link", name="Compare").click()
    first, second = (page.get_by_role("region", name=f"Sample {n}") for n in (0, 1))
    await expect(first).to_contain_text("0.1-0.45 from the mean")
    left, right = await first.bounding_box(), await second.bounding_box()
    assert (left["y"], left["x"] + left["width"] <= right["x"]) == (right["y"], True)

    await first.get_by_role("link").click()
    await expect(page.locator(".turn .text")).to_have_text(["hello", "hi", "hello", "hi"])
    await expect(page.get_by_role("region", name="Input")).to_contain_text(str(2**70))
    await page.get_by_role("link", name="Tokens").click()
    await page.get_by_role("group", name="Sampled tokens").first.focus()
    await page.keyboard.press("ArrowRight")
    await expect(page.get_by_role("tooltip")).to_have_text("id 4 at 3 · logprob -0.25 · probability 0.7788 · mask 1")
    await expect(page.locator(".run .token").first).to_have_class("token shade-1")
    await expect(page.locator(".run.masked").first).to_contain_text("3 tokens of context, mask 0")


async def test_text_from_tasks_and_models_is_never_markup(unlocked, admin):
    async def answer(_):
        reply = vllm_reply(MARKUP)
        call = {"id": "c", "type": "function", "function": {"name": MARKUP, "arguments": json.dumps({MARKUP: MARKUP})}}
        reply["choices"][0]["message"] |= {"tool_calls": [call], "reasoning_content": MARKUP}
        reply["choices"][0]["logprobs"]["content"][0]["token"] = MARKUP
        return reply

    async with ScriptedModel().serving() as model:
        model.answer = answer
        await model.register(admin)
        job = await Driver.start(admin, [], close=False, config={"maxAttempts": 1}, model={"name": model.name})
        await admin.add_tasks(job.id, [Task(input={MARKUP: MARKUP}, task_id=MARKUP)], samples=2, split=MARKUP)
        failing, passing = await job.lease(expires=False)
        parts = [{"type": "text", "text": MARKUP}, {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/"}}]
        for lease in (failing, passing):
            chat = sdk(job.runner.url, lease).chat.completions
            await chat.create(model="any", messages=[{"role": "user", "content": parts}])
    await job.post(failing, "steps", {"steps": [{"kind": "event", "name": MARKUP, "data": {"href": MARKUP}}]})
    url, headers = f"{job.runner.url}/v1/attempt/artifacts/page.html", {"authorization": f"Bearer {failing.token}"}
    async with aiohttp.request("PUT", url, data=MARKUP, headers=headers, raise_for_status=True):
        pass
    await job.finish(failing, exit_code=1, log=MARKUP, message=MARKUP)
    await job.finish(passing, {"reward": 1, "output": {"onclick": MARKUP}, "metrics": {MARKUP: 1}})
    await admin.exclude_rollout(passing.rollout_id, MARKUP)

    page = unlocked
    for link, where in {
        f"jobs/{job.id}": ["Failures", "Rollouts", "Reward by policy version"],
        f"groups/{job.id}.0": ["Shared prompt", "Sample 0", "Sample 1"],
        f"rollouts/{job.id}.0?artifact=page.html": ["page.html", "Why it failed", "Steps", "Attempts", "Input"],
        f"rollouts/{job.id}.1?view=tokens": ["Result", "Steps"],
    }.items():
        await page.goto(f"#/{link}")
        for name in where:
            await expect(page.get_by_role("region", name=name, exact=True)).to_contain_text(MARKUP)
        assert await page.locator("main :is(img, b, [onclick], [onerror])").count() == 0


async def test_the_colours_follow_the_system_until_one_is_chosen(unlocked):
    light, dark, body = "rgb(244, 245, 247)", "rgb(17, 20, 25)", unlocked.locator("body")
    await expect(body).to_have_css("background-color", light)
    await unlocked.emulate_media(color_scheme="dark")
    await expect(body).to_have_css("background-color", dark)
    await unlocked.get_by_role("button", name="Light or dark").click()
    await unlocked.reload()
    await expect(body).to_have_css("background-color", light)


async def test_jobs_of_one_name_are_kept_apart_by_namespace(unlocked, admin):
    page, ours = unlocked, await Driver.start(admin)
    await ours.runner.set_namespace("team-a")
    theirs = await admin.create_job(ours.name, (await ours.status()).spec, namespace="team-b")
    await page.goto(f"#/jobs/{ours.name}")
    await expect(page.get_by_role("main")).to_contain_text(f"{theirs.job_id} in namespace team-b")
    await page.get_by_role("search").get_by_role("textbox").fill(f"team-a/{ours.name}")
    await page.keyboard.press("Enter")
    await expect(page.get_by_text(ours.id)).to_be_visible()
    await page.goto(f"#/rollouts/{ours.id}.0")
    await expect(page.get_by_role("link", name=ours.name)).to_be_visible()
    await page.get_by_role("link", name="team-a").click()
    await expect(page.get_by_role("heading", name="Jobs in team-a")).to_be_visible()
    await expect(page.get_by_role("link", name=ours.name)).to_have_attribute("href", f"#/jobs/{ours.id}")
    await page.get_by_role("navigation", name="Where you are").get_by_role("link", name="Jobs").click()
    await expect(page.locator("tbody tr").first).to_contain_text(f"{ours.name}team-b")


@pytest.mark.long
async def test_a_rescoring_leads_to_the_job_that_it_came_from(unlocked, admin):
    old = await graded_job(admin, tasks=3)
    spec = {"rescoreOf": old.id, "tasks": {"keepOpen": True}, "verifier": {"command": ["grade"]}}
    new = await admin.create_job("rescored", spec)
    await unlocked.goto(f"#/jobs/{new.job_id}")
    await expect(rows(unlocked)).to_have_count(3)
    await unlocked.get_by_role("link", name=old.id).click()
    await expect(unlocked.get_by_role("heading", name=old.name)).to_be_visible()


@pytest.mark.long
async def test_a_consumer_shows_its_reruns_and_the_tasks_that_it_gave_up(unlocked, admin):
    job = await Driver.start(admin, close=False, config={"maxAttempts": 1})
    for _ in range(4):
        await job.finish(await job.next(), exit_code=1)
        with pytest.raises(RollyardError, match="were dropped"):
            await admin.take_groups(job.id, "trainer", 1, rerun=["failures"], timeout=0)
    await unlocked.goto(f"#/jobs/{job.id}")
    counts = "0 ready, 4 dropped (failures), 3 run again (failures), 1 given up (failures)."
    await expect(unlocked.get_by_text("Consumer trainer:")).to_contain_text(counts)

"""A rollout's page and its group's, in Chromium."""

import re

import aiohttp
import pytest
from playwright.async_api import expect

from rollyard.schemas.records import AttemptRecord
from rollyard.schemas.transcript import Transcript
from rollyard.server.transcripts import _readings
from tests.support.conversations import rollout_of
from tests.support.dialogues import assistant, call, exchange, result, system, user
from tests.support.jobs import VERIFIER
from tests.support.upstream import ScriptedModel, sdk, start, until

pytestmark = pytest.mark.heavy

IS_BESIDE_THE_FOCUS = (
    "tip => Math.abs(tip.getBoundingClientRect().top - document.activeElement.getBoundingClientRect().top) < 60"
)


@pytest.fixture
async def model():
    async with ScriptedModel().serving() as model:
        yield model


def region(within, name):
    return within.get_by_role("region", name=name, exact=True)


async def test_a_reward_is_explained_on_the_rollout_and_on_its_group(unlocked, admin, model):
    job, first, _ = await start(admin, model, job={"samplesPerTask": 3, "parallelism": 3, "verifier": VERIFIER})
    await exchange(model, job, first, [user("sum"), assistant("it is")], finish_reason="length")
    url, headers = f"{job.runner.url}/v1/attempt/artifacts/fix.patch", {"authorization": f"Bearer {first.token}"}
    async with aiohttp.request("PUT", url, data="+ a line", headers=headers, raise_for_status=True):
        pass
    for lease in [first, *await job.lease()]:
        await job.finish(lease, {"output": "an answer\n" * 80, "metrics": {"passed": 99}})
    for lease in await job.lease():
        sample = int(lease.rollout_id[-1])
        verdict = {"reward": sample, "output": f"reason {sample}", "metrics": {"passed": sample}}
        await job.finish(lease, verdict, log=f"ran {sample} tests")
    await admin.exclude_rollout(f"{job.id}.2", "it read the answers")

    page = unlocked
    await page.set_viewport_size({"width": 390, "height": 700})
    await page.goto(f"#/groups/{job.id}.0")
    await expect(page.locator(".heading")).to_contain_text("3 samples, mean reward 0.5 without the 1 excluded")
    for sample in range(3):
        verifier = region(region(page, f"Sample {sample}"), "Verifier")
        await expect(verifier).to_contain_text(f"Outputreason {sample}Metricspassed{sample}Logran {sample} tests")
    await expect(region(page, "Sample 2")).to_contain_text("not in the meanExcluded from training: it read the answers")
    await expect(region(page, "Sample 0").locator(".cut")).to_have_text("cut by a length limit")

    await page.get_by_role("link", name="Sample 0").click()
    await expect(region(region(page, "Result"), "Verifier")).to_contain_text("ran 0 tests")
    await expect(region(page, "Result")).to_contain_text('metrics{"passed":99}')
    await expect(page.get_by_role("link", name="Sample 2: excluded")).to_be_visible()
    await expect(page.locator(".turn .cut")).to_be_visible()
    await page.get_by_role("link", name="fix.patch").click()
    await expect(region(page, "fix.patch")).to_be_in_viewport()
    await expect(region(page, "fix.patch")).to_be_focused()
    assert await page.evaluate("document.documentElement.scrollWidth") == 390


async def test_a_discarded_attempt_with_parallel_calls_and_a_sliding_window(unlocked, admin, model):
    job, lease, _ = await start(admin, model)
    opening = [system("rules"), user("task")]
    first = [assistant("", ("0", "read"), ("1", "list")), result("1", "two files"), result("0", "some text")]
    second = [assistant("", ("0", "edit")) | {"reasoning_content": "I wonder"}, result("0", "edited")]
    await exchange(model, job, lease, [*opening, first[0]])
    await exchange(model, job, lease, [*opening, *first, second[0]], range(1, 8), [8])
    await exchange(model, job, lease, [*opening, *second, assistant("done")], [1, 9], [10], "length")
    await job.finish(lease, exit_code=1)
    await job.finish(await job.next(), {"reward": 1})

    page = unlocked
    await page.goto(f"#/rollouts/{job.id}.0?attempt=1")
    await expect(page.locator(".call > div:first-child")).to_have_text(["Calls read", "Calls list", "Calls edit"])
    await expect(page.locator(".call .turn .text")).to_have_text(["some text", "two files", "edited"])
    await expect(page.locator(".turn")).to_have_count(8)
    await expect(page.locator(".dropped summary")).to_contain_text("before the next reply: turns 3 to 5")

    await page.get_by_role("link", name="Tokens").click()
    await expect(page.locator(".break")).to_contain_text("the agent changed or removed an earlier message")
    await expect(page.locator(".not-trained")).to_contain_text("Not trained: this attempt was discarded")
    await expect(page.locator(".run .token").first).to_have_attribute("data-tip", re.compile("not trained$"))
    await expect(region(page, "Steps")).not_to_contain_text("mask 1", ignore_case=True)
    await expect(region(page, "Steps")).not_to_contain_text("I wonder")
    context = page.locator(".run.masked").nth(1)
    await expect(context).to_contain_text("It adds 2 messages")
    await expect(context.locator(".text")).to_have_text(["two files", "some text", "6 7"])
    await expect(page.locator(".run").last.locator(".cut")).to_have_count(1)


async def test_a_group_shows_each_conversation_with_its_own_tools(unlocked, admin, model):
    job, first, _ = await start(admin, model, job={"samplesPerTask": 2, "parallelism": 2})
    second = await job.next()

    async def offer(lease, tool, text):
        tools = [{"type": "function", "function": {"name": tool}}]
        await sdk(job.runner.url, lease).chat.completions.create(model="any", messages=[user(text)], tools=tools)

    await offer(first, "read", "task")
    await offer(first, "grep", "a helper's task")
    page = unlocked
    await page.goto(f"#/groups/{job.id}.0")
    await expect(region(page, "Shared prompt")).to_contain_text('"read"')
    await expect(region(page, "Sample 0")).to_contain_text('"grep"')
    await offer(second, "edit", "task")
    await page.reload()
    await expect(region(page, "Sample 1")).to_contain_text('"edit"')
    await expect(region(page, "Sample 0")).to_contain_text('"read"')


def long_transcript():
    """Of 200 turns and 128,000 tokens. Recording them through the gateway would take most of a minute."""
    ids, messages, steps = list(range(128_000)), [], []
    for end in range(640, len(ids) + 1, 640):
        messages += [user(" seen" * 384), assistant(" said" * 256)]
        sampled = {"completion_token_ids": ids[end - 256 : end], "logprobs": [-0.5] * 256, "trainable": True}
        steps.append(call(*messages).model_copy(update={"prompt_token_ids": ids[: end - 256], **sampled}))
    rollout = rollout_of([], steps=steps)
    attempt = AttemptRecord(stage="agent", attempt=1, started_at=0, ended_at=1, steps=[])
    readings = _readings(rollout, tokens=True, first_sequence=0)
    return Transcript(rollout=rollout_of([]), attempts=[attempt], attempt=1, group=[], **readings).model_dump_json()


async def test_a_long_rollout_is_whole_on_the_page_with_elements_only_for_the_tokens_in_sight(unlocked):
    page, transcript = unlocked, long_transcript()
    await page.route("**/transcript*", lambda route: route.fulfill(body=transcript))
    await page.goto("#/rollouts/long")
    await expect(page.locator(".turn")).to_have_count(400)
    assert await page.locator("main *").count() < 5000
    await page.get_by_role("link", name="Tokens").click()
    await expect(page.get_by_role("heading", name="Sequence 1: 128,000 tokens, 51,200 with mask 1")).to_be_visible()
    await expect(page.locator(".run")).to_have_count(400)
    await expect(region(page, "Steps")).to_contain_text("A trainer may still leave this rollout out")
    replies = page.locator("[data-piece]")
    await expect(replies.first.locator(".token")).to_have_count(256)
    await replies.last.focus()
    await page.keyboard.press("End")
    await expect(replies.first.locator(".token")).to_have_count(0)
    # The turns above take their real heights only now, which moves the token far down the page.
    await page.evaluate("new Promise((done) => requestIdleCallback(() => done()))")
    await expect(page.get_by_role("tooltip")).to_contain_text("at 127999")
    await until(lambda: page.get_by_role("tooltip").evaluate(IS_BESIDE_THE_FOCUS))
    assert await page.locator("main *").count() < 10_000

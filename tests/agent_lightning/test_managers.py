"""Conformance: Agent Lightning's own rollout managers, unchanged, against our server."""

import asyncio
import base64
import io
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.agent_lightning import manager
from tests.support.jobs import VERIFIER
from tests.support.manual import ROOT
from tests.support.servers import ADMIN_KEY
from tests.support.upstream import HELLO, ScriptedModel, until, vllm_reply

LONGER = [*HELLO, {"role": "assistant", "content": "hi"}, {"role": "user", "content": "more"}]


async def by_length(request):
    return vllm_reply() if len(request["messages"]) == 1 else vllm_reply("7", (1, 2, 3, 4, 5, 6), (8,))


def tokens(completed):
    return [(each.prompt["token_ids"], each.response["token_ids"]) for each in completed.triplets]


async def test_a_step_gets_exact_tokens_and_the_last_reward_and_its_delete_keeps_the_record(open_job, model):
    model.answer = by_length
    job = await open_job(agentLightning={"envMap": {"Q": "input.q.0", "ALL": "input", "MODE": "inputs"}})
    step = await job.collect([{"q": ["é $(HOME)"]}], local_agent_class="os:abort", local_env_map={"Q": "theirs"})
    agent = await job.agent()
    assert agent.lease.command == ["agent"]
    assert [agent.env[name] for name in ("Q", "ALL", "MODE")] == ["é $(HOME)", '{"q": ["é $(HOME)"]}', "inputs"]
    assert (await agent.ask())[1]["choices"][0]["token_ids"] == [4, 5]
    await agent.ask(LONGER)
    await agent.post("note", text="kept")
    for reward in (0.25, 1):
        await agent.post("reward", value=reward)
    await agent.finish(reward=0.25)

    [completed] = await step
    assert (completed.rollout_state, completed.final_reward) == ("succeeded", 0.25)
    assert tokens(completed) == [([1, 2, 3], [4, 5]), ([1, 2, 3, 4, 5, 6], [8])]
    assert completed.triplets[0].response["log_probs"] == [-1 / 4, -1 / 5]
    assert completed.triplets[0].metadata["server"]["version"] == 1
    assert [event["event_type"] for event in completed.events] == ["model_request"] * 2 + ["note"] + ["reward"] * 3
    assert (await job.send("GET", f"/api/rollouts/{completed.rollout_id}"))[0] == 404
    [record] = await job.rollouts()
    assert (record.group_id, record.state, record.reward) == (completed.rollout_id, "succeeded", 0.25)
    assert len(record.steps) == 6


@pytest.mark.parametrize(
    ("is_train", "sampling", "validation", "temperature"),
    [
        (True, {}, {}, 1),
        (True, {"temperature": 0.9}, {}, 0.9),
        (False, {}, {}, 0.7),
        (False, {}, {"temperature": 0}, 0),
    ],
)
async def test_the_mode_sets_the_temperature(open_job, model, is_train, sampling, validation, temperature):
    use = {"name": model.name, "sampling": sampling}
    job = await open_job(agentLightning={"validationSampling": validation}, model=use)
    await job.register()
    await job.create("a", is_train=is_train)
    agent = await job.agent()
    await agent.ask(temperature=0.123)
    assert model.requests[0]["temperature"] == temperature
    assert ("/mode/train/" if is_train else "/mode/val/") in agent.env["AGL_OPENAI_BASE_URL"]
    assert agent.lease.split == ("train" if is_train else "validation")


async def test_a_lost_attempt_is_retried_unseen(open_job, model):
    model.answer = by_length
    job = await open_job()
    step = await job.collect()
    lost = await job.agent()
    await lost.ask(LONGER)
    await lost.finish(reward=9, ending="lost")
    assert (await job.send("GET", f"/api/rollouts/{lost.lease.rollout_id}"))[1]["rollout"]["status"][
        "state"
    ] == "running"
    assert (await lost.post("reward", value=9))[0] == 410
    retry = await job.agent()
    await retry.ask()
    await retry.finish()
    [completed] = await step
    assert (tokens(completed), completed.final_reward) == ([([1, 2, 3], [4, 5])], None)


@pytest.mark.parametrize(("report", "handed_over"), [({"exit_code": 1}, True), ({"ending": "lost"}, False)])
async def test_only_the_agents_own_failure_is_trained_on(open_job, report, handed_over):
    job = await open_job(config={"maxAttempts": 1, "maxLostAttempts": 1})
    step = await job.collect()
    agent = await job.agent()
    await agent.ask()
    await agent.finish(reward=0.5, **report)
    [completed] = await step
    assert completed.rollout_state == "failed"
    assert completed.error_message
    assert (len(completed.triplets), completed.final_reward) == ((1, 0.5) if handed_over else (0, None))


async def test_only_the_policys_trainable_calls_are_triplets_and_images_stay_paired(open_job, admin, model):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    without_logprobs = vllm_reply(prompt=(7,))
    del without_logprobs["choices"][0]["logprobs"]
    replies = iter([vllm_reply(completion=(9,)), without_logprobs, vllm_reply(), vllm_reply(prompt=(6, 6))])

    async def answer(_):
        return next(replies)

    model.answer = answer
    async with ScriptedModel().serving() as other:
        await other.register(admin)
        job = await open_job(auxiliaryModels=[{"name": other.name}])
        step = await job.collect()
        agent = await job.agent()
        for messages in (HELLO, LONGER, HELLO, [{"role": "user", "content": [image]}]):
            assert (await agent.ask(messages))[0] == 200
        assert (await agent.ask(model=other.name, return_token_ids=True))[0] == 200
    assert (await agent.ask("no list"))[0] == 400
    await job.post(agent.lease, "steps", {"steps": [{"kind": "event", "name": "model_request", "data": {}}]})
    await agent.finish(reward=1)
    [completed] = await step
    assert tokens(completed) == [([1, 2, 3], [4, 5]), ([6, 6], [4, 5])]
    assert [each.image_urls for each in completed.triplets] == [None, [image["image_url"]["url"]]]
    assert sum(event["event_type"] == "model_request" for event in completed.events) == 6


async def test_the_last_triplet_of_each_trajectory_has_the_experts_of_all_its_tokens(open_job, admin, model):
    calls = [((1, 2, 3), (4, 5)), ((1, 2, 3, 4, 5, 6), (8, 9)), ((1, 2, 3, 4, 5, 7), (9, 8)), ((256, 2), (3,))]
    replies = iter(calls)

    def experts(token_ids):
        return [[[token, 0, 1], [2, 3, token]] for token in token_ids[:-1]]

    async def answer(_):
        prompt, completion = next(replies)
        reply = vllm_reply(prompt=prompt, completion=completion)
        np.save(file := io.BytesIO(), np.array(experts(prompt + completion), "uint16"))
        reply["choices"][0]["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return reply

    model.answer = answer
    await model.register(admin, routed_experts=True)
    job = await open_job()
    step = await job.collect()
    agent = await job.agent()
    for messages in (HELLO, LONGER, [*LONGER[:2], *HELLO], HELLO):
        assert (await agent.ask(messages))[0] == 200
    await agent.finish(reward=1)
    [completed] = await step
    assert (await job.rollouts())[0].steps[2].routed_experts.start > 0
    files = [each.response["routed_experts"] for each in completed.triplets]
    found = [file and np.load(io.BytesIO(base64.b64decode(file))).tolist() for file in files]
    assert found == [None, experts(sum(calls[1], ())), experts(sum(calls[2], ())), None]


async def test_a_verifier_alone_scores_and_hidden_fields_stay_hidden(open_job):
    hidden = {"hiddenFields": ["answer"]}
    job = await open_job(verifier=VERIFIER, tasks=hidden, agentLightning={"envMap": {"ROW": "input"}})
    step = await job.collect([{"q": 1, "answer": "secret"}])
    agent = await job.agent()
    own_rollout = agent.env["AGL_EVENT_URL"].partition("/attempt/")[0].rpartition("/")[2]
    job_url, job.base_url = job.base_url, agent.env["AGL_EVENT_URL"].partition("/api/")[0]
    _, seen = await job.send("GET", f"/api/rollouts/{own_rollout}", key=agent.env["AGL_KEY"])
    job.base_url = job_url
    assert seen["rollout"]["input"] == {"q": 1}
    assert not any(text in str((seen, agent.env)) for text in ("secret", ADMIN_KEY))
    await agent.ask()
    await agent.finish(reward=100)
    verifier = await job.next()
    assert "AGL_KEY" not in verifier.env
    await job.finish(verifier, {"reward": 0.5})
    [completed] = await step
    assert [event["data"]["value"] for event in completed.events if event["event_type"] == "reward"] == [0.5]
    assert (completed.final_reward, len(completed.triplets)) == (0.5, 1)


async def test_a_hooks_reward_wins_in_the_trainer_and_is_kept_beside_the_record(open_job):
    def on_enqueue(request):
        return request.model_copy(update={"metadata": {"bonus": 2}})

    def on_succeeded(rollout, events, store):
        attempt = rollout.status.last_attempt_id
        value = events[attempt][-1].data["value"] + rollout.metadata.bonus
        store.add_event(rollout.rollout_id, attempt, "reward", {"value": value})

    job = await open_job()
    step = await job.collect(hooks=SimpleNamespace(on_enqueue=on_enqueue, on_succeeded=on_succeeded))
    await (await job.agent()).finish(reward=1)
    assert [completed.final_reward for completed in await step] == [3]
    [record] = await job.rollouts()
    _, kept = await job.send("GET", f"/api/rollouts/{record.id}/events?event_type=reward")
    assert (record.reward, [event["data"]["value"] for event in kept]) == (1, [1, 3])


async def test_the_asynchronous_manager_carries_a_rollout_over_a_pause(open_job, model):
    job = await open_job()
    made = manager(job.base_url, "AglAsyncRolloutManager")
    job.managers.append(made)

    def step(rows, carried):
        made.client.post_with_retry("/proxy/resume")
        made.delete_model()
        made.register_model([f"{model.url}/v1"])
        return made.enqueue_and_wait_until_group_completed(rows, carried, is_train=True, target_finished_group_num=1)

    first = asyncio.create_task(asyncio.to_thread(step, {"q": [1, 2]}, []))
    fast, slow = await job.agent(), await job.agent()
    await fast.finish(reward=1)
    released = model.hold()
    in_flight = asyncio.create_task(slow.ask())
    await until(lambda: model.requests)
    _, carried = await first

    pausing = asyncio.create_task(job.pause())
    await asyncio.sleep(0.1)
    assert not pausing.done()
    released.set()
    await asyncio.gather(pausing, in_flight)
    model.answer = by_length
    held = asyncio.create_task(slow.ask(LONGER))
    await asyncio.sleep(0.1)
    assert len(model.requests) == 1

    second = asyncio.create_task(asyncio.to_thread(step, {}, carried))
    assert (await held)[0] == 200
    await slow.finish(reward=0)
    [completed], carried = await second
    assert [each.metadata["server"]["version"] for each in completed.triplets] == [1, 2]
    assert (carried, await job.store.get_policy_version(model.name)) == ([], 2)


@pytest.mark.heavy
@pytest.mark.parametrize("as_class", [True, False], ids=["class", "program"])
async def test_the_example_agent_runs_for_the_real_manager(open_job, model, as_class):
    model.answer = by_length
    settings = {"envMap": {"QUESTION": "input.question", "ANSWER": "input.answer"}}
    job = await open_job(
        isolation="Process",
        config={"command": ["python"] if as_class else ["python", "agent.py"]},
        agentLightning=settings | ({"agentClass": "agent:SumAgent"} if as_class else {}),
    )
    async with job.store.running_here(job.id, workdir=ROOT / "examples/agent-lightning"):
        rows = [{"question": "3 + 4?", "answer": 7}, {"question": "3 + 5?", "answer": 8}]
        completed = await (await job.collect(rows, train_rollout_n=2))
    scores = sorted((each.input["answer"], each.final_reward, len(each.triplets)) for each in completed)
    assert scores == [(7, 1, 2), (7, 1, 2), (8, 0, 2), (8, 0, 2)]

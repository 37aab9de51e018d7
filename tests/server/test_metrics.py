"""What Prometheus and a log collector get."""

import asyncio
import json
import re
import socket
from pathlib import Path

import aiohttp
import openai
import pytest
from aiohttp import web
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

from rollyard import AsyncRolloutStore
from rollyard.gateway import metrics as call_metrics
from tests.support.jobs import VERIFIER, Driver
from tests.support.servers import ADMIN_KEY, RedisClusterProcesses, RedisProcess, ServerProcess
from tests.support.upstream import HELLO, start, until, vllm_reply


@pytest.fixture
def redis(tmp_path):
    with RedisProcess(tmp_path, "--maxmemory", "100mb") as process:
        yield process


@pytest.fixture
def server(redis, tmp_path):
    with ServerProcess(redis.url, tmp_path / "log", lease_seconds=2, log_level="debug") as process:
        yield process


@pytest.fixture
async def store(server):
    async with AsyncRolloutStore.connect(server.url, key=ADMIN_KEY) as store:
        yield store


async def exposition(server):
    async with aiohttp.request("GET", f"{server.url}/metrics", raise_for_status=True) as response:
        return await response.text()


async def scrape(server):
    """Samples that are not 0, as {"name label label": value}."""
    samples = [
        sample for family in text_string_to_metric_families(await exposition(server)) for sample in family.samples
    ]
    return {" ".join([s.name.removeprefix("rollyard_"), *s.labels.values()]): s.value for s in samples if s.value}


def starting(samples, *prefixes):
    return {name: value for name, value in samples.items() if name.startswith(prefixes)}


@pytest.mark.heavy
async def test_each_ending_is_counted_and_logged_once_across_replicas(redis, server, store, tmp_path):
    with ServerProcess(redis.url, tmp_path / "other", lease_seconds=2, log_level="debug") as other:
        config = {"maxAttempts": 1, "maxLostAttempts": 1}
        job = await Driver.start(store, [{}] * 7, config=config, verifier=VERIFIER, parallelism=5)
        passing, crashing, slow, evicted = await job.lease(4, expires=False)
        await job.finish(passing)
        await job.finish(crashing, exit_code=3, log='"}\n{"event": "forged"}')
        await job.finish(crashing, exit_code=3)
        await job.finish(slow, ending="timeout")
        await job.finish(evicted, ending="lost")
        await job.finish(await job.next(stage="verifier", expires=False), {"reward": 1})
        silent = await job.next()
        while (await job.status()).counts.failed < 4:
            await asyncio.sleep(0.1)
        await job.finish(await job.next(expires=False), ending="released")
        await job.next(expires=False)
        loads = starting(await scrape(other), "rollouts_queued", "rollouts_running")
        assert loads == {"rollouts_queued agent": 1, "rollouts_running agent": 1}
        await store.cancel_job(job.id)
        ours, theirs = await scrape(server), await scrape(other)

    both = {name: ours.get(name, 0) + theirs.get(name, 0) for name in ours | theirs}
    assert starting(both, "attempts", "rollouts_finished", "leases") == {
        "attempts_ended_total succeeded agent": 1,
        "attempts_ended_total succeeded verifier": 1,
        "attempts_ended_total agent agent": 1,
        "attempts_ended_total timeout agent": 1,
        "attempts_ended_total infrastructure agent": 2,
        "attempts_ended_total released agent": 1,
        "leases_lost_total agent": 2,
        "rollouts_finished_total succeeded": 1,
        "rollouts_finished_total agent": 1,
        "rollouts_finished_total timeout": 1,
        "rollouts_finished_total infrastructure": 2,
        "rollouts_finished_total cancelled": 2,
    }
    lines = [json.loads(line) for log in (server.log, other.log) for line in log.read_text().splitlines()]
    failures = [line for line in lines if line["level"] == "warning"]
    assert sum(line["event"] == "attempt_ended" for line in lines) == 7
    assert {(line["job"], line["job_id"], line["stage"], line["attempt"]) for line in failures} == {
        (job.name, job.id, "agent", 1)
    }
    assert {line["rollout"]: line["error"] for line in failures} == {
        crashing.rollout_id: "the agent exited with code 3",
        slow.rollout_id: f"the agent ran past its timeout of {slow.timeout_seconds} s",
        evicted.rollout_id: "the attempt was lost",
        silent.rollout_id: "its worker stopped sending heartbeats",
    }


async def test_model_calls_are_counted_and_every_metric_is_in_the_manual(server, store, model):
    async def answer(_):
        return replies.pop(0)

    senseless = vllm_reply() | {"usage": {"prompt_tokens": -1, "completion_tokens": 1 << 63}, "prompt_token_ids": None}
    replies = [vllm_reply(), senseless, web.json_response({}, status=400), web.json_response({}, status=404)]
    model.answer = answer
    job, _, chat = await start(store, model, expires=False)
    for _ in range(2):
        await chat.create(model="the agent's own word", messages=HELLO)
    for _ in range(2):
        with pytest.raises(openai.APIStatusError):
            await chat.create(model="the agent's own word", messages=HELLO)

    found = await scrape(server)
    assert starting(found, "model_call_seconds_count", "model_failures", "model_tokens", "untrainable") == {
        f"model_call_seconds_count {model.name}": 4,
        f"model_failures_total {model.name}": 1,
        f"model_tokens_total prompt {model.name}": 3,
        f"model_tokens_total completion {model.name}": 2,
        f"untrainable_calls_total {model.name}": 3,
    }
    text = await exposition(server)
    assert not any(private in text for private in (job.name, job.id, "own word"))
    manual = (Path(__file__).parents[2] / "docs/operating.md").read_text()
    documented = set(re.findall(r"^\| `(rollyard_(?!operator)\w+)", manual, re.MULTILINE))
    assert documented == set(re.findall(r"^# TYPE (rollyard_\w+)", text, re.MULTILINE))


@pytest.mark.usefixtures("no_models_counted")
def test_models_past_a_hundred_share_a_label():
    for number in range(150):
        call_metrics.count_call(f"run-{number}", 1, {}, failed=True, trainable=True)
    [family] = [family for family in REGISTRY.collect() if family.name == "rollyard_model_failures"]
    counts = {sample.labels["model"]: sample.value for sample in family.samples if sample.name.endswith("_total")}
    assert (len(counts), counts[""]) == (101, 50)


@pytest.mark.heavy
async def test_a_scrape_outlasts_redis_and_libraries_log_json_too(redis, server):
    found = await scrape(server)
    assert (found["redis_up"], found["redis_memory_limit_bytes 0"]) == (1, 100 << 20)
    assert 0 < found["redis_memory_bytes 0"] < 100 << 20
    redis.kill()

    async def says_so():
        return not starting(await scrape(server), "redis")

    await until(says_so)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"not HTTP\r\n\r\n")
        connection.recv(1000)
    assert "uvicorn.error" in {json.loads(line).get("logger") for line in server.log.read_text().splitlines()}


@pytest.mark.heavy
async def test_each_shard_of_a_redis_cluster_has_its_memory(tmp_path):
    with RedisClusterProcesses(tmp_path) as cluster, ServerProcess(cluster.url, tmp_path / "log") as server:
        assert starting(await scrape(server), "redis").keys() == {
            "redis_up",
            *(f"redis_memory_bytes {n}" for n in range(3)),
        }

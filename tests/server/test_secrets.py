"""Keys stay out of logs, records and status."""

import asyncio
import os
import sys

import pytest
from pydantic import ValidationError

from rollyard import AsyncRolloutStore
from rollyard.server.settings import Settings
from rollyard.store.attempts.judge import without_keys
from tests.support.jobs import Driver, http
from tests.support.servers import ADMIN_KEY, RedisProcess, ServerProcess

READ_KEY, PASSWORD, MODEL_KEY = "test-read-key", "test-redis-password", "test-model-key"
# It leaves its own keys in a file, for the test to look for. Its parent is the worker.
AGENT = """
import json, os, pathlib, urllib.request
key = os.environ["OPENAI_API_KEY"]
body = json.dumps({"messages": [{"role": "user", "content": "hello"}]}).encode()
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
urllib.request.urlopen(urllib.request.Request(url, body, {"authorization": "Bearer " + key}))
pathlib.Path("keys").write_text(key + " " + os.environ["ROLLYARD_TOKEN"])
os.system("env | sort -r | grep -E 'ROLLYARD|KEY|test-'")
raise SystemExit(1)
"""


class GuardedRedis(RedisProcess):
    def __init__(self, folder):
        super().__init__(folder, "--requirepass", PASSWORD)
        self.client = type(self.client)("127.0.0.1", self.port, password=PASSWORD)


async def read_only(server, *words):
    env = os.environ | {"ROLLYARD_ADMIN_KEY": READ_KEY}
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    command = [sys.executable, "-m", "rollyard", *words, "--url", server.url]
    process = await asyncio.create_subprocess_exec(*command, env=env, **pipes)
    return (await process.communicate())[0].decode(), process.returncode


@pytest.mark.heavy
async def test_a_run_shows_no_key_to_whoever_reads_it(model, tmp_path, monkeypatch, capfd):
    secrets = {"ADMIN_KEY": ADMIN_KEY, "READ_KEY": READ_KEY, "REDIS_PASSWORD": PASSWORD}
    for name, value in secrets.items():
        monkeypatch.setenv(f"ROLLYARD_{name}", value)
    monkeypatch.setenv("POLICY_KEY", MODEL_KEY)
    with GuardedRedis(tmp_path) as redis, ServerProcess(redis.url, tmp_path / "log") as server:
        async with AsyncRolloutStore.connect(server.url) as admin:
            await model.register(admin, api_key_env="POLICY_KEY")
            await model.register(admin, name="stored", api_key=MODEL_KEY)
            config = {"command": [sys.executable, "-c", AGENT], "maxAttempts": 1}
            job = await Driver.start(admin, config=config, model={"name": model.name})
            async with admin.running_here(job.id, tmp_path):
                await admin.wait_for_job(job.id)
            [rollout] = await job.rollouts()
            assert "OPENAI_API_KEY=[key]\n" in rollout.error.message + "\n"
            assert model.headers[0]["authorization"] == f"Bearer {MODEL_KEY}"

            # Keys of jobs are derived, so this one is the worker's. A runner may quote a dead worker's log.
            worker_key = await job.runner.make_key("runner")
            broken = await Driver.start(admin)
            await broken.finish(await broken.next(), ending="lost", message=worker_key, log=worker_key)
            await http("POST", f"{server.url}/v1/jobs/{broken.id}/fail", ADMIN_KEY, {"message": worker_key})

        seen = {}
        for path in ("jobs", "registry", f"jobs/{broken.id}/rollouts", f"rollouts/{broken.id}.0/attempts"):
            status, seen[path] = await http("GET", f"{server.url}/v1/{path}", READ_KEY)
            assert status == 200
        for words in (["list"], ["show", job.name], ["show", rollout.id, "--json"], ["export", job.name]):
            text, code = await read_only(server, *words)
            assert (code, job.name in text) == (0, True), text
            seen[" ".join(words)] = text
        text, code = await read_only(server, "cancel", job.name)
        assert (code != 0, "not read" in text) == (True, True), text

    seen |= {"the server's log": server.log.read_text(), "the worker's log": capfd.readouterr()}
    issued = [worker_key, *(tmp_path / "keys").read_text().split()]
    for secret in (*secrets.values(), MODEL_KEY, *(key.rpartition(".")[2] for key in issued)):
        assert [where for where, content in seen.items() if secret in str(content)] == [], secret


def test_a_key_that_was_cut_with_its_log_is_hidden_too():
    job, signature = "12345678-1234-1234-1234-123456789abc", "f" * 32
    key, kept = f"ry-attempt.{job}.7.agent.0a1b.{signature}", f" rollout {job}.7 has md5 {'e' * 32}"
    for cut in range(key.index(signature)):
        assert without_keys(key[cut:] + kept) == "[key]" + kept


@pytest.mark.parametrize("admin_key", [None, "", "same"])
def test_a_read_key_needs_a_different_admin_key(admin_key):
    with pytest.raises(ValidationError, match="ROLLYARD_READ_KEY needs"):
        Settings(redis_url="redis://127.0.0.1", admin_key=admin_key, read_key="same")

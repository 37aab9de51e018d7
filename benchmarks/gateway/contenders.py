"""What stands between the callers and the model: Rollyard, Agent Lightning, a bare proxy, or nothing."""

import os
import secrets
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import orjson
import redis

from benchmarks import peer
from benchmarks.gateway import floor
from benchmarks.gateway.workload import MODEL, Tokens
from benchmarks.harness import BUILD, ROOT, accepts, background, free_port, wait_until
from rollyard import AsyncRolloutStore
from rollyard.client.runner import RunnerClient
from rollyard.local.network import LOOPBACK, answers
from rollyard.local.redis import _find_binary
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import ModelCall
from rollyard.schemas.registry import Model
from rollyard.schemas.runner import MAX_BATCH, Lease, LeaseRequest, Report

_ALL = slice(None)


class Attempt(NamedTuple):
    rollout_id: str
    url: str
    key: str


class Record(NamedTuple):
    request: dict[str, Any]
    response: dict[str, Any]
    tokens: Tokens
    trainable: bool


class Proxy(ABC):
    pids: Sequence[int]
    """The server's first."""

    @abstractmethod
    async def begin(self, count: int) -> list[Attempt]:
        """A live attempt at each of `count` new rollouts."""

    @abstractmethod
    async def finish(self, only: slice = _ALL) -> None:
        """End those attempts, each with a reward."""

    @abstractmethod
    async def read(self, attempt: Attempt) -> list[Record]:
        """The model calls of a rollout, which must have succeeded."""

    def as_recorded(self, request: dict[str, Any]) -> dict[str, Any]:
        return request

    def redis_bytes(self) -> int | None:
        return None


class _Rollyard(Proxy):
    def __init__(self, store: AsyncRolloutStore, database: redis.Redis, pids: Sequence[int]) -> None:
        self._store = store
        self._database = database
        self.pids = pids
        self._leases: list[Lease] = []

    async def begin(self, count: int) -> list[Attempt]:
        spec = {"config": {"command": ["agent"]}, "tasks": {"keepOpen": True}, "model": {"name": MODEL}}
        job = await self._store.create_job("gateway", spec | {"parallelism": count})
        await self._store.add_tasks(job.job_id, ({"number": number} for number in range(count)))
        await self._store.close_job(job.job_id)
        self._runner = RunnerClient(self._store, job.job_id)
        self._leases = []
        for _ in range(0, count, MAX_BATCH):
            self._leases += (await self._runner.lease(LeaseRequest(limit=MAX_BATCH, expires=False))).leases
        if len(self._leases) != count:
            raise RollyardError(f"Rollyard leased {len(self._leases)} of {count} attempts")
        url = f"{self._runner.url}/v1/chat/completions"
        return [Attempt(lease.rollout_id, url, lease.model_key or "") for lease in self._leases]

    async def finish(self, only: slice = _ALL) -> None:
        reports = [Report(id=lease.id, exit_code=0, result='{"reward": 1}') for lease in self._leases[only]]
        for start in range(0, len(reports), MAX_BATCH):
            await self._runner.finish(reports[start : start + MAX_BATCH])

    async def read(self, attempt: Attempt) -> list[Record]:
        rollout = await self._store.get_rollout(attempt.rollout_id)
        if rollout.state != "succeeded":
            raise RollyardError(f"rollout {rollout.id} is {rollout.state}: {rollout.error}")
        return [
            Record(s.request, s.response, Tokens(s.prompt_token_ids, s.completion_token_ids, s.logprobs), s.trainable)
            for s in rollout.steps
            if isinstance(s, ModelCall)
        ]

    def redis_bytes(self) -> int:
        return int(self._database.info("memory")["used_memory"])


class _Lightning(Proxy):
    def __init__(self, server: peer.Server, session: aiohttp.ClientSession) -> None:
        self._server = server
        self._session = session
        self.pids = [server.program.process.pid]

    async def api(self, method: str, route: str, body: Any = None) -> Any:
        async with self._session.request(method, f"{self._server.url}/api/{route}", json=body) as reply:
            if not reply.ok:
                raise RollyardError(f"{peer.NAME} answered {method} {route} with {reply.status}: {await reply.text()}")
            return orjson.loads(await reply.read())

    async def begin(self, count: int) -> list[Attempt]:
        rollouts = await self.api("POST", "rollouts", [{"input": {"number": number}} for number in range(count)])
        self._ids = [rollout["rollout_id"] for rollout in rollouts]
        for name in self._ids:
            await self.api("PATCH", f"rollouts/{name}", {"status": {"state": "running", "last_attempt_id": "0"}})
        url = self._server.url + "/proxy/rollout/{}/attempt/0/mode/train/openai/v1/chat/completions"
        return [Attempt(name, url.format(name), self._server.key) for name in self._ids]

    async def finish(self, only: slice = _ALL) -> None:
        for name in self._ids[only]:
            await self.api("POST", f"rollouts/{name}/attempt/0/events", {"event_type": "reward", "data": {"value": 1}})
            await self.api("PATCH", f"rollouts/{name}", {"status": {"state": "succeeded"}})

    async def read(self, attempt: Attempt) -> list[Record]:
        records = []
        for event in await self.api("GET", f"rollouts/{attempt.rollout_id}/events?event_type=model_request"):
            request, response, status = (event["data"][name] for name in ("request", "response", "status"))
            choice = response["choices"][0]
            logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
            tokens = Tokens(response["prompt_token_ids"], choice["token_ids"], logprobs)
            records.append(Record(request, response, tokens, status == "ok"))
        return records

    def as_recorded(self, request: dict[str, Any]) -> dict[str, Any]:
        """It keeps the request that it sent on."""
        return request | {"temperature": 1.0, "return_token_ids": True, "logprobs": True}


class _Bare(Proxy):
    def __init__(self, url: str, database: redis.Redis, pids: Sequence[int]) -> None:
        self._url = url
        self._database = database
        self.pids = pids

    async def begin(self, count: int) -> list[Attempt]:
        paths = (f"/{secrets.token_hex(8)}" for _ in range(count))
        return [Attempt(path, self._url + path, "none") for path in paths]

    async def finish(self, only: slice = _ALL) -> None:
        """It knows nothing of attempts."""

    async def read(self, attempt: Attempt) -> list[Record]:
        calls = map(orjson.loads, self._database.lrange(attempt.rollout_id, 0, -1))
        return [Record(request, response, Tokens(*tokens), True) for request, response, tokens in calls]


class _Floor(_Bare):
    async def begin(self, count: int) -> list[Attempt]:
        return [attempt._replace(key=floor.key_for(attempt.rollout_id)) for attempt in await super().begin(count)]

    async def read(self, attempt: Attempt) -> list[Record]:
        entries: list[Any] = self._database.lrange(attempt.rollout_id, 0, -1)
        return [Record(*floor.unpack(entry), True) for entry in entries]


class _Programs(ExitStack):
    """Those that it starts end with it."""

    def __init__(self) -> None:
        super().__init__()
        # Not under /tmp, which may be in memory, where a sync is free.
        BUILD.mkdir(parents=True, exist_ok=True)
        self._folder = self.enter_context(tempfile.TemporaryDirectory(dir=BUILD))

    def start(self, name: str, command: list[str], ready: Callable[[], bool], **options: Any) -> int:
        log = Path(self._folder, f"{name}.log")
        output = self.enter_context(log.open("w"))
        process = self.enter_context(background(command, stdout=output, stderr=subprocess.STDOUT, **options))
        wait_until(lambda: process.poll() is not None or ready(), f"{name} to start", every=0.05)
        if process.poll() is not None:
            raise RollyardError(f"{name} exited:\n{log.read_text()[-3000:]}")
        return process.pid

    def start_redis(self) -> tuple[int, str]:
        """Its pid and its URL."""
        port = free_port()
        address = ["--bind", LOOPBACK, "--port", str(port), "--dir", self._folder]
        durable = ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
        durable += ["--auto-aof-rewrite-min-size", "256mb"]
        pid = self.start("Redis", [_find_binary(), *address, *durable], lambda: accepts(LOOPBACK, port))
        return pid, f"redis://{LOOPBACK}:{port}"


@asynccontextmanager
async def bare(
    model_url: str, module: str = "benchmarks.gateway.bare", kind: type[_Bare] = _Bare
) -> AsyncIterator[Proxy]:
    with _Programs() as programs:
        redis_pid, redis_url = programs.start_redis()
        port = free_port()
        command = [sys.executable, "-m", module, str(port), redis_url, model_url]
        pid = programs.start("the bare proxy", command, lambda: accepts(LOOPBACK, port), cwd=ROOT)
        with redis.Redis.from_url(redis_url) as database:
            yield kind(f"http://{LOOPBACK}:{port}", database, [pid, redis_pid])


def guarantees_only(model_url: str) -> AbstractAsyncContextManager[Proxy]:
    return bare(model_url, floor.__name__, _Floor)


@asynccontextmanager
async def rollyard(model_url: str, tokenizer: str | None = None) -> AsyncIterator[Proxy]:
    async with AsyncExitStack() as stack:
        programs = stack.enter_context(_Programs())
        redis_pid, redis_url = programs.start_redis()
        port = free_port()
        key = secrets.token_hex(16)
        url = f"http://{LOOPBACK}:{port}"
        env = {name: value for name, value in os.environ.items() if not name.startswith("ROLLYARD_")}
        env |= {"ROLLYARD_PORT": str(port), "ROLLYARD_REDIS_URL": redis_url, "ROLLYARD_ADMIN_KEY": key}
        command = [sys.executable, "-m", "rollyard.server"]
        pid = programs.start("Rollyard", command, lambda: answers(url, "/readyz"), env=env)

        store = await stack.enter_async_context(AsyncRolloutStore.connect(url, key=key, patience=5))
        await store.add_model(Model(name=MODEL, endpoints=[f"{model_url}/v1"], tokenizer=tokenizer))
        yield _Rollyard(store, stack.enter_context(redis.Redis.from_url(redis_url)), [pid, redis_pid])


@asynccontextmanager
async def lightning(model_url: str) -> AsyncIterator[Proxy]:
    peer.install()
    with peer.server(f"default_proxy.model_name={MODEL}") as server:
        async with aiohttp.ClientSession(headers={"authorization": f"Bearer {server.key}"}) as session:
            proxy = _Lightning(server, session)
            await proxy.api("POST", "models", [{"model": MODEL, "endpoint": f"{model_url}/v1"}])
            yield proxy


def direct(model_url: str, count: int) -> list[Attempt]:
    return [Attempt(str(number), f"{model_url}/v1/chat/completions", "none") for number in range(count)]

"""An open job whose rollouts a thread finishes at once, for tests of a trainer that blocks."""

import asyncio
import json
import threading
import uuid
from collections import Counter
from contextlib import contextmanager

from rollyard import AsyncRolloutStore
from tests.support.jobs import Driver, http
from tests.support.servers import ADMIN_KEY
from tests.support.upstream import HELLO, ScriptedModel

CRASH, NO_REWARD, LATER = "crash", "no reward", "later"


def rows(count):
    return [{"n": n} for n in range(count)]


class Player:
    """`outcome(row, turn, sample)` gives a reward or one of the constants. `turn` counts the row's groups from 0."""

    def __init__(self, outcome):
        self.outcome = outcome
        self.ready = threading.Event()
        self.stop = threading.Event()
        self.turns = Counter()
        self.leases = []

    async def run(self, url, calls_model, spec):
        async with AsyncRolloutStore.connect(url, key=ADMIN_KEY) as store, ScriptedModel().serving() as model:
            if calls_model:
                await model.register(store)
                self.model = model.name
                spec["model"] = {"name": model.name}
            job = Driver(store, await store.create_job(f"job-{uuid.uuid4().hex[:8]}", spec))
            self.job = job.id
            self.ready.set()
            while not self.stop.is_set():
                for lease in await job.lease(wait_seconds=0.03, expires=False):
                    row = json.loads(lease.input)["n"]
                    if calls_model:
                        body = {"model": "any", "messages": HELLO}
                        status, reply = await http("POST", f"{url}/v1/chat/completions", lease.model_key, body)
                        assert status == 200, reply
                    self.leases.append((lease, row, self.turns[row, lease.sample]))
                    self.turns[row, lease.sample] += 1
                self.leases = [entry for entry in self.leases if not await self._finish(job, *entry)]

    async def _finish(self, job, lease, row, turn):
        outcome = self.outcome(row, turn, lease.sample)
        if outcome == LATER:
            return False
        result = {} if outcome in (CRASH, NO_REWARD) else {"reward": outcome}
        await job.finish(lease, result, exit_code=int(outcome == CRASH))
        return True


@contextmanager
def playing(url, outcome=lambda row, turn, sample: sample, *, calls_model=False, tasks=None, **spec):
    spec = {"config": {"command": ["agent"], "maxAttempts": 1}, "samplesPerTask": 2, "parallelism": 256} | spec
    spec["tasks"] = {"keepOpen": True} | (tasks or {})
    player = Player(outcome)
    thread = threading.Thread(target=lambda: asyncio.run(player.run(url, calls_model, spec)))
    thread.start()
    try:
        assert player.ready.wait(60)
        yield player
    finally:
        player.stop.set()
        thread.join()

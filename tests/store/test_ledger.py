"""Random histories of consumers, against a model that is only the list of tasks that each has trained on.

The ledger, the filters and the code that takes batches are the real ones. Only what they read is replaced.
"""

import random
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import pytest

from rollyard.schemas.errors import RollyardError
from rollyard.schemas.groups import CheckpointName, Receipts, Rewind, Take
from rollyard.store.consumers import batches, checkpoints
from rollyard.store.consumers.batches import Consumers
from rollyard.store.consumers.ledger import MAX_RERUNS, Ledger
from rollyard.store.consumers.reruns import Origin
from rollyard.store.models.weights import View
from rollyard.store.redis import keys
from rollyard.store.rollouts.stored import StoredRollout

# No more than a ledger names as given up.
TASKS = 10
SPLIT = keys.split_key("train")
JOB = SimpleNamespace(
    id="00000000-0000-0000-0000-000000000000",
    name="job",
    secret=b"s",
    spec=SimpleNamespace(model=SimpleNamespace(name="m")),
)
OPTIONS = {
    "strict": {"max_staleness": 0, "rerun": ["stale", "rolled_back"], "max_unconsumed": 7},
    "lenient": {"max_staleness": 2, "rerun": ["stale", "rolled_back"]},
    "plain": {"max_staleness": 1},
}


class ServerDiedError(Exception):
    pass


class World:
    """A job with one rollout in each group, as the link, reader, bindings, weights and reruns show it."""

    def __init__(self, dice):
        self.dice, self.dying = dice, 0.1
        self.tasks, self.parents = list(range(TASKS)), {}
        self.sampled_by, self.completed = [], []
        self.ledgers, self.saved = {}, {}
        self.weights = View()

    def start(self):
        caps = [text.split()[1] for text in self.ledgers.values()]
        if len(self.sampled_by) < min([len(self.tasks), *(int(cap) for cap in caps if cap != b"-")]):
            self.sampled_by.append((self.weights.loads, self.weights.version))
            return True
        return False

    def finish(self):
        if running := sorted(set(range(len(self.sampled_by))) - set(self.completed)):
            self.completed.append(self.dice.choice(running))
        return bool(running)

    def commit(self, version):
        loads, rollbacks = self.weights.loads + 1, self.weights.rollbacks
        if version < self.weights.version:
            rollbacks += ((loads, version),)
        self.weights = View(version=version, loads=loads, rollbacks=rollbacks)

    def status(self, name):
        started = len(self.sampled_by)
        ledger = Ledger.parse(self.ledgers[name])
        return ledger.status(started, len(self.completed), waiting=len(self.tasks) - started)

    async def run(self, script, _, name, *arguments):
        if script is batches._READ:
            complete = len(self.completed)
            return 0, self.ledgers.get(name), ["job", None, complete, len(self.sampled_by), complete]
        if script is checkpoints._SAVE:
            self.saved[name] = arguments[0]
        elif self.dice.random() < self.dying:
            raise ServerDiedError
        else:
            self.ledgers[name] = arguments[1]
        return 1

    async def call(self, _command, _key, name):
        return self.saved[name]

    async def fields(self, *_):
        return {}

    async def policy(self, job):
        return job.spec.model.name

    async def current(self, _):
        return self.weights

    async def complete(self, _, after, limit):
        return [keys.GroupLabel(SPLIT, group, 1) for group in self.completed[after : after + limit]]

    async def exactly(self, _, numbers):
        def stored(number):
            state = {"state": "succeeded", "group": number, "position": self.tasks[number]}
            state["tries"] = [{"stage": "agent", "weights": dict([self.sampled_by[number]])}]
            return StoredRollout(number, state, {f"labels.{number}": b"{}"})

        return list(map(stored, numbers))

    async def exclusions(self, *_):
        return {}

    async def fill(self, *_):
        pass

    async def origins(self, _, groups):
        return {group: Origin(self.parents[group], str(self.tasks[group])) for group in groups if group in self.parents}

    async def add(self, _, first):
        if first.number not in self.parents.values():
            self.parents[len(self.tasks)] = first.number
            self.tasks.append(self.tasks[first.number])
        return next(group for group, parent in self.parents.items() if parent == first.number)


class Trainer:
    def __init__(self, name, world):
        self.name, self.world, self.dice = name, world, world.dice
        self.consumers = Consumers(world, None, world, world, world, SimpleNamespace(steady_since_ms=0), 30)
        self.consumers._reruns = world
        self.trained, self.held, self.from_before, self.checkpoints = [], [], [], []

    async def take(self, groups=None):
        asked = Take(groups=groups or self.dice.randint(1, 3), **OPTIONS[self.name])
        taken = await self.consumers.take(JOB, self.name, asked, set_cap=True)
        numbers = [keys.parse_rollout_id(group.rollout_ids[0])[1] for group in taken.groups]
        for number, group in zip(numbers, taken.groups, strict=True):
            loads, version = self.world.sampled_by[number]
            assert not self.world.weights.has_abandoned(loads, version)
            assert self.world.weights.version - version <= asked.max_staleness
            assert group.rerun_of == (str(self.world.tasks[number]) if number >= TASKS else None)
        if numbers:
            receipts = Receipts(receipts=[group.receipt for group in taken.groups], rewind_id=taken.rewind_id)
            self.held.append((asked.id, receipts, [self.world.tasks[number] for number in numbers]))
        return bool(numbers)

    async def acknowledge(self):
        if self.held:
            _, receipts, tasks = batch = self.dice.choice(self.held)
            await self.consumers.acknowledge(JOB, self.name, receipts)
            self.held.remove(batch)
            self.trained += tasks

    async def release(self):
        if self.held:
            await self.consumers.release(JOB, self.name, self.held[0][0])
            del self.held[0]

    async def acknowledge_late(self):
        if self.from_before:
            with pytest.raises(RollyardError, match="has been rewound"):
                await self.consumers.acknowledge(JOB, self.name, self.from_before.pop()[1])

    async def checkpoint(self):
        saved = await self.consumers.checkpoint(JOB, self.name, None)
        self.checkpoints.append((CheckpointName.parse(saved.checkpoint).digest, list(self.trained)))

    async def rewind(self):
        """To any checkpoint, those of abandoned histories too."""
        if self.checkpoints:
            digest, trained = self.dice.choice(self.checkpoints)
            await self.consumers.rewind(JOB, self.name, Rewind(digest=digest))
            self.from_before += self.held
            self.trained, self.held = list(trained), []

    def check(self):
        """Returns how many tasks are still to be trained on."""
        if self.name not in self.world.ledgers:
            return TASKS
        status = self.world.status(self.name)
        held = [task for *_, tasks in self.held for task in tasks]
        accounted = [*self.trained, *held, *map(int, status.last_given_up)]
        assert len(accounted) == len(set(accounted))
        assert (status.acknowledged, status.held) == (len(self.trained), len(held))
        lost = sum(status.dropped.values()) - sum(status.rerun.values())
        if "rerun" in OPTIONS[self.name]:
            assert lost == len(status.last_given_up)
        assert all(Counter(self.world.tasks)[int(task)] > MAX_RERUNS for task in status.last_given_up)
        remaining = TASKS - len(self.trained) - lost
        assert 0 <= remaining <= status.pending + status.ready + status.held
        return remaining


async def play(seed, met):
    dice = random.Random(seed)
    world = World(dice)
    trainers = [Trainer(name, world) for name in OPTIONS]
    for _ in range(150):
        trainer = dice.choice(trainers)
        for _ in range(dice.randint(0, 1)):
            world.start()
        for _ in range(dice.randint(0, 1)):
            world.finish()
        if dice.random() < 0.2:
            world.commit(world.weights.version + 1 if dice.random() < 0.8 else dice.randint(0, world.weights.version))
        moves = [trainer.release, trainer.checkpoint, trainer.rewind, trainer.acknowledge_late]
        with suppress(ServerDiedError):
            await dice.choice([*moves, *[trainer.take] * 6, *[trainer.acknowledge] * 2])()
        trainer.check()
        if text := world.ledgers.get(trainer.name):
            met.update(name for name, value in Ledger.parse(text) if value)

    world.dying, before = 0, None
    while before != (before := (dict(world.ledgers), len(world.completed))):
        while world.start() or world.finish():
            pass
        for trainer in trainers:
            while trainer.held or await trainer.take(1):
                await trainer.acknowledge()
    for trainer in trainers:
        ledger = Ledger.parse(world.ledgers[trainer.name])
        assert (trainer.check(), ledger.claims, ledger.spares, ledger.ready) == (0, {}, {}, [])


@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 200), marks=[pytest.mark.heavy, pytest.mark.long])], ids=["few", "many"]
)
async def test_each_task_is_trained_on_once_or_counted_as_lost(seeds, monkeypatch):
    monkeypatch.setattr(batches, "_RERUNS_PER_SWAP", 2)
    met = set()
    for seed in seeds:
        print("seed", seed)
        await play(seed, met)
    assert met >= {"rerun", "given_up", "skipped", "spares", "rewound_from"}

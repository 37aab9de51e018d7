"""The training guide's loops, as they are written but smaller, around a trainer that dies once."""

import pytest

from rollyard import RolloutStore
from rollyard.training import TaskFeeder
from tests.support.manual import ROOT, blocks
from tests.support.servers import ADMIN_KEY
from tests.training.playing import playing, rows

pytestmark = [pytest.mark.heavy, pytest.mark.long]


class Trainer:
    """Its weights are the groups that it has trained on. It dies in its 14th step, three after a checkpoint."""

    def __init__(self):
        self.steps, self.saved = 0, None

    def train(self, weights, groups):
        self.steps += 1
        if self.steps == 14:
            raise MemoryError
        return weights + [group.rerun_of or group.group_id for group in groups]

    def save(self, *state):
        self.saved = state


def run_twice(phrase, player, changes, names):
    """Runs the one loop of the guide that holds the phrase."""
    loops = [block.text for block in blocks(ROOT / "docs/training.md") if "test_guides.py" in block.mark]
    [code] = [loop for loop in loops if phrase in loop]
    for old, new in (changes | {'"math"': repr(player.job), '"policy"': repr(player.model)}).items():
        assert old in code
        code = code.replace(old, new)
    with pytest.raises(MemoryError):
        exec(code, dict(names))
    exec(code, dict(names))


def test_the_guides_loop_without_a_feeder(shared_server):
    trainer = Trainer()
    changes = {
        '"http://rollyard-server:8000"': f"{shared_server.url!r}, key={ADMIN_KEY!r}",
        "samples=8": "samples=1",
        "version < 100": "version < 20",
        "16, max_staleness=2, max_unconsumed=48": "2, max_staleness=2, max_unconsumed=4, timeout=60",
    }
    names = {"rows": rows(40), "train": trainer.train, "save": trainer.save, "load_into_the_engines": lambda _: None}
    names |= {"weights": [], "is_saved": lambda: trainer.saved, "load": lambda: trainer.saved}
    with playing(shared_server.url, calls_model=True) as player:
        run_twice("store.take_groups(", player, changes, names)
    assert sorted(trainer.saved[0]) == sorted(f"row-{n}" for n in range(40))


def test_the_guides_loop_that_resumes_a_feeder(shared_server):
    trainer, weights = Trainer(), []

    def load():
        weights[:], *rest = trainer.saved or [[]]
        return rest

    def train(groups):
        weights[:] = trainer.train(weights, groups)

    changes = {"in_flight=48": "in_flight=4", "samples=8": "samples=1", "batches(16": "batches(2, timeout=60"}
    names = {"TaskFeeder": TaskFeeder, "rows": rows(11), "load": load, "train": train}
    names |= {"save": lambda *state: trainer.save(list(weights), *state), "load_weights_into_the_engines": lambda: None}
    url = shared_server.url
    with RolloutStore.connect(url, key=ADMIN_KEY) as store, playing(url, calls_model=True) as player:
        run_twice("feeder.batches(", player, changes, names | {"store": store})
    assert sorted(trainer.saved[0]) == sorted(f"epoch-{epoch}-row-{row}" for epoch in range(3) for row in range(11))

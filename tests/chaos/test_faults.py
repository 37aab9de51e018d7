import pytest

from tests.chaos import resumes
from tests.chaos.faults import PART_BROKEN_BY
from tests.chaos.run import run


@pytest.mark.heavy
async def test_nothing_is_lost_or_doubled_under_every_kind_of_fault(tmp_path):
    tally, violations = await run(tmp_path, rollouts=256, fault_count=len(PART_BROKEN_BY), seed=2)
    assert violations == []
    assert tally["rollouts"] == 256 + 3 * len(PART_BROKEN_BY)
    met = ["attempts lost", "errors swallowed", "server replies dropped", "Redis replies dropped", "archive files"]
    met += ["model calls acknowledged", "rollouts that were to crash", *(fault.__name__ for fault in PART_BROKEN_BY)]
    met += ["sandboxes used", "lost: its sandbox was lost: its daemon does not answer"]
    assert [name for name in met if not tally[name]] == []


@pytest.mark.heavy
@pytest.mark.long
@pytest.mark.timeout(600)
async def test_each_task_is_trained_on_once_however_its_trainer_dies(tmp_path):
    tally, violations = await resumes.run(tmp_path, kills=len(resumes.POINTS), seed=1)
    assert violations == []
    met = ["groups trained on in abandoned histories", "groups run again", "archive files"]
    met += [f"killed {point}" for point in resumes.POINTS]
    assert [name for name in met if not tally[name]] == []

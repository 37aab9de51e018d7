import pytest

from tests.chaos import faults, resumes
from tests.chaos.run import run


@pytest.mark.heavy
async def test_nothing_is_lost_or_doubled_when_processes_die_or_stall_and_replies_are_dropped(tmp_path):
    kinds = [fault for fault in faults.kinds_for("single") if fault not in faults.NEED_A_WITNESS]
    tally, violations = await run(tmp_path, 256, faults.plan(kinds, len(kinds), seed=2), seed=2)
    assert violations == []
    assert tally["rollouts"] == 256 + 3 * len(kinds)
    met = ["attempts lost", "errors swallowed", "server replies dropped", "Redis replies dropped", "archive files"]
    met += ["model calls acknowledged", "rollouts that were to crash", *(fault.__name__ for fault in kinds)]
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

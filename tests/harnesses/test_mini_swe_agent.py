import pytest

from tests.harnesses.policy import Script, call
from tests.harnesses.rig import COMMANDS, calls_per_sequence

# Long, since it takes minutes to install.
pytestmark = [pytest.mark.heavy, pytest.mark.long]
FIX = Script([call("bash", command=each) for each in [*COMMANDS, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]])


def test_a_fix_is_one_sequence(episode):
    assert calls_per_sequence(episode("mini-swe-agent", "mini", FIX)) == [11]

import pytest

from tests.harnesses.policy import SUB_TASK, Script, call
from tests.harnesses.rig import COMMANDS, calls_per_sequence

pytestmark = pytest.mark.heavy
SHELL = [call("Bash", description="Take the next step", command=each) for each in COMMANDS]
READ = call("Read", file_path="intervals.py")
# Claude Code sends these two back with `replace_all` added, and without the spaces at the ends of lines.
EDIT = call("Edit", new_string="# Closed intervals.  \ndef merge(", old_string="def merge(", file_path="intervals.py")
WRITE = call("Write", file_path="notes.txt", content="Nested intervals.  \nDone.")
FIX = Script([READ, EDIT, WRITE, SHELL[:2], *SHELL[2:], "It is fixed."])


def test_a_fix_is_one_sequence(episode):
    assert calls_per_sequence(episode("claude-code", "claude", FIX)) == [13]


@pytest.mark.long
def test_a_sub_agent_is_one_more_sequence(episode):
    delegate = call("Agent", prompt=SUB_TASK, description="Survey the files")
    script = Script([READ, delegate, *SHELL, "It is fixed."], [*SHELL[:2], "There is one."])
    assert calls_per_sequence(episode("claude-code", "claude", script)) == [13, 3]


@pytest.mark.long
def test_an_overflow_makes_it_compact(episode):
    fill = call("Bash", command="seq 1000 1900")
    turns = [*SHELL[:5], fill, *SHELL[5:], "It is fixed."]
    script = Script(turns, summary_cue="<summary> block", context_tokens=24_000)
    assert calls_per_sequence(episode("claude-code", "claude", script), overflows=1) == [7, 6]

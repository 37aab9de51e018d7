from dataclasses import replace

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
FILL = [call("Bash", command=f"seq {start} {start + 250}") for start in range(1000, 7000, 1000)]
LONG_FIX = Script([*SHELL[:5], *FILL, *SHELL[5:], "It is fixed."], summary_cue="<summary> block")


def test_a_fix_is_one_sequence(episode):
    assert calls_per_sequence(episode("claude-code", "claude", FIX)) == [13]


@pytest.mark.long
def test_a_sub_agent_is_one_more_sequence(episode):
    delegate = call("Agent", prompt=SUB_TASK, description="Survey the files")
    script = Script([READ, delegate, *SHELL, "It is fixed."], [*SHELL[:2], "There is one."])
    assert calls_per_sequence(episode("claude-code", "claude", script)) == [13, 3]


@pytest.mark.long
def test_compaction_is_one_more_sequence(episode):
    # It keeps some 33,000 tokens of the context free.
    rollout = episode("claude-code", "claude", LONG_FIX, env={"CONTEXT_TOKENS": "60000"})
    assert calls_per_sequence(rollout) == [11, 6]
    assert [number for number, step in enumerate(rollout.steps) if step.auxiliary] == [11]


@pytest.mark.long
def test_an_overflow_makes_it_compact(episode):
    rollout = episode("claude-code", "claude", replace(LONG_FIX, context_tokens=28_000))
    assert len(calls_per_sequence(rollout, overflows=1)) == 2

import pytest

from tests.harnesses.policy import SUB_TASK, Script, call
from tests.harnesses.rig import COMMANDS, calls_per_sequence

pytestmark = pytest.mark.heavy
TITLE = {"title generator": "Nested intervals"}
SHELL = [call("bash", description="Take the next step", command=each) for each in COMMANDS]
READ = call("read", limit=100, filePath="intervals.py")
EDIT = call("edit", newString="# Closed intervals.\ndef merge(", oldString="def merge(", filePath="intervals.py")
FIX = Script([READ, EDIT, *SHELL, "It is fixed."], side_replies=TITLE)


def test_a_fix_is_one_sequence_and_the_title_is_not_trained_on(episode):
    rollout = episode("opencode", "opencode", FIX)
    assert calls_per_sequence(rollout) == [13]
    assert [step.request["model"] for step in rollout.steps if step.auxiliary] == ["title"]


@pytest.mark.long
def test_a_sub_agent_is_one_more_sequence(episode):
    delegate = call("task", subagent_type="general", prompt=SUB_TASK, description="Survey the files")
    script = Script([READ, delegate, *SHELL, "It is fixed."], [*SHELL[:2], "There is one."], side_replies=TITLE)
    assert calls_per_sequence(episode("opencode", "opencode", script)) == [13, 3]


@pytest.mark.long
def test_compaction_is_one_more_sequence(episode):
    fill = call("bash", description="Print a lot", command="seq 1000 1900")
    turns = [*SHELL[:5], fill, *SHELL[5:], "It is fixed."]
    script = Script(turns, summary_cue="anchored summary", side_replies=TITLE, context_tokens=16_000)
    rollout = episode("opencode", "opencode", script, env={"CONTEXT_TOKENS": "16000"})
    assert calls_per_sequence(rollout) == [7, 5]
    assert [step.request["model"] for step in rollout.steps if step.auxiliary] == ["title", "summary"]

import json

import pytest

from tests.harnesses.policy import SUB_TASK, Script, call
from tests.harnesses.rig import COMMANDS, calls_per_sequence

pytestmark = pytest.mark.heavy
SHELL = [call("exec_command", yield_time_ms=30_000, cmd=each) for each in COMMANDS]
PATCH = "*** Begin Patch\n*** Add File: notes.txt\n+Nested intervals.\n*** End Patch"
APPLY = call("exec_command", cmd=f"apply_patch <<'END'\n{PATCH}\nEND")
FIX = Script([call("goals__get_goal"), APPLY, SHELL[:2], *SHELL[2:], "It is fixed."])


def test_a_fix_is_one_sequence(episode):
    rollout = episode("codex", "codex", FIX)
    assert calls_per_sequence(rollout) == [12]
    assert "?? notes.txt" in str(rollout.steps[-1].request)


@pytest.mark.long
def test_so_is_one_with_free_form_tools_and_a_search_for_tools(episode):
    search = [call("tool_search", query="close agent"), call("multi_agent_v1__close_agent", target="nobody")]
    script = Script([call("apply_patch", input=PATCH), *search, *SHELL, "It is fixed."])
    rollout = episode("codex", "codex", script, env={"CODEX_MODEL": "gpt-5.5"})
    assert calls_per_sequence(rollout) == [14]
    assert "?? notes.txt" in str(rollout.steps[-1].request)


@pytest.mark.long
def test_so_is_one_that_calls_its_tools_from_javascript(episode):
    programs = [f"text(await tools.exec_command({json.dumps(each['arguments'])}))" for each in SHELL]
    script = Script([*(call("exec", input=program) for program in programs), "It is fixed."])
    assert calls_per_sequence(episode("codex", "codex", script, env={"CODEX_MODEL": "gpt-6.3-astra"})) == [11]


@pytest.mark.long
def test_a_sub_agent_is_one_more_sequence(episode):
    delegate = call("multi_agent_v1__spawn_agent", message=SUB_TASK)
    # The script cannot know the sub-agent's id, which `wait_agent` takes.
    wait = call("exec_command", yield_time_ms=30_000, cmd="until [ -e ../surveyed ]; do sleep 0.1; done; sleep 3")
    survey = [SHELL[0], call("exec_command", cmd="touch ../surveyed"), "There is one."]
    rollout = episode("codex", "codex", Script([delegate, wait, *SHELL, "It is fixed."], survey))
    assert calls_per_sequence(rollout) == [13, 3]
    assert "There is one." in str(rollout.steps[-1].request)


@pytest.mark.long
def test_compaction_is_one_more_sequence(episode):
    fill = call("exec_command", cmd="seq 1000 1900")
    turns = [*SHELL[:5], fill, *SHELL[5:], "It is fixed."]
    script = Script(turns, summary_cue="CHECKPOINT COMPACTION", context_tokens=20_000)
    rollout = episode("codex", "codex", script, env={"CONTEXT_TOKENS": "15000"})
    assert calls_per_sequence(rollout) == [7, 5]
    assert [number for number, step in enumerate(rollout.steps) if step.auxiliary] == [7]

import json

import pytest

from tests.harnesses.policy import SUB_TASK, Script, call
from tests.harnesses.rig import COMMANDS, calls_per_sequence

pytestmark = pytest.mark.heavy
SHELL = [call("run_shell_command", description="Take the next step", command=each) for each in COMMANDS]
READ = call("read_file", file_path="intervals.py")
LIST = call("list_directory", dir_path=".")
EDIT = call(
    "replace",
    new_string="# Closed intervals.\ndef merge(",
    old_string="def merge(",
    instruction="Add a comment.",
    file_path="intervals.py",
)
WRITE = call("write_file", content="Nested intervals\u2028are merged.\n", file_path="NOTES.md")
SEARCH = call("grep_search", pattern="merged")
FIX = Script([[READ, LIST, SEARCH], [EDIT, WRITE], *SHELL, "It is fixed."])
REPORTS = {
    "generalist": {"result": {"response": "There is one."}},
    "codebase_investigator": {"report": {"SummaryOfFindings": "One.", "ExplorationTrace": [], "RelevantLocations": []}},
}


def prints(lines):
    return call("run_shell_command", command=f"yes 'and the rest of the lines are all the same' | head -n {lines}")


def test_a_fix_is_one_sequence(episode):
    rollout = episode("gemini-cli", "gemini", FIX)
    assert calls_per_sequence(rollout) == [13]
    assert len(rollout.steps) == 13


@pytest.mark.long
@pytest.mark.parametrize("agent", REPORTS)
def test_a_sub_agent_is_one_more_sequence(episode, agent):
    delegate = call("invoke_agent", agent_name=agent, prompt=SUB_TASK)
    script = Script([READ, delegate, *SHELL, "It is fixed."], [LIST, READ, call("complete_task", **REPORTS[agent])])
    assert calls_per_sequence(episode("gemini-cli", "gemini", script)) == [13, 3]


@pytest.mark.long
def test_compaction_is_one_more_sequence_and_side_calls_are_not_trained_on(episode, tmp_path):
    # It compacts only at a turn of the user's. With this check on in the repository's settings, it writes one itself.
    (settings := tmp_path / "coding/repos/intervals/.gemini").mkdir(parents=True)
    (settings / "settings.json").write_text(json.dumps({"model": {"skipNextSpeakerCheck": False}}))
    speakers = {
        cue: json.dumps({"reasoning": "It says so.", "next_speaker": speaker})
        for cue, speaker in [(r"(?s)It is fixed.*speak next", "user"), ("speak next", "model")]
    }
    script = Script(
        [READ, prints(600), "There is more to do.", *SHELL, "It is fixed."],
        summary_cue="<state_snapshot>",
        side_replies=speakers,
        context_tokens=24_000,
    )
    rollout = episode("gemini-cli", "gemini", script, env={"CONTEXT_TOKENS": "24000"})
    assert calls_per_sequence(rollout) == [3, 11]
    # Two checks, a summary, and a second try at the summary.
    assert len([step for step in rollout.steps if step.auxiliary]) == 4


@pytest.mark.long
def test_it_shortens_old_outputs_in_a_long_history(episode):
    outputs = [[prints(900 - 5 * turn - each) for each in range(5)] for turn in range(2)]
    rollout = episode("gemini-cli", "gemini", Script([*outputs, *SHELL[5:8], "It is fixed."]))
    assert calls_per_sequence(rollout) == [3, 3]
    assert rollout.steps[3].break_cause == "history_edited"

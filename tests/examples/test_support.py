import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from rollyard import Rollout
from rollyard.devmodel.engine import Completion, Engine, Token
from rollyard.devmodel.serving import serve_in_thread
from rollyard.devmodel.stub import END_OF_TURN, ByteTokenizer
from rollyard.dialects.plain_chat import write_call
from rollyard.sequences import to_sequences

SUPPORT = Path(__file__).parents[2] / "examples" / "support"
ROLLYARD = Path(sys.executable).with_name("rollyard")
read_verdict = runpy.run_path(str(SUPPORT / "judge.py"))["read_verdict"]
run_tool = runpy.run_path(str(SUPPORT / "agent.py"))["run_tool"]

TOKENIZER = ByteTokenizer()
AGENT = ["Which order?", write_call("cancel_order", {"order_id": "A17"}), "That is done."]
CUSTOMER = ["It is A17.", "[goodbye]"]


def scripted_engine(judged):
    """Plays all three parts. As the judge it rambles about the second task, and adds its prompts to `judged`."""

    def reply(prompt):
        if "You grade" in prompt:
            judged.append(prompt)
            return "Hard to say." if "B42" in prompt else '{"reasons": "It cancelled A17.", "passed": true}'
        if "You are a customer" in prompt:
            return CUSTOMER[1] if CUSTOMER[0] in prompt else CUSTOMER[0]
        return next(line for line in AGENT if line not in prompt)

    async def generate(prompt, sampling):
        text = reply(TOKENIZER.decode(prompt))
        return Completion([Token(token_id, -1.0) for token_id in [*TOKENIZER.encode(text), END_OF_TURN]], text, "stop")

    return Engine("scripted", 131_072, TOKENIZER, generate)


@pytest.mark.heavy
def test_only_the_agents_tokens_are_trained_on_and_a_rambling_judge_gives_no_score(tmp_path):
    job = yaml.safe_load((SUPPORT / "job.yaml").read_text())
    job["spec"]["samplesPerTask"] = job["spec"]["verifier"]["maxAttempts"] = 1
    job["spec"]["tasks"]["limit"] = 2
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    for name in ("agent.py", "judge.py"):
        (tmp_path / name).symlink_to(SUPPORT / name)
    judged = []
    with serve_in_thread(scripted_engine(judged)) as url:
        command = [ROLLYARD, "run", "job.yaml", "--model-url", url, "--data-dir", "state", "--out", "out.jsonl"]
        subprocess.run(command, cwd=tmp_path, check=False)
    passed, unjudged = map(Rollout.model_validate_json, (tmp_path / "out.jsonl").read_text().splitlines())

    assert (passed.reward, passed.verifier_output) == (1, "It cancelled A17."), passed.error
    assert passed.output["A17"]["status"] == "cancelled"
    assert [step.auxiliary for step in passed.steps] == [None, "customer", None, None, "customer"]
    [sequence] = to_sequences(passed)
    trained = [token_id for token_id, mask in zip(sequence.token_ids, sequence.loss_mask, strict=True) if mask]
    assert trained == [token_id for line in AGENT for token_id in [*TOKENIZER.encode(line), END_OF_TURN]]
    assert CUSTOMER[0] in TOKENIZER.decode(sequence.token_ids)

    [prompt] = [prompt for prompt in judged if "B42" not in prompt]
    assert all(text in prompt for text in (passed.input["rubric"], "cancel_order", CUSTOMER[0], AGENT[-1]))
    assert passed.input["situation"] not in prompt

    assert (unjudged.state, unjudged.reward, unjudged.error.kind) == ("failed", None, "verifier")
    assert "the judge's answer cannot be read: 'Hard to say.'" in unjudged.error.message


def test_a_clear_verdict_is_a_reward():
    assert read_verdict('```json\n{"reasons": "Rude.", "passed": false}\n```') == {"reward": 0, "output": "Rude."}


@pytest.mark.parametrize(
    "answer",
    ["", "[]", '{"reasons": "Cut sh', '{"reasons": "", "passed": "false"}', 'It wrote {"reasons": "", "passed": true}'],
)
def test_an_unclear_verdict_is_an_error(answer):
    with pytest.raises(ValueError, match="cannot be read"):
        read_verdict(answer)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("drop", '{"order_id": "A"}'), ("get_order", "{"), ("get_order", "[]"), ("cancel_order", '{"order_id": []}')],
)
def test_a_bad_tool_call_is_answered_and_changes_nothing(name, arguments):
    orders = {"A": {"status": "shipped"}}
    assert run_tool(orders, name, arguments).startswith("error: ")
    assert orders == {"A": {"status": "shipped"}}

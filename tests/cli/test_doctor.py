import socket
import subprocess
import sys

import pytest

from rollyard.cli.doctor.checks import Check, examine
from rollyard.cli.doctor.report import say_report
from rollyard.cli.doctor.trial import examine_job
from rollyard.cli.models import ModelFlags
from rollyard.cli.server import Server
from rollyard.common import advice
from rollyard.common.sampling import NEUTRAL
from rollyard.dialects import DIALECTS
from rollyard.schemas.errors import RollyardError
from rollyard.schemas.records import AttemptRecord, ModelCall, Rollout
from rollyard.schemas.spec import JobSpec

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
TOOL_CALLS = [{"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}]
NO_IDS = {"prompt_token_ids": None, "completion_token_ids": None, "logprobs": None, "trainable": False}


def call(history="q", reply="a", *, name="big", tools=None, tool_calls=None, sampling=None, **fields):
    """Each letter of `history` is a message, from the user and the assistant in turn, and a token."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(history)]
    message = {"role": "assistant", "content": reply, "tool_calls": tool_calls}
    step = {
        "request": {"model": name, "messages": messages, "tools": tools},
        "response": {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]},
        "prompt_token_ids": list(history.encode()),
        "completion_token_ids": list(reply.encode()),
        "logprobs": [-1.0] * len(reply.encode()),
        "logprobs_kind": "raw",
        "trainable": True,
        "engine": "vllm",
        "model": "served",
        "sampling": NEUTRAL | (sampling or {}),
    }
    return ModelCall(**step | fields)


def failed(status, message, code="error", **fields):
    return call(status=status, response=DIALECTS["chat"].error(status, code, message), **NO_IDS | fields)


def overflow(dialect="chat"):
    return call(dialect=dialect, status=400, response=DIALECTS[dialect].overflow(9, 8), **NO_IDS)


def checks_of(steps, model=None, error=None, log="", verifier_steps=None, **fields):
    model = {"name": "policy"} if model is None else model or None
    spec = JobSpec(config={"command": ["true"]}, tasks={"inline": [{}]}, model=model)
    names = dict.fromkeys(["id", "job", "job_id", "task_id", "group_id", "split"], "x")
    ending = {"state": "failed", "reward": None} if error else {"state": "succeeded", "reward": 1}
    rest = {"sample": 0, "attempt": 1, "stop_reason": None, "input": {}, "output": None, "metrics": {}}
    rollout = Rollout(**names | ending | rest | fields, error=error, steps=steps)
    times = {"attempt": 1, "started_at": 0, "ended_at": 1}
    attempts = [AttemptRecord(stage="agent", error=error, log=log, steps=steps, **times)]
    if verifier_steps:
        attempts.append(AttemptRecord(stage="verifier", steps=verifier_steps, **times))
    return examine(spec, rollout, attempts)


MAIN = [call("q", "a"), call("qar", "b")]
TITLE = {"history": "t", "reply": "T", "break_cause": "new_conversation"}
CRASH = {"kind": "agent", "message": "the agent exited with code 1\nfirst\nKeyError"}
MODELS_FAULT = {"kind": "model", "message": "a call failed"}

# The steps, the rest of the rollout, every check that neither passes nor is skipped, and words of the report.
CASES = {
    "healthy": (MAIN, {}, {}, ["2 calls as served", "raw (before temperature)", "1 sequence of 4 tokens"]),
    "processed logprobs": ([call(logprobs_kind="processed")], {}, {}, ["after temperature"]),
    "no model": ([], {"model": False}, {}, ["has no model"]),
    "preload failed": (
        [],
        {"error": {"kind": "infrastructure", "message": "config.preload failed: tools is not safe to fork\nlog"}},
        {"preload": "fail"},
        ["tools is not safe to fork"],
    ),
    "no call": ([], {}, {"engine": "fail"}, ["OPENAI_BASE_URL"]),
    "only auxiliary calls": ([call(auxiliary="user", trainable=False)], {}, {"engine": "fail"}, ["no call"]),
    "engine down": (
        [failed(502, "cannot reach it")],
        {"error": MODELS_FAULT},
        {"engine": "fail", "reward": "fail"},
        ["502: cannot reach it", advice.FAULTED],
    ),
    "engine failed once": ([failed(500, "oops"), *MAIN], {}, {"engine": "warn"}, ["1 of 3 calls failed"]),
    "no ids": ([call(**NO_IDS, untrainable_reason="no ids")], {}, {"tokens": "fail"}, ["no ids", "recent vllm"]),
    "hosted": ([call(**NO_IDS, engine="openai")], {}, {"tokens": "fail"}, ["Serve the model", "own defaults"]),
    "one bad logprob": ([MAIN[0], call("qar", trainable=False)], {}, {"tokens": "warn"}, ["1 of 2 calls"]),
    "tools are off": (
        [failed(400, "needs --tool-call-parser")],
        {"error": MODELS_FAULT},
        {"engine": "fail", "refusals": "fail", "reward": "fail"},
        ["--enable-auto-tool-choice"],
    ),
    "refusal swallowed": ([*MAIN, failed(400, "bad field")], {}, {"refusals": "fail"}, ["bad field"]),
    "judge refused": (MAIN, {"verifier_steps": [failed(400, "bad field")]}, {"refusals": "fail"}, ["bad field"]),
    "tool called": ([call(tools=TOOLS, tool_calls=TOOL_CALLS)], {}, {}, ["1 tool call parsed"]),
    "tool not called": ([call(tools=TOOLS)], {}, {"tools": "warn"}, ["called none"]),
    "call as tags": ([call(reply="So <tool_call>{", tools=TOOLS)], {}, {"tools": "fail"}, ["text: <tool_call>{"]),
    "call as JSON": ([call(reply='{"name": "add", "arguments": {}}', tools=TOOLS)], {}, {"tools": "fail"}, ["parser"]),
    "call as text, with no tools": ([call(reply="<tool_call>")], {}, {}, ["offered none"]),
    "call cut short": (
        [call(reply="<tool_call>", tools=TOOLS, truncated=True)],
        {},
        {"tools": "warn", "limits": "warn"},
        ["called none", "cut 1 of 1 call, at up to 11 tokens"],
    ),
    "one malformed call": (
        [call(tools=TOOLS, tool_calls=TOOL_CALLS), failed(400, "the policy wrote a malformed tool call: x")],
        {},
        {"tools": "warn"},
        ["The parser works"],
    ),
    "greedy": ([call(sampling={"temperature": 0})], {}, {"sampling": "warn"}, ["{temperature: 1}"]),
    "the job's greedy": (
        [call(sampling={"top_k": 1})],
        {"model": {"name": "policy", "sampling": {"top_k": 1}}},
        {"sampling": "warn"},
        ["top_k 1 makes samples alike"],
    ),
    "the agent's settings": (
        [call(sampling={"top_p": 0.9, "presence_penalty": 1, "seed": 7})],
        {},
        {"sampling": "warn"},
        ["seed 7", "{top_p: 1, presence_penalty: 0, seed: 1}"],
    ),
    "the job's settings": (
        [call(sampling={"top_p": 0.9, "seed": 7})],
        {"model": {"name": "policy", "sampling": {"top_p": 0.9, "seed": 3}}},
        {},
        ["top_p 0.9"],
    ),
    "harmless settings": (
        [call(sampling={"temperature": 0.7, "top_k": 0, "seed": 1}), call("qar", sampling={"seed": 2})],
        {},
        {},
        ["temperature 0.7, and otherwise neutral"],
    ),
    **{
        f"overflow in {name}": ([*MAIN, overflow(name)], {}, {"limits": "warn"}, ["1 prompt overflowed"])
        for name in DIALECTS
    },
    "capped": (MAIN, {"stop_reason": "limit"}, {"limits": "warn"}, ["model.maxCalls"]),
    "dropped": ([call(dropped_fields=["tools[].web_search"])], {}, {"dropped": "warn"}, ["tools[].web_search"]),
    "title by another name": (
        [*MAIN, call(**TITLE, name="small")],
        {},
        {"side calls": "warn"},
        ['[{name: policy, answersTo: ["small"]}]'],
    ),
    "title by the same name": ([*MAIN, call(**TITLE)], {}, {"side calls": "warn"}, ["answersTo: [side]"]),
    "a user who says more than the policy": (
        [call("p", name="policy"), call(name="user", break_cause="new_conversation"), call("qar", name="user")],
        {},
        {"side calls": "warn"},
        ['answersTo: ["user"]'],
    ),
    "no conversation is clearly the main one": (
        [call("t", "T", name="small"), call(break_cause="new_conversation")],
        {},
        {"side calls": "warn"},
        ["small, big", "answersTo: [NAME]"],
    ),
    "title left out": (
        [*MAIN, call("t", name="small", auxiliary="policy", trainable=False, sampling={"temperature": 0})],
        {},
        {},
        ["1 call to policy left out"],
    ),
    "sub-agent": ([*MAIN, call(**TITLE), call("tTu")], {}, {}, ["1 x new_conversation"]),
    "reply edited": (
        [call("q"), call("qXr", "b", break_cause="history_edited"), call("qXrbs")],
        {},
        {"breaks": "warn"},
        ["8 tokens to train on, 1.3 times the longest", "only append"],
    ),
    "opening edited": (
        [call("q"), call("Xar", "b", break_cause="history_edited"), call("Xarbs")],
        {},
        {"breaks": "warn"},
        ["1 x history_edited"],
    ),
    "no reward": (MAIN, {"reward": None}, {"reward": "fail"}, ["has none"]),
    "a reward of 0": (MAIN, {"reward": 0}, {}, []),
    "crash": (MAIN, {"error": CRASH, "log": "first\nKeyError\n"}, {"reward": "fail"}, ["ends: KeyError", "Fix the"]),
    "crash at a cap": (
        MAIN,
        {"error": CRASH, "stop_reason": "limit"},
        {"limits": "warn", "reward": "fail"},
        ["catch the cap's error"],
    ),
    "crash, scored": (MAIN, {"error": CRASH, "state": "succeeded", "reward": 0}, {"reward": "warn"}, ["code 1"]),
    "gave up": (
        MAIN,
        {"error": {"kind": "model", "message": f"it gave up\n{advice.GAVE_UP}\nbye"}, "log": "bye"},
        {"reward": "fail"},
        [advice.GAVE_UP],
    ),
}


@pytest.mark.parametrize(("steps", "rest", "problems", "words"), CASES.values(), ids=CASES)
def test_the_checks(steps, rest, problems, words):
    checks = checks_of(steps, **rest)
    assert {check.name: check.status for check in checks if check.status in ("warn", "fail")} == problems
    text = "\n".join(line for check in checks for line in (check.finding, *check.cures))
    assert [word for word in words if word not in text] == [], text


def test_a_report_of_many_problems_fits_a_screen(capsys):
    settings = {"temperature": 0, "top_p": 0.9, "seed": 7}
    steps = [
        call(tools=TOOLS, sampling=settings, truncated=True, dropped_fields=["store"]),
        call("qXr", "<tool_call>", tools=TOOLS, break_cause="history_edited"),
        call(**TITLE, name="small"),
        failed(400, "bad field"),
    ]
    assert say_report("j", "0", checks_of(steps, error=CRASH, log="first\nKeyError"), [], as_json=False) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1] == "Not fit to train on: see refusals, tools, reward."
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100


def test_a_models_text_cannot_drive_the_terminal_or_pass_for_the_verdict(capsys):
    text = "\x1b[2J\r\nFit to train on.\n" * 100
    say_report("j", "0", [Check("engine", "fail", text, (text,))], [], as_json=False)
    out = capsys.readouterr().out
    assert "\x1b" not in out
    assert [line[:7] for line in out.splitlines()] == ["FAIL  e", *[" " * 7] * 5, "Not fit"]


AGENT = """
import json, os, urllib.request

def ask(model, *texts):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "content-type": "application/json"}
    body = json.dumps({"model": model, "messages": messages}).encode()
    urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))

print(json.loads(os.environ["ROLLYARD_INPUT"])["word"], file=open("ran", "a"))
ask("small", "A title?")
ask("big", "1 + 2")
ask("big", "1 + 2", "Not what it said.", "3 + 4")
raise KeyError("answer")
"""


@pytest.fixture
def stub_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "rollyard.devmodel", "stub", "--fd", str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as stub:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            stub.terminate()


@pytest.mark.heavy
def test_it_runs_the_chosen_task_once_with_a_registered_model_and_leaves_nothing(shell, stub_url):
    (shell.folder / "agent.py").write_text(AGENT)
    scratch = shell.folder / "scratch"
    scratch.mkdir()
    shell.env["TMPDIR"] = str(scratch)
    shell.write_job(
        rows=[{"word": "first"}, {"word": "second"}],
        config={"command": ["python", "agent.py"], "maxAttempts": 3},
        samplesPerTask=4,
        suspend=True,
        keepSuccessesOf="j",
        model={"name": "policy"},
        auxiliaryModels=[{"name": "policy", "answersTo": ["small"]}],
    )
    shell.run("model", "add", "policy", stub_url, "--no-check", "--data-dir", ".rollyard")

    report = shell.json("doctor", "job.yaml", "--task", "1", code=1)

    checks = {check["name"]: check for check in report["checks"]}
    problems = {name: check["status"] for name, check in checks.items() if check["status"] in ("warn", "fail")}
    assert (report["fit"], problems) == (False, {"breaks": "warn", "reward": "fail"})
    assert "1 call to policy left out" in checks["side calls"]["finding"]
    assert "KeyError: 'answer'" in report["logs"]["agent"]
    assert (shell.folder / "ran").read_text() == "second\n"
    assert (shell.json("list"), list(scratch.iterdir())) == ([], [])


@pytest.mark.heavy
def test_a_dead_engine_is_reported_before_any_attempt(shell):
    shell.write_job("touch ran", model={"name": "policy"})
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        out, _ = shell.run("doctor", "job.yaml", "--model-url", f"http://127.0.0.1:{closed.getsockname()[1]}", code=1)
    assert out.startswith("FAIL  engine      cannot reach")
    assert sorted(path.name for path in shell.folder.iterdir()) == ["job.yaml", "tasks.jsonl"]


@pytest.mark.parametrize(
    ("tasks", "task_id", "url", "error"),
    [
        ({"keepOpen": True}, None, None, "pass --tasks FILE"),
        ({"inline": [{}]}, "7", None, "no task has the id '7'; the first one's is '0'"),
        ({"inline": [{"image": "x"}], "imageField": "image"}, None, None, "needs a cluster: pass --context"),
        ({"inline": [{}]}, None, "http://127.0.0.1:1", "changes no server's models"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(shell, tasks, task_id, url, error):
    shell.write_job(tasks=tasks, model={"name": "policy"})
    server = Server(url=url) if url else Server(data_dir=shell.folder / "data")
    flags = ModelFlags("stub", None, None, None, None)
    with pytest.raises(RollyardError, match=error):
        examine_job(server, shell.folder / "job.yaml", None, task_id, flags, as_json=False)

import json
import runpy
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import openai
import pytest

from rollyard.devmodel.serving import serve_in_thread
from rollyard.devmodel.stub import END_OF_TURN, stub_engine
from rollyard.devmodel.tools import read_calls

MATH = Path(__file__).parents[2] / "examples" / "math"
WITHOUT_TORCH = (
    "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('rollyard.devmodel', run_name='__main__')"
)
TOOLS = [{"type": "function", "function": {"name": "sum", "parameters": {"properties": {"of": {"type": "string"}}}}}]


@pytest.fixture(scope="module")
def client():
    with serve_in_thread(stub_engine()) as url, openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield client


def chat(client, content="What is 2 + 3?", **fields):
    body = {"model": "stub", "messages": [{"role": "user", "content": content}], "return_token_ids": True, **fields}
    return client.post("/chat/completions", body=body, cast_to=openai.types.chat.ChatCompletion)


def test_ids_logprobs_and_usage_agree(client):
    reply = chat(client, [{"type": "text", "text": "What is 2 + 3? 🙂"}], n=2, seed=2, logprobs=True, top_logprobs=1)
    assert [choice.message.content[-6:] for choice in reply.choices] == ["#### 5", "#### 6"]
    for choice in reply.choices:
        assert choice.token_ids == [*choice.message.content.encode(), END_OF_TURN]
        assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [1] * len(choice.token_ids)
    assert reply.usage.prompt_tokens == len(reply.prompt_token_ids)
    assert reply.usage.completion_tokens == sum(len(choice.token_ids) for choice in reply.choices)
    plain = chat(client, return_token_ids=False, temperature=None)
    assert (plain.prompt_token_ids, plain.choices[0].token_ids, plain.choices[0].logprobs) == (None, None, None)


def test_a_stop_string_leaves_the_text_and_stays_in_the_ids(client):
    [stopped] = chat(client, stop=" =").choices
    assert (stopped.message.content, bytes(stopped.token_ids)) == ("(stub) 2 + 3", b"(stub) 2 + 3 =")
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", " =")
    [cut] = chat(client, max_tokens=50, max_completion_tokens=6).choices
    assert (cut.message.content, cut.finish_reason) == ("(stub)", "length")


def test_each_turn_extends_the_one_before_through_a_tool_call(client):
    messages, so_far, replies = [{"role": "user", "content": "What is 7 * 6?"}], [], []
    for _ in range(3):
        reply = chat(client, messages=messages, tools=TOOLS)
        assert reply.prompt_token_ids[: len(so_far)] == so_far
        [choice] = reply.choices
        so_far = reply.prompt_token_ids + choice.token_ids
        replies.append(choice)
        answer = (
            {"role": "tool", "content": "42"} if choice.message.tool_calls else {"role": "user", "content": "Sure?"}
        )
        messages += [choice.message.to_dict(), answer]
    assert [choice.finish_reason for choice in replies] == ["tool_calls", "stop", "stop"]
    assert json.loads(replies[0].message.tool_calls[0].function.arguments) == {"of": "7 * 6"}
    assert replies[1].message.content.endswith("#### 42")


@pytest.mark.parametrize("text", ["<tool_call>{</tool_call>", "<tool_call>[]</tool_call>", '<tool_call>{"name": "a"}'])
def test_a_malformed_tool_call_stays_text(text):
    assert read_calls(text) == (text, [])


@pytest.mark.filterwarnings("ignore:deprecated")  # by the SDK; vLLM still serves the route
def test_completions_take_text_or_ids(client):
    options = {"model": "stub", "logprobs": 0, "extra_body": {"return_token_ids": True}}
    text = client.completions.create(prompt=["1 + 1", "9 - 2"], **options)
    ids = client.completions.create(prompt=list(b"9 - 2"), **options)
    assert [choice.text for choice in text.choices] == ["(stub) 1 + 1 = 2", "(stub) 9 - 2 = 7"]
    assert ids.choices[0].to_dict() == text.choices[1].to_dict() | {"index": 0}
    assert ids.choices[0].prompt_token_ids == list(b"9 - 2")
    assert len(ids.choices[0].logprobs.token_logprobs) == len(ids.choices[0].token_ids) == 16
    for prompt, problem in [("", "empty"), ([999], "vocabulary")]:
        with pytest.raises(openai.BadRequestError, match=problem):
            client.completions.create(model="stub", prompt=prompt)


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"stream": True}, 400, "`stream`"),
        ({"response_format": {"type": "json_object"}}, 400, "`response_format`"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"messages": []}, 400, "messages"),
        ({"temperature": -1}, 400, "temperature"),
        ({"content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}, 400, "only text"),
        ({"content": "a" * 140_000}, 400, "maximum context length is 131072"),
        ({"model": "other"}, 404, "`other` does not exist"),
    ],
)
def test_a_bad_request_is_refused_by_name(client, fields, status, words):
    with pytest.raises(openai.APIStatusError) as refusal:
        chat(client, **fields)
    assert refusal.value.status_code == refusal.value.body["code"] == status
    assert words in refusal.value.body["message"]


def test_the_stub_gets_some_of_the_math_example_right(client):
    grade = runpy.run_path(str(MATH / "grade.py"))["grade"]
    tasks = [json.loads(line) for line in (MATH / "data" / "tasks.jsonl").read_text().splitlines()]
    rewards = [grade(chat(client, task["question"]).choices[0].message.content, task["answer"]) for task in tasks]
    # It slips on three multiples of four, and its rule does not fit seven problems.
    assert (sum(rewards), len(rewards)) == (20, 30)


def test_the_stub_serves_an_inherited_socket_without_torch():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        server = subprocess.Popen([sys.executable, "-c", WITHOUT_TORCH, "stub", "--fd", str(fd)], pass_fds=[fd])
    with server:
        try:
            with (
                urllib.request.urlopen(f"{url}/health") as health,
                urllib.request.urlopen(f"{url}/v1/models") as models,
            ):
                assert (health.status, json.load(models)["data"][0]["id"]) == (200, "stub")
        finally:
            server.terminate()


def test_a_failure_to_start_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for name, port, words in [("stub", taken.getsockname()[1], "cannot listen"), ("a/b", 0, "pip install")]:
            command = [sys.executable, "-c", WITHOUT_TORCH, name, "--port", str(port)]
            done = subprocess.run(command, capture_output=True, text=True)
            [line] = done.stderr.splitlines()
            assert done.returncode == 2
            assert words in line

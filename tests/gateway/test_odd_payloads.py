"""What programs and engines really send: halves of characters, NaN, deep nesting, and JSON of the wrong shape."""

import copy
import io
import json
import random

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from rollyard import DevTaskLoader, EnvStep, Event, ModelCall, Result, run_agent
from rollyard.cli.transcript import say_rollout
from rollyard.common import deltas, jsontext
from rollyard.exports import FORMATS
from rollyard.exports.conversations import to_conversations
from rollyard.schemas.transcript import Transcript
from rollyard.server.transcripts import _readings
from tests.support.conversations import rollout_of
from tests.support.jobs import VERIFIER, Driver, http
from tests.support.servers import ADMIN_KEY
from tests.support.upstream import HELLO, start, vllm_reply

CUT = "cut \ud83d, whole \U0001f600, spelled \\ud83d"
KEPT = "cut \ufffd, whole \U0001f600, spelled \\ud83d"
ARGUMENTS = json.dumps({"text": CUT})
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}
SAID = {"role": "user", "content": CUT}
REQUESTS = {
    "chat/completions": {"messages": [SAID, {"role": "assistant", "tool_calls": [CALL]}]},
    "responses": {"input": [SAID, {"type": "function_call", "call_id": "c", "name": "f", "arguments": ARGUMENTS}]},
    "messages": {
        "messages": [
            SAID,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"text": CUT}}]},
        ]
    },
}


def nested(levels):
    return json.loads("[" * levels + "1" + "]" * levels)


def answer_with(model, reply):
    async def answer(_):
        return web.json_response(reply)

    model.answer = answer


async def ask(job, lease, route, request):
    return await http("POST", f"{job.runner.url}/v1/{route}", lease.model_key, request)


def text_and_arguments(said, calling):
    return said["content"], json.loads(calling["tool_calls"][0]["function"]["arguments"])


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "u", '"', "é", "\U0001f600"])).map("".join))
def test_only_half_of_a_pair_is_replaced(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    for loads in (jsontext.loads_untrusted, jsontext.loads_reply):
        assert loads(json.dumps({text: [text]}).encode()) == {expected: [expected]}


@pytest.mark.parametrize("text", [b"", b"1],[2", b"1]],[[2", b"[1", b"1]", b'"\xff"'])
def test_broken_json_stays_broken(text):
    for loads in (jsontext.loads_untrusted, jsontext.loads_reply):
        with pytest.raises(ValueError, match="line 1 column"):
            loads(text)


@pytest.mark.parametrize("padding", [0, 20_000])
@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"a":', b"}")])
def test_short_and_long_replies_have_the_same_limit_on_depth(opening, closing, padding):
    def reply(levels):
        return opening * levels + b"1" + closing * levels + b" " * padding

    for levels in (jsontext.MAX_DEPTH - 1, jsontext.MAX_DEPTH):
        assert jsontext.loads_reply(reply(levels)) == json.loads(reply(levels))
    with pytest.raises(jsontext.TooDeepError):
        jsontext.loads_reply(reply(jsontext.MAX_DEPTH + 1))


async def test_half_of_a_pair_reaches_neither_the_engine_nor_the_record(admin, model):
    job, lease, _ = await start(admin, model)
    reply = vllm_reply(CUT)
    reply["choices"][0]["message"]["tool_calls"] = [CALL]
    answer_with(model, reply)
    for route, request in REQUESTS.items():
        assert (await ask(job, lease, route, request))[0] == 200
        assert text_and_arguments(*model.requests[-1]["messages"]) == (KEPT, {"text": KEPT})
    await job.post(lease, "steps", {"steps": [{"kind": "event", "name": CUT, "data": {CUT: CUT}}]})
    report = {"id": lease.id, "exit_code": 0, "log": CUT, "result": json.dumps({"reward": 1, "output": CUT})}
    await http("POST", f"{job.runner.url}/v1/jobs/{job.id}/reports", ADMIN_KEY, {"reports": [report]})

    [rollout] = await job.rollouts()
    [attempt] = await admin.list_attempts(rollout.id)
    assert (rollout.reward, rollout.output, attempt.log) == (1, KEPT, KEPT)
    assert rollout.steps[-1] == Event(name=KEPT, data={KEPT: KEPT})
    received = rollout.steps[0].response["choices"][0]["message"]
    assert text_and_arguments(received, received) == (KEPT, {"text": KEPT})


async def test_a_metric_that_is_not_finite_is_left_out_with_a_note(admin, capsys):
    result = '{"reward": 1, "metrics": {"a": NaN, "b": -Infinity, "c": null, "d": 1e999, "kept": 2}}'
    job = await Driver.start(admin, verifier=VERIFIER)
    await job.finish(await job.next(), result)
    verifier = await job.next()
    assert (await job.post(verifier, "result", result.encode()))[0] == 204
    await job.finish(verifier)

    [rollout] = await job.rollouts()
    attempts = await admin.list_attempts(rollout.id)
    assert (rollout.state, rollout.reward, rollout.metrics) == ("succeeded", 1, {"kept": 2})
    notes = [f"metric '{name}' was left out: it is NaN, infinite or null" for name in "abcd"]
    assert [attempt.notes for attempt in attempts] == [notes, notes]
    say_rollout(rollout, attempts)
    assert notes[0] in capsys.readouterr().out


def test_a_python_agent_may_give_half_a_pair_and_a_metric_that_is_nan(capsys):
    def agent(attempt):
        attempt.record(Event(name=CUT, data=[CUT, Event(name=CUT)]))
        attempt.metrics["mean"] = float("nan")
        return Result(reward=1, output=CUT, metrics={"ratio": float("inf"), CUT: 2})

    run_agent(agent, loader=(loader := DevTaskLoader([{}])))
    [rollout] = loader.posted_rollouts
    assert (rollout.reward, rollout.output, rollout.metrics) == (1, KEPT, {KEPT: 2})
    assert rollout.steps == [Event(name=KEPT, data=[KEPT, Event(name=KEPT).model_dump()])]
    assert "metric 'mean' was left out" in capsys.readouterr().err


async def test_a_reply_that_is_nested_too_deep_fails_only_its_own_call(admin, model):
    job, lease, _ = await start(admin, model)
    for levels in (100, 200, 300):
        answer_with(model, vllm_reply() | {"extra": nested(levels)})
        status, body = await ask(job, lease, "chat/completions", {"messages": HELLO})
        assert status == 502
        assert "limit of 100 levels" in body["error"]["message"]
    answer_with(model, vllm_reply() | {"extra": nested(99)})
    await ask(job, lease, "chat/completions", {"messages": HELLO})
    [rollout] = await job.rollouts()
    assert [step.response.get("extra") for step in rollout.steps] == [None, None, None, nested(99)]


@pytest.mark.parametrize("levels", [89, 90, 99, 200])
async def test_deep_tool_arguments_can_be_sent_back(admin, model, levels):
    job, lease, _ = await start(admin, model)
    reply, arguments = vllm_reply(), json.dumps({"a": nested(levels)})
    reply["choices"][0]["message"]["tool_calls"] = [CALL | {"function": {"name": "f", "arguments": arguments}}]
    answer_with(model, reply)
    _, first = await ask(job, lease, "messages", {"messages": HELLO})
    again = {"messages": [*HELLO, {"role": "assistant", "content": first["content"]}, *HELLO]}
    assert (await ask(job, lease, "messages", again))[0] == 200
    assert model.requests[-1]["messages"][1]["tool_calls"][0]["function"]["arguments"] == arguments


def test_a_stored_reply_that_is_too_deep_loses_only_its_depths():
    response = {"id": "kept", "choices": [{"list": nested(240), "object": {"a": nested(240)}}]}
    step = ModelCall(request={}, response={}, trainable=False).model_dump() | {"response": response}
    [stored] = deltas.CompactSteps([deltas.encode([step], b"")[0]], {}).unpack()
    found = stored.expand()
    page = jsontext.loads(jsontext.dumps({"rollouts": [{"steps": [found]}]}))
    text = json.dumps(page["rollouts"][0]["steps"][0]["response"])
    assert ('"id": "kept"' in text, text.count("nested too deep to read")) == (True, 2)


ODD = [None, True, 0, -1.5, 10**30, "", "text", "\0", [], {}, [None], ["a"], [[]], [{}], {"type": "text"}, nested(90)]


def with_odd_part(value, chance):
    """A copy with one part, at any depth, replaced or removed."""
    value = copy.deepcopy(value)
    places = []

    def visit(holder):
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            if isinstance(holder[key], dict | list):
                visit(holder[key])

    visit(value)
    holder, key = chance.choice(places)
    if chance.random() < 0.1:
        del holder[key]
    else:
        holder[key] = chance.choice(ODD)
    return value


def odd_steps(chance):
    call = CALL | {"function": {"name": "f", "arguments": "{}"}}
    calling = {"role": "assistant", "content": "", "reasoning": "hm", "tool_calls": [call]}
    told = {"role": "tool", "tool_call_id": "c", "name": "f", "content": [{"type": "text", "text": "ok"}]}
    request = {"messages": [*HELLO, calling, told], "tools": [{"type": "function"}], "chat_template_kwargs": {}}
    response = {"model": "m", "choices": [{"message": calling}]}
    if chance.random() < 0.6:
        request = with_odd_part(request, chance)
    else:
        response = with_odd_part(response, chance)
    tokens = {"prompt_token_ids": [chance.choice([1, 2**63])], "completion_token_ids": [2], "logprobs": [-1.0]}
    return [
        ModelCall(request=request, response=response, trainable=True, **tokens),
        EnvStep(**{name: chance.choice(ODD) for name in ("observation", "action", "next_observation")}, reward=1),
        Event(name="e", data=chance.choice(ODD)),
    ]


def test_an_odd_step_spoils_only_itself(capsys):
    chance = random.Random(0)
    reply = vllm_reply("the good reply")
    good = ModelCall(request={"messages": [{"role": "user", "content": "other"}]}, response=reply, trainable=False)
    for _ in range(300):
        rollout = rollout_of([], steps=[*odd_steps(chance), good])
        for name in ("jsonl", "sft", "atif"):
            FORMATS[name]([rollout], file := io.BytesIO())
            assert b"the good reply" in file.getvalue()
        for name in ("parquet", "sequences"):
            assert FORMATS[name]([rollout], io.BytesIO()).records == 1
        readings = _readings(rollout, tokens=True)
        transcript = Transcript(rollout=rollout, attempts=[], attempt=1, group=[], **readings)
        assert json.loads(transcript.model_dump_json())["conversations"][-1]["turns"][-1]["step"] == 3
        say_rollout(rollout, [])
        assert "the good reply" in capsys.readouterr().out
        conversations, problems = to_conversations(rollout)
        assert len(conversations) + len(problems) == 2

"""Calls from ids, and the names of adapters, below the pipeline. SGLang's replies are written from its source."""

import asyncio
import base64
import dataclasses
import struct

import pytest
from aiohttp import web

from rollyard.devmodel.engine import Completion, Token
from rollyard.devmodel.serving import serve_in_thread
from rollyard.devmodel.stub import END_OF_TURN, stub_engine
from rollyard.gateway.context_limits import Overflow
from rollyard.gateway.endpoint import ModelFailure
from rollyard.gateway.engines import ENGINES
from rollyard.schemas import experts
from tests.support.upstream import (
    NEUTRAL,
    generate,
    interrupt_when,
    registered,
    sglang_reply,
    until,
    vllm_reply,
)

BASE_AND_LORA = [{"id": "base", "max_model_len": 100}, {"id": "lora", "parent": "base"}]


def int32(*numbers):
    return base64.b64encode(struct.pack(f"<{len(numbers)}i", *numbers)).decode()


async def test_the_development_server_takes_ids_and_stops_where_it_is_told(upstream):
    with serve_in_thread(stub_engine()) as url:
        model, prompt = registered(url), list(b"20 + 30")
        whole = await generate(upstream, model, prompt, NEUTRAL)
        assert (whole.ids, whole.finish) == ([*b"(stub) 20 + 30 = 50\n#### 50", END_OF_TURN], "stop")
        assert (whole.logprobs, whole.problem) == ([-(1 + token_id % 16) / 16 for token_id in whole.ids], None)
        for settings, text, finish in [
            ({"max_tokens": 3}, b"(st", "length"),
            ({"stop": [" +"]}, b"(stub) 20 +", "stop"),
            ({"stop_token_ids": [ord(")")]}, b"(stub)", "stop"),
        ]:
            segment = await generate(upstream, model, prompt, settings)
            assert (bytes(segment.ids), segment.finish, segment.problem) == (text, finish, None)
        assert (await generate(upstream, model, [200] * 130_000)).problem is None
        with pytest.raises(Overflow) as overflow:
            await generate(upstream, model, [1] * 131_072)
        assert (overflow.value.prompt_tokens, overflow.value.context_length) == (131_072, 131_072)


async def test_the_development_server_stops_when_its_caller_leaves(upstream):
    running = []

    async def endless(_, sampling):
        completion = Completion()
        running.append(completion)
        try:
            while True:
                completion.add(Token(len(completion.tokens) % 100, -1.0), sampling, stub_engine().tokenizer, ())
                await asyncio.sleep(0.005)
        finally:
            running.remove(completion)

    with serve_in_thread(dataclasses.replace(stub_engine(), generate=endless)) as url:
        segment = await interrupt_when(lambda: running and len(running[0].tokens) > 20, upstream, registered(url))
        assert (segment.ids[:3], segment.finish, segment.problem) == ([0, 1, 2], "interrupted", None)
        await until(lambda: not running)

        unstreamed = {"prompt": "a", "max_tokens": 10**5}
        call = asyncio.create_task(upstream.complete(registered(url), None, "/completions", unstreamed))
        await until(lambda: running)
        call.cancel()
        await until(lambda: not running)


async def test_a_call_goes_on_from_its_own_ids_and_past_a_dead_endpoint(upstream, model):
    script = list(range(10, 40))
    model.speak(script, seconds_each=0.005)
    model.listed = BASE_AND_LORA[:1]
    for entry in [registered(model.url, "http://127.0.0.1:1"), registered("http://127.0.0.1:1", model.url)]:
        model.streamed.clear()
        first = await interrupt_when(lambda: len(model.streamed) > 5, upstream, entry)
        await until(lambda: not model.streaming)
        rest = await generate(upstream, entry, [1, 2, 3, *first.ids])
        assert (first.ids + rest.ids, first.finish, rest.finish) == (script, "interrupted", "stop")
        assert [request["max_tokens"] for request in model.requests[-2:]] == [97, 97 - len(first.ids)]


@pytest.mark.parametrize(
    ("settings", "ids", "finish"), [({"stop_token_ids": [8]}, [7, 8], "stop"), ({"stop": ["?"]}, [7], "interrupted")]
)
async def test_an_interrupt_just_before_the_finish_does_not_run_past_a_stop(upstream, model, settings, ids, finish):
    read = asyncio.Event()

    async def sample(_):
        yield 7
        yield 8
        await asyncio.sleep(0.1)
        read.set()
        await asyncio.Event().wait()

    model.sample = sample
    segment = await interrupt_when(read.is_set, upstream, registered(model.url), sampling=settings)
    assert (segment.ids, len(segment.logprobs), segment.finish) == (ids, len(ids), finish)


async def test_sglang_is_aborted_by_id_and_hands_over_what_it_has(upstream, model):
    aborted = asyncio.Event()
    spans = [{"version": "3", "start": 0, "end": 1}, {"version": "4", "start": 1, "end": 2}]

    async def answer(request):
        if "input_ids" not in request:
            assert request == {"rid": model.requests[0]["rid"]}
            aborted.set()
            return web.Response()
        await aborted.wait()
        return sglang_reply([7, 8], "abort", weight_versions=spans, routed_experts=int32(1, 2, 3, 4, 5, 300))

    model.answer, model.listed = answer, BASE_AND_LORA
    entry = registered(model.url, engine="sglang", adapter="lora")
    settings = {"top_k": 0, "seed": 5, "user": "me"}
    segment = await interrupt_when(lambda: model.requests, upstream, entry, sampling=settings, experts_from=1)
    assert segment[:4] == ([7, 8], [-0.5, -0.5], "interrupted", None)
    assert [(span.version, span.end) for span in segment.versions] == [(3, 1), (4, 2)]
    assert segment.routed_experts == experts.from_bytes(struct.pack("<6H", 1, 2, 3, 4, 5, 300), 2, 1, (3, 1, 2))
    asked = model.requests[0]
    assert (asked["lora_path"], asked["routed_experts_start_len"]) == ("lora", 1)
    assert asked["sampling_params"] == {"top_k": -1, "sampling_seed": 5, "max_new_tokens": None, "stop_token_ids": []}


async def test_an_engine_that_ignores_an_abort_is_left(upstream, model):
    model.hold()
    segment = await interrupt_when(lambda: model.requests, upstream, registered(model.url, engine="sglang"))
    assert segment[:4] == ([], [], "interrupted", None)


@pytest.mark.parametrize(
    ("meta", "problem"),
    [
        ({"prompt_tokens": 2}, "disagree with the usage"),
        ({"output_token_logprobs": []}, "came with 0 logprobs"),
        ({"output_token_logprobs": [[None, 7, None]]}, "a logprob is null"),
        ({"routed_experts": int32(1, 2, 3, 4)}, "routed experts cannot be read"),
        ({"routed_experts": int32(1, 2, -1)}, "routed experts cannot be read"),
    ],
)
async def test_a_doubtful_segment_says_why(upstream, model, meta, problem):
    async def answer(_):
        return sglang_reply([7], "stop", weight_versions=[{"version": "default", "start": 0, "end": 1}], **meta)

    model.answer = answer
    segment = await generate(upstream, registered(model.url, engine="sglang"), experts_from=0)
    assert (segment.ids, len(segment.logprobs), segment.versions) == ([7], 1, [])
    assert problem in segment.problem


@pytest.mark.parametrize(
    ("fields", "sent", "answering"),
    [
        ({"adapter": "lora"}, "lora", "base:lora"),
        ({"served_name": "lora"}, "lora", "base:lora"),
        ({"served_name": "base"}, "base", "base"),
        ({"engine": "sglang", "adapter": "lora"}, "base:lora", "base:lora"),
        ({"engine": "sglang", "served_name": "lora"}, "base:lora", "base:lora"),
        ({"engine": "sglang", "served_name": "base:lora"}, "base:lora", "base:lora"),
    ],
)
async def test_each_engine_gets_its_own_name_for_an_adapter(upstream, model, fields, sent, answering):
    model.listed, entry = BASE_AND_LORA, registered(model.url, **fields)
    endpoint, _ = await upstream.complete(entry, None, "/chat/completions", {})
    assert (model.requests[-1]["model"], endpoint.answering_name(entry)) == (sent, answering)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "set its served name"),
        ({"engine": "sglang", "served_name": "lora-not-yet-loaded"}, "give a LoRA's name as its adapter"),
        ({"engine": "llamacpp", "adapter": "lora"}, "`adapter` does not work"),
        ({"engine": "openai", "routed_experts": True}, "`routedExperts` does not work"),
    ],
)
async def test_what_might_sample_the_wrong_weights_is_refused(upstream, model, fields, words):
    model.listed, entry = BASE_AND_LORA, registered(model.url, **fields)
    with pytest.raises(ModelFailure, match=words):
        await upstream.check(entry)
    with pytest.raises(ModelFailure, match=words):
        await upstream.complete(entry, None, "/chat/completions", {})
    assert not model.requests


async def test_sglangs_chat_replies():
    sglang = ENGINES["sglang"]
    spans = [{"version": "9", "start": 0, "end": 2}]
    reply = vllm_reply() | {"metadata": {"weight_versions": spans}, "sglext": {"routed_experts": int32(1, 2, 3, 4)}}
    reply["choices"][0]["finish_reason"] = "server_interrupted"
    [tokens] = await sglang.extract({}, reply, None)
    assert (tokens.problem, tokens.versions[0].version) == ("the engine aborted it", 9)
    assert (tokens.routed_experts, reply["sglext"]) == (experts.from_bytes(bytes([1, 2, 3, 4]), 1, 0, (4, 1, 1)), {})
    assert sglang.is_policys_mistake(500, {"object": "error", "type": "malformed_tool_call"})
    assert not sglang.is_policys_mistake(500, {"object": "error", "type": "InternalServerError"})


def test_experts_are_cut_and_joined_by_position():
    def rows(start, *numbers):
        return experts.from_bytes(struct.pack(f"<{len(numbers)}H", *numbers), 2, start, (len(numbers) // 2, 2, 1))

    early, late = rows(5, 1, 2, 3, 4), rows(6, 9, 9, 500, 6)
    assert (early.dtype, late.dtype) == ("uint8", "uint16")
    assert [experts.since(early, position) for position in (0, 6, 99)] == [early, rows(6, 3, 4), rows(7)]
    assert experts.joined([early, late]) == rows(5, 1, 2, 3, 4, 500, 6)
    assert experts.joined([early, rows(8, 1, 1)]) == early

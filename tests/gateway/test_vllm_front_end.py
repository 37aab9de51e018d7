"""vLLM's real HTTP front end, vllm-rs, before a stand-in for its engine core. No model runs."""

import asyncio
import base64
import json
import sys
import uuid
from pathlib import Path

import anthropic
import pytest

from rollyard import Model, to_sequences
from rollyard.common.ids import TokenIds
from rollyard.gateway.context_limits import Overflow
from rollyard.gateway.engines import ENGINES
from tests.support.jobs import Driver
from tests.support.servers import free_port, serving
from tests.support.upstream import HELLO, NEUTRAL, generate, interrupt_when, messages_sdk, sdk, until

pytestmark = pytest.mark.heavy
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROGRAM = Path(sys.prefix) / "vllm-rs"
END_OF_TURN = 2
LONG = " ".join(map(str, range(100)))
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}


@pytest.fixture(scope="module")
def stand_in():
    if not PROGRAM.exists():
        pytest.skip("needs vLLM's front end: make .venv/heavy")
    return pytest.importorskip("tests.support.vllm_core")


@pytest.fixture(scope="module")
def tokenizer(stand_in):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(NAME)


@pytest.fixture(scope="module")
def front_end(stand_in, tokenizer, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("vllm"), free_port()
    tokenizer.save_pretrained(folder)
    pytest.importorskip("transformers").AutoConfig.from_pretrained(NAME).save_pretrained(folder)
    # As Qwen's has. A setting that is not sent comes from here.
    defaults = {"eos_token_id": END_OF_TURN, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    no_core = ["--data-parallel-size-local", "0", "--handshake-host", "127.0.0.1", "--handshake-port", str(port)]
    names = ["--served-model-name", "base", "--enable-lora", "--lora-modules", f"lora={folder}"]
    core = stand_in.EngineCore(port)
    try:
        with serving([PROGRAM, "serve", folder, *names, *no_core, "--enable-scale-out"], folder, OFFLINE) as core.url:
            yield core
    finally:
        core.close()


@pytest.fixture
def core(front_end, tokenizer):
    front_end.script = [*tokenizer.encode("Paris \U0001f99c is the capital."), END_OF_TURN]
    front_end.step_seconds, front_end.version, front_end.reports_experts = 0, "default", False
    front_end.requests.clear()
    return front_end


def registered(core, **fields):
    return Model(**{"name": "vllm", "endpoints": [core.url], "served_name": "base"} | fields)


def cut_offs(request):
    """What the core was told. A setting that is left out is off."""
    off = {"top_k": 0, "top_p": 1, "repetition_penalty": 1}
    return [pytest.approx(request.sampling.get(name, value)) for name, value in off.items()]


async def test_it_renders_and_reports_ids_versions_and_experts(upstream, core, stand_in, tokenizer):
    core.version, core.reports_experts = "7", True
    vllm, request = ENGINES["vllm"], {"messages": HELLO, "n": 2} | NEUTRAL
    prepared = vllm.prepare(request, chat=True, experts_from=5)
    _, (answer, _) = await upstream.complete(registered(core, adapter="lora"), None, "/chat/completions", prepared)
    reply = json.loads(answer.content)
    assert answer.status == 200, reply
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    first, second = await vllm.extract(request, reply, None)
    assert first == second
    assert first[:4] == (TokenIds.of(prompt), core.script, list(map(stand_in.logprob, core.script)), None)
    assert [(span.version, span.end) for span in first.versions] == [(7, len(core.script))]
    assert first.routed_experts.start == 5
    routed = b"".join(map(stand_in.experts, (prompt + core.script)[5:-1]))
    assert base64.b64decode(first.routed_experts.data) == routed
    assert not {"routed_experts", "weight_versions", "token_ids"} & set(reply["choices"][0])
    assert (core.requests[0].adapter, cut_offs(core.requests[0])) == ("lora", [0, 1, 1])

    await upstream.complete(registered(core), None, "/chat/completions", {"messages": HELLO})
    assert (core.requests[-1].adapter, cut_offs(core.requests[-1])) == (None, [20, 0.8, 1.05])


@pytest.mark.parametrize("experts_from", [None, 0])
async def test_it_takes_ids(upstream, core, stand_in, tokenizer, experts_from):
    async def sample(settings, prompt=(11, 12, 13)):
        return await generate(upstream, registered(core, adapter="lora"), prompt, NEUTRAL | settings, experts_from)

    whole = await sample({"seed": 3, "user": "me"})
    assert whole[:5] == (core.script, list(map(stand_in.logprob, core.script)), "stop", None, [])
    [asked] = core.requests
    assert (asked.prompt, asked.adapter, cut_offs(asked)) == ([11, 12, 13], "lora", [0, 1, 1])
    assert (asked.sampling["seed"], asked.sampling["max_tokens"]) == (3, 8192 - 3)
    for settings, text, finish in [
        ({"max_tokens": 1}, "Paris", "length"),
        ({"stop": [" is"]}, "Paris \U0001f99c is", "stop"),
        ({"stop_token_ids": tokenizer.encode(" the")}, "Paris \U0001f99c is the", "stop"),
    ]:
        segment = await sample(settings)
        assert (tokenizer.decode(segment.ids), segment.finish, segment.problem) == (text, finish, None)
    with pytest.raises(Overflow) as overflow:
        await sample({}, [11] * 9000)
    assert (overflow.value.prompt_tokens, overflow.value.context_length) == (9000, 8192)


@pytest.mark.parametrize("experts_from", [None, 1])
async def test_an_interrupt_stops_the_core_and_keeps_what_it_sampled(upstream, core, stand_in, tokenizer, experts_from):
    core.script, core.step_seconds, core.reports_experts = [*tokenizer.encode(LONG), END_OF_TURN], 0.01, True
    model, prompt = registered(core), [11, 12, 13]

    def well_begun():
        return core.requests and len(core.requests[0].said) > 40

    first = await interrupt_when(well_begun, upstream, model, prompt=prompt, experts_from=experts_from)
    assert (first.finish, first.problem) == ("interrupted", None)
    await until(lambda: not core.running)
    assert 16 < len(first.ids) <= len(core.requests[0].said) < len(core.script)
    if experts_from:
        routed = b"".join(map(stand_in.experts, (prompt + first.ids)[1:-1]))
        assert (first.routed_experts.start, base64.b64decode(first.routed_experts.data)) == (1, routed)

    core.step_seconds, core.version = 0, "8"
    rest = await generate(upstream, model, prompt + first.ids, experts_from=experts_from)
    assert first.ids + rest.ids == core.script
    assert first.logprobs + rest.logprobs == list(map(stand_in.logprob, core.script))
    assert [(span.version, span.end) for span in rest.versions] == [(8, len(rest.ids))]


async def start_job(admin, core, **fields):
    """A job on a model of its own, so that its policy version is 0. Gives the name, the job and an attempt's chat."""
    name = f"vllm-{uuid.uuid4().hex[:8]}"
    await admin.add_model(registered(core, name=name, adapter="lora", **fields))
    job = await Driver.start(admin, model={"name": name})
    return name, job, sdk(job.runner.url, await job.next()).chat.completions


@pytest.mark.parametrize("rendered_by", ["engine", "gateway"])
async def test_a_conversation_through_the_gateway_is_one_sequence(admin, core, stand_in, rendered_by):
    core.reports_experts = True
    tokenizer = NAME if rendered_by == "gateway" else None
    _, job, chat = await start_job(admin, core, tokenizer=tokenizer, routed_experts=True)
    messages = list(HELLO)
    for _ in range(3):
        reply = await chat.create(model="any", messages=messages)
        assert reply.choices[0].message.content == "Paris \U0001f99c is the capital."
        messages += [{"role": "assistant", "content": reply.choices[0].message.content}, *HELLO]

    [rollout] = await job.rollouts()
    assert [step.prompt_token_ids for step in rollout.steps] == [request.prompt for request in core.requests]
    assert {(step.model, step.logprobs_kind) for step in rollout.steps} == {("base:lora", "raw")}
    assert [(request.adapter, cut_offs(request)) for request in core.requests] == [("lora", [0, 1, 1])] * 3
    [sequence] = to_sequences(rollout)
    assert sequence.token_ids == core.requests[-1].prompt + core.script
    assert base64.b64decode(sequence.routed_experts.data) == b"".join(map(stand_in.experts, sequence.token_ids[:-1]))
    assert sum(step.routed_experts.shape[0] for step in rollout.steps) == len(sequence.token_ids) - 1


@pytest.mark.parametrize("routed_experts", [False, True])
async def test_a_weight_update_interrupts_a_call_through_the_gateway(admin, core, stand_in, tokenizer, routed_experts):
    core.script, core.step_seconds = [*tokenizer.encode(LONG), END_OF_TURN], 0.03
    core.reports_experts = routed_experts
    name, job, chat = await start_job(admin, core, tokenizer=NAME, routed_experts=routed_experts)
    call = asyncio.create_task(chat.create(model="any", messages=HELLO))
    await until(lambda: call.done() or (core.requests and len(core.requests[0].said) > 20))
    async with admin.updating_weights(name, version=1, interrupt=True):
        await until(lambda: not core.running)
        assert len(core.requests[0].said) < len(core.script)
        core.step_seconds = 0
    assert (await call).choices[0].message.content == LONG

    [sequence] = to_sequences((await job.rollouts())[0])
    assert sequence.token_ids == core.requests[0].prompt + core.script
    spans = [(span.version, span.start) for span in sequence.policy_versions]
    assert spans == [(version, len(request.prompt)) for version, request in enumerate(core.requests)]
    assert len(spans) == 2
    if routed_experts:
        routed = b"".join(map(stand_in.experts, sequence.token_ids[:-1]))
        assert base64.b64decode(sequence.routed_experts.data) == routed


@pytest.mark.parametrize("rendered_by", ["engine", "gateway"])
async def test_its_context_is_counted_filled_and_overflowed(admin, core, rendered_by):
    name = f"vllm-{uuid.uuid4().hex[:8]}"
    await admin.add_model(registered(core, name=name, tokenizer=NAME if rendered_by == "gateway" else None))
    job = await Driver.start(admin, model={"name": name})
    messages = messages_sdk(job, await job.next())
    nearly_full, too_long = ([{"role": "user", "content": "a " * words}] for words in (8158, 9000))

    assert (await messages.count_tokens(model="any", messages=nearly_full)).input_tokens == 8189
    assert (await messages.create(model="any", messages=nearly_full, max_tokens=32_000)).stop_reason == "max_tokens"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 9031 tokens > 8192 maximum"):
        await messages.create(model="any", messages=too_long, max_tokens=32_000)

    [asked], (step, _) = core.requests, (await job.rollouts())[0].steps
    assert (len(asked.prompt), asked.sampling["max_tokens"], step.sampling["max_tokens"]) == (8189, 3, 3)
    assert (step.trainable, step.truncated) == (True, True)

"""The gateway before real model servers. A fresh forward pass in transformers judges what it records."""

import asyncio
import json
import os
import subprocess
import sys
import time
import urllib.request
from types import SimpleNamespace

import anthropic
import pytest

from rollyard import Model, TokenSequence, to_sequences
from tests.support.jobs import Driver
from tests.support.servers import serving
from tests.support.upstream import NEUTRAL, generate, interrupt_when, messages_sdk, sdk, until

pytestmark = pytest.mark.heavy
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLLYARD = [sys.executable, "-m", "rollyard"]
QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
SHORT = {"model": "any", "max_tokens": 24, "temperature": 0}
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "A city's weather", "parameters": CITY}}]

# The model's own template knows no tools.
TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>system\nAnswer with a <tool_call> to one of: ' ~ tools | tojson ~ '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
{{- '<|im_start|>' ~ message.role ~ '\n' ~ (message.content or '') }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>\n{"name": "' ~ call.function.name ~ '", "arguments": ' ~ call.function.arguments | tojson }}
{{- '}\n</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

AGENT = """
import openai

chat, messages = openai.OpenAI().chat.completions, []
for text in ["What is the capital of France? Answer in one word.", "And of Italy?", "Is Rome big? Say yes or no."]:
    messages.append({"role": "user", "content": text})
    reply = chat.create(model="any", messages=messages, max_tokens=24, temperature=0.5, seed=1)
    messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    if len(messages) == 2:
        chat.create(model="any", messages=[{"role": "user", "content": "Name a caf\\u00e9."}], max_tokens=8)
"""


@pytest.fixture(scope="module")
def worst_error():
    """The largest gap between a recorded logprob and a fresh one, over the tokens whose mask is 1."""
    torch = pytest.importorskip("torch", reason="needs the model extra")
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()

    def errors(sequence):
        ids = sequence.token_ids
        with torch.no_grad():
            fresh = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        return [abs(fresh[i - 1, ids[i]].item() - p) for i, p in enumerate(sequence.logprobs) if sequence.loss_mask[i]]

    return lambda sequences: max(error for sequence in sequences for error in errors(sequence))


def run_and_export(folder, spec, agent, *options):
    """The export's summary, and its sequences."""

    def rollyard(*words):
        command = [*ROLLYARD, *words, "--data-dir", "data", "--json"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    job = {"apiVersion": "rollyard.dev/v1alpha1", "kind": "RolloutJob", "metadata": {"name": "j"}, "spec": spec}
    (folder / "job.yaml").write_text(json.dumps(job))
    (folder / "agent.py").write_text(agent)
    rollyard("run", "job.yaml", *options)
    summary = rollyard("export", "j", "--format", "sequences", "--out", "out.jsonl")
    return summary, [
        TokenSequence.model_validate_json(line) for line in (folder / "out.jsonl").read_bytes().splitlines()
    ]


def test_one_forward_pass_reproduces_an_exported_rollout(worst_error, tmp_path):
    spec = {"config": {"command": ["python", "agent.py"]}, "tasks": {"inline": [{}]}, "model": {"name": "policy"}}
    with serving([*ROLLYARD, "model", "serve", NAME], tmp_path) as url:
        summary, sequences = run_and_export(tmp_path, spec, AGENT, "--model-url", url)
    assert [len(sequence.policy_versions) for sequence in sequences] == [3, 1]
    assert (summary["records"], summary["break_rate"], summary["calls_left_out"]) == (2, 1 / 3, 0)
    assert worst_error(sequences) < 1e-3


@pytest.fixture(scope="module")
def llama_command():
    program, gguf = os.environ.get("ROLLYARD_TEST_LLAMA_SERVER"), os.environ.get("ROLLYARD_TEST_GGUF")
    if not (program and gguf):
        pytest.skip("needs $ROLLYARD_TEST_LLAMA_SERVER and $ROLLYARD_TEST_GGUF: see .ci/run")
    return [program, "--model", gguf]


@pytest.fixture(scope="module")
def llama_url(llama_command, tmp_path_factory):
    template = ["--jinja", "--chat-template", TEMPLATE]
    float32 = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    small = ["--ctx-size", "2048", "--parallel", "2", "--threads", "1"]
    with serving([*llama_command, *template, *float32, *small], tmp_path_factory.mktemp("llama")) as url:
        yield url


@pytest.fixture
async def llama(admin, llama_url):
    """An attempt's SDK client, and a function that reads its rollout."""
    await admin.add_model(Model(name="llama", endpoints=[llama_url], engine="llamacpp"))
    job = await Driver.start(admin, model={"name": "llama"})

    async def read():
        return (await job.rollouts())[0]

    async with sdk(job.runner.url, await job.next()) as client:
        yield client, read


def reasons(rollout):
    return [step.untrainable_reason for step in rollout.steps]


async def test_llama_chat_merges_whether_streamed_or_not(llama, worst_error):
    client, read = llama
    [choice] = (await client.chat.completions.create(messages=QUESTION, **SHORT)).choices
    assert "Paris" in choice.message.content
    assert choice.logprobs is None
    more = [*QUESTION, choice.message.to_dict(), {"role": "user", "content": "And of Italy?"}]
    stream = await client.chat.completions.create(messages=more, stream=True, **SHORT)
    streamed = "".join([part.delta.content or "" async for chunk in stream for part in chunk.choices])
    assert streamed == (await client.chat.completions.create(messages=more, **SHORT)).choices[0].message.content

    rollout = await read()
    assert reasons(rollout) == [None] * 3
    assert rollout.steps[1].completion_token_ids == rollout.steps[2].completion_token_ids
    assert [len(sequence.policy_versions) for sequence in to_sequences(rollout)] == [2, 1]
    assert worst_error(to_sequences(rollout)) < 1e-3


async def test_llama_streams_a_tool_call_and_takes_its_result(llama, worst_error):
    client, read = llama

    def exchange(call_id, arguments):
        call = {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
        return [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": "sun"},
        ]

    # So small a model calls a tool only after an example.
    rome, paris = ({"role": "user", "content": f"Get the weather in {city}."} for city in ["Rome", "Paris"])
    messages = [rome, *exchange("example", '{"city": "Rome"}'), paris]
    forced = SHORT | {"tools": TOOLS, "tool_choice": "required", "max_tokens": 96}
    async with client.chat.completions.stream(messages=messages, **forced) as stream:
        message = (await stream.get_final_completion()).choices[0].message
    [call] = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Paris"})
    messages += exchange(call.id, call.function.arguments)
    await client.chat.completions.create(messages=messages, tools=TOOLS, **SHORT)

    rollout = await read()
    assert reasons(rollout) == [None] * 2
    [sequence] = to_sequences(rollout)
    assert worst_error([sequence]) < 1e-3


async def test_llama_completes_text_and_token_ids(llama, worst_error):
    client, read = llama
    reply = await client.completions.create(prompt="The capital of France is", **SHORT | {"max_tokens": 6})
    assert "Paris" in reply.choices[0].text
    [first] = (await read()).steps
    await client.completions.create(prompt=first.prompt_token_ids + first.completion_token_ids, **SHORT)

    rollout = await read()
    assert reasons(rollout) == [None] * 2
    [sequence] = to_sequences(rollout)
    assert worst_error([sequence]) < 1e-3


async def test_llama_replies_that_lack_tokens_reach_the_agent_but_not_a_sequence(llama):
    client, read = llama
    chat, parrot = client.chat.completions, "a \U0001f99c b"
    reply = await chat.create(messages=QUESTION, extra_body={"grammar": f'root ::= "{parrot}"'}, **SHORT)
    assert reply.choices[0].message.content == parrot
    reply = await chat.create(messages=QUESTION, extra_body={"grammar": 'root ::= "one two"'}, stop=" two", **SHORT)
    assert reply.choices[0].message.content == "one"

    rollout = await read()
    assert [step.trainable for step in rollout.steps] == [False, False]
    assert all(reasons(rollout))
    assert to_sequences(rollout) == []


async def test_llama_counts_one_of_two_choices_so_neither_can_be_checked(llama):
    client, read = llama
    reply = await client.chat.completions.create(messages=QUESTION, n=2, seed=1, **SHORT | {"temperature": 1})
    assert len(reply.choices) == 2
    assert [(step.choice, step.trainable) for step in (await read()).steps] == [(0, False), (1, False)]


@pytest.fixture(scope="module")
def tokenizer():
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(NAME)


def as_sequence(prompt, *segments):
    ids = [token_id for segment in segments for token_id in segment.ids]
    logprobs = [logprob for segment in segments for logprob in segment.logprobs]
    mask = [0] * len(prompt) + [1] * len(ids)
    return SimpleNamespace(token_ids=prompt + ids, logprobs=[0] * len(prompt) + logprobs, loss_mask=mask)


def llama_get(url, route):
    with urllib.request.urlopen(url.removesuffix("/v1") + route) as reply:
        return json.load(reply)


def llama_progress(url):
    """How many tokens each running request has sampled."""
    return [slot["next_token"][0]["n_decoded"] for slot in llama_get(url, "/slots") if slot["is_processing"]]


async def test_llama_from_ids_loses_no_token(upstream, llama_url, tokenizer, worst_error):
    model = Model(name="llama", endpoints=[llama_url], engine="llamacpp")
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    parrot = "a \U0001f99c b"
    for text, settings, sampled, finish in [
        (parrot, {"logit_bias": {"0": False}}, f"{parrot}<|im_end|>", "stop"),
        ("Paris is the capital", {"stop": ["is the"]}, "Paris is the", "stop"),
        ("Paris is the capital", {"stop_token_ids": tokenizer.encode(" is")}, "Paris is", "stop"),
        ("Paris is the capital", {"max_tokens": 1}, "Paris", "length"),
    ]:
        settings |= {"temperature": 0, "grammar": f'root ::= "{text}"'}
        segment = await generate(upstream, model, prompt, NEUTRAL | settings)
        assert (tokenizer.decode(segment.ids), segment.finish, segment.problem) == (sampled, finish, None)
        assert worst_error([as_sequence(prompt, segment)]) < 1e-3
    used = max(llama_get(llama_url, "/slots"), key=lambda slot: slot.get("id_task", -1))["params"]
    assert [used[name] for name in ("top_k", "top_p", "min_p", "repeat_penalty", "typical_p")] == [0, 1, 0, 1, 1]


async def test_llama_stops_at_an_interrupt_and_goes_on(upstream, llama_url, tokenizer, worst_error):
    model = Model(name="llama", endpoints=[llama_url], engine="llamacpp")
    prompt, endless = tokenizer.encode("Once upon a time"), NEUTRAL | {"seed": 1, "ignore_eos": True}

    def well_begun():
        return sum(llama_progress(llama_url)) > 10

    first = await interrupt_when(well_begun, upstream, model, prompt=prompt, sampling=endless)
    interrupted_at = time.monotonic()
    await until(lambda: not llama_progress(llama_url))
    assert time.monotonic() - interrupted_at < 3
    assert (first.finish, first.problem, len(first.ids) > 5) == ("interrupted", None, True)
    rest = await generate(upstream, model, prompt + first.ids, endless | {"max_tokens": 5})
    assert (len(rest.ids), rest.finish, rest.problem) == (5, "length", None)
    assert worst_error([as_sequence(prompt, first, rest)]) < 1e-3


CHATTER = """
import rollyard

async def agent(attempt):
    messages = []
    for text in [attempt.input["text"], "Go on.", "And then?"]:
        messages.append({"role": "user", "content": text})
        reply = await attempt.async_openai.chat.completions.create(model="any", messages=messages, max_tokens=16)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content.strip()})

rollyard.run_agent(agent)
"""


@pytest.mark.long
@pytest.mark.timeout(900)
def test_64_sampled_rollouts_that_only_append_have_no_break(worst_error, tmp_path):
    texts = ["Say hi.", "Write a line of Python.", "Name a caf\u00e9 in \u6771\u4eac.", "What is 17 * 23?"]
    spec = {"config": {"command": ["python", "agent.py"]}, "tasks": {"inline": [{"text": text} for text in texts]}}
    spec |= {"model": {"name": "policy", "sampling": {"seed": 7}}, "isolation": "Session"}
    spec |= {"samplesPerTask": 16, "parallelism": 32}
    with serving([*ROLLYARD, "model", "serve", NAME], tmp_path) as url:
        summary, sequences = run_and_export(tmp_path, spec, CHATTER, "--model-url", url, "--tokenizer", NAME)
    assert (summary["records"], summary["calls"], summary["breaks"], summary["calls_left_out"]) == (64, 192, 0, 0)
    assert len({tuple(sequence.token_ids) for sequence in sequences}) == 64
    assert worst_error(sequences) < 1e-3


async def test_llama_from_ids_through_the_gateway_with_a_weight_update(admin, llama_url, worst_error):
    await admin.add_model(Model(name="llama-ids", endpoints=[llama_url], engine="llamacpp", tokenizer=NAME))
    job = await Driver.start(admin, model={"name": "llama-ids"})
    chat = sdk(job.runner.url, await job.next()).chat.completions
    story = [{"role": "user", "content": "Tell a long story about a dog."}]
    call = asyncio.create_task(chat.create(model="any", messages=story, max_tokens=48, temperature=0))
    await until(lambda: call.done() or sum(llama_progress(llama_url)) > 5)
    async with admin.updating_weights("llama-ids", version=1, interrupt=True):
        await until(lambda: not llama_progress(llama_url))
    told = {"role": "assistant", "content": (await call).choices[0].message.content}
    await chat.create(model="any", messages=[*story, told, *QUESTION], max_tokens=8, seed=1)

    [rollout] = await job.rollouts()
    assert reasons(rollout) == [None] * 2
    [sequence] = to_sequences(rollout)
    assert [span.version for span in sequence.policy_versions] == [0, 1, 1]
    assert worst_error([sequence]) < 1e-3


@pytest.fixture(scope="module")
def shifting_llama_url(llama_command, tmp_path_factory):
    """At the end of its 256 tokens, it drops earlier ones and goes on."""
    small = ["--jinja", "--ctx-size", "256", "--parallel", "1", "--threads", "1", "--context-shift"]
    with serving([*llama_command, *small], tmp_path_factory.mktemp("llama")) as url:
        yield url


@pytest.mark.parametrize("rendered_by", ["engine", "gateway"])
async def test_llamas_context_is_counted_filled_and_overflowed(admin, shifting_llama_url, rendered_by):
    name, tokenizer = f"llama-{rendered_by}", NAME if rendered_by == "gateway" else None
    await admin.add_model(Model(name=name, endpoints=[shifting_llama_url], engine="llamacpp", tokenizer=tokenizer))
    job = await Driver.start(admin, model={"name": name, "sampling": {"ignore_eos": True, "temperature": 0}})
    messages = messages_sdk(job, await job.next())
    nearly_full, too_long = ([{"role": "user", "content": "a " * words}] for words in (220, 300))

    assert (await messages.count_tokens(model="any", messages=nearly_full)).input_tokens == 251
    assert (await messages.create(model="any", messages=nearly_full, max_tokens=8)).stop_reason == "max_tokens"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 331 tokens > 256 maximum"):
        await messages.create(model="any", messages=too_long, max_tokens=32_000)

    step, _ = (await job.rollouts())[0].steps
    assert (len(step.prompt_token_ids), step.truncated) == (251, True)
    if rendered_by == "gateway":
        assert (len(step.completion_token_ids), step.sampling["max_tokens"], step.trainable) == (5, 5, True)
    else:
        assert "--context-shift" in step.untrainable_reason

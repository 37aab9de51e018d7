import asyncio
import os
import subprocess
import sys

import openai
import pytest

from rollyard import Model, serve_model
from rollyard.devmodel.engine import Sampling
from rollyard.devmodel.serving import serve_in_thread
from rollyard.gateway.upstream import Upstream
from rollyard.schemas.errors import RollyardError
from tests.support import upstream as calls

pytestmark = pytest.mark.heavy
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHY = "needs the model extra"
TOOLS = [{"type": "function", "function": {"name": "calculator"}}]


def engine_of(model, tokenizer):
    return pytest.importorskip("rollyard.devmodel.huggingface", reason=WHY).transformers_engine(NAME, model, tokenizer)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch", reason=WHY)


@pytest.fixture(scope="module")
def transformers(torch):
    return pytest.importorskip("transformers", reason=WHY)


@pytest.fixture(scope="module")
def tokenizer(transformers):
    return transformers.AutoTokenizer.from_pretrained(NAME)


@pytest.fixture
def tiny(torch, transformers, tokenizer):
    """Random weights, left in training mode. Its positions are absolute, so that a wrong one shows."""
    torch.manual_seed(0)
    shape = {"n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5, "bos_token_id": 1, "eos_token_id": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(tokenizer), **shape))


def fresh_logprobs(torch, model, ids):
    """Element i is the logprob of ids[i + 1]."""
    with torch.no_grad():
        logprobs = model.eval()(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    return logprobs[range(len(ids) - 1), ids[1:]].tolist()


@pytest.mark.long
async def test_one_forward_pass_reproduces_the_logprobs_of_batched_conversations(torch, transformers, tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    batch_sizes = []
    model.register_forward_pre_hook(lambda _, __, given: batch_sizes.append(len(given["input_ids"])), with_kwargs=True)
    options = {"max_tokens": 24, "temperature": 0.5, "logprobs": True, "extra_body": {"return_token_ids": True}}

    async def converse(client, question):
        messages, replies = [], []
        for text in [question, "Are you sure? Say yes or no."]:
            messages.append({"role": "user", "content": text})
            replies.append(await client.chat.completions.create(model=NAME, messages=messages, seed=1, **options))
            messages.append({"role": "assistant", "content": replies[-1].choices[0].message.content})
        return replies

    questions = ["What is 2 + 3?", "Hi", "What is the capital of France? Answer in one word.", "Name a café. 🙂 " * 5]
    with serve_in_thread(engine_of(model, tokenizer)) as url:
        async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
            conversations = await asyncio.gather(*(converse(client, question) for question in questions))
    assert max(batch_sizes) > 1
    model._forward_pre_hooks.clear()

    endings = set()
    for replies in conversations:
        sequence = replies[-1].prompt_token_ids + replies[-1].choices[0].token_ids
        fresh = fresh_logprobs(torch, model, sequence)
        for reply in replies:
            [choice] = reply.choices
            start, end = len(reply.prompt_token_ids), reply.usage.total_tokens
            assert sequence[:end] == reply.prompt_token_ids + choice.token_ids
            recorded = [entry.logprob for entry in choice.logprobs.content]
            assert recorded == pytest.approx(fresh[start - 1 : end - 1], abs=1e-3)
            endings.add((choice.finish_reason, choice.token_ids[-1] == tokenizer.eos_token_id))
    assert endings == {("stop", True), ("length", False)}


async def test_a_long_reply_lets_others_in_and_stays_exact(torch, tiny, tokenizer):
    generate = engine_of(tiny, tokenizer).generate
    started = asyncio.Event()
    loop = asyncio.get_running_loop()
    tiny.register_forward_hook(lambda *_: loop.call_soon_threadsafe(started.set) and None)
    long = asyncio.create_task(generate([5, 6], Sampling(300, seed=1)))
    await started.wait()
    prompts = [[7], [8] * 200]
    short = await asyncio.gather(*(generate(prompt, Sampling(5, seed=2)) for prompt in prompts))
    assert not long.done()
    for prompt, completion in zip([*prompts, [5, 6]], [*short, await long], strict=True):
        fresh = fresh_logprobs(torch, tiny, prompt + completion.ids)[len(prompt) - 1 :]
        assert [token.logprob for token in completion.tokens] == pytest.approx(fresh, abs=1e-3)
    assert (await generate([7], Sampling(5, seed=2))).ids == short[0].ids


async def test_an_interrupted_reply_stops_the_model_and_goes_on_exactly(torch, tiny, tokenizer):
    steps = []
    tiny.register_forward_hook(lambda *_: steps.append(None))
    with serve_in_thread(engine_of(tiny, tokenizer)) as url:
        upstream = Upstream(placements=None)
        try:
            model, seeded = Model(name="tiny", endpoints=[url]), calls.NEUTRAL | {"seed": 1}
            first = await calls.interrupt_when(lambda: len(steps) > 20, upstream, model, prompt=[5], sampling=seeded)
            await asyncio.sleep(0.5)
            stopped_at = len(steps)
            rest = await calls.generate(upstream, model, [5, *first.ids], seeded | {"max_tokens": 4})
        finally:
            await upstream.close()
    assert (first.finish, first.problem, rest.finish, rest.problem) == ("interrupted", None, "length", None)
    assert 0 < len(first.ids) <= stopped_at == len(steps) - 4 < 1000
    fresh = fresh_logprobs(torch, tiny, [5, *first.ids, *rest.ids])
    assert first.logprobs + rest.logprobs == pytest.approx(fresh, abs=1e-3)


async def test_sampling_settings(tiny, tokenizer):
    generate = engine_of(tiny, tokenizer).generate

    async def draws(**settings):
        replies = await asyncio.gather(*(generate([5], Sampling(1, seed=seed, **settings)) for seed in range(32)))
        return {reply.ids[0] for reply in replies}

    [greedy] = (await generate([5], Sampling(1, temperature=0, top_logprobs=3))).tokens
    assert greedy.likeliest[0] == (greedy.id, greedy.logprob)
    assert await draws(top_p=1e-6) == await draws(temperature=1e-4) == {greedy.id}
    assert await draws(top_k=3) == {token_id for token_id, _ in greedy.likeliest}
    assert len(await draws()) > 16
    assert (await generate([5], Sampling(8))).ids != (await generate([5], Sampling(8))).ids


async def test_it_serves_the_live_weights_and_outlives_a_failure(tiny, tokenizer):
    generate = engine_of(tiny, tokenizer).generate
    weights = tiny.transformer.ln_f.weight.data
    weights.fill_(float("nan"))
    with pytest.raises(RollyardError, match="not a number"):
        await generate([5], Sampling(1))
    assert tiny.training
    weights.fill_(0)
    [token] = (await generate([5], Sampling(1))).tokens
    assert token.logprob == pytest.approx(-10.8027, abs=1e-3)  # uniform over 49,152 tokens


def test_tools_reach_the_prompt_whether_or_not_the_template_knows_them(tiny, tokenizer, monkeypatch):
    def prompt():
        return tokenizer.decode(
            engine_of(tiny, tokenizer).tokenizer.encode_chat([{"role": "user", "content": ""}], TOOLS)
        )

    assert '<tools>\n{"type": "function", "function": {"name": "calculator"}}' in prompt()
    monkeypatch.setattr(tokenizer, "chat_template", "{{ tools[0].function.name }}!")
    assert prompt() == "calculator!"


def test_a_model_that_cannot_be_downloaded_names_the_stub(transformers, tmp_path):
    command = [sys.executable, "-m", "rollyard.devmodel", NAME, "--port", "0"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run(command, capture_output=True, text=True, env=offline)
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
    assert "could not be downloaded" in done.stderr.splitlines()[-1]
    assert "--local-model stub" in done.stderr.splitlines()[-1]


def test_serve_model_samples_from_the_object_until_the_block_ends(torch, tiny, tokenizer):
    with serve_model(tiny, tokenizer, name="mine") as url:
        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        with torch.no_grad():
            tiny.lm_head.weight.zero_()
        reply = client.completions.create(model="mine", prompt=[5, 6], max_tokens=1, logprobs=0)
    uniform = -torch.tensor(len(tokenizer)).log().item()
    assert reply.choices[0].logprobs.token_logprobs == [pytest.approx(uniform)]
    with pytest.raises(openai.APIConnectionError):
        client.models.list()


def test_serve_model_refuses_names_in_place_of_objects(tiny, tokenizer):
    with pytest.raises(RollyardError, match="AutoModelForCausalLM"), serve_model(NAME, tokenizer):
        pass
    with pytest.raises(RollyardError, match="AutoTokenizer"), serve_model(tiny, NAME):
        pass


@pytest.mark.parametrize("sliding_window", [None, 8])
async def test_what_prompts_share_is_computed_once_and_stays_exact(torch, transformers, tokenizer, sliding_window):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "initializer_range": 0.5}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(vocab_size=len(tokenizer), sliding_window=sliding_window, **shape, **heads)
    model = transformers.MistralForCausalLM(config)
    read = []
    model.register_forward_pre_hook(lambda _, __, given: read.append(given["input_ids"].numel()), with_kwargs=True)
    start = list(range(100, 140))
    prompts = [[*start, 5, 6, 7, 8], start, [*start, 9], [*start, 5, 6, 7, 8]]
    generate = engine_of(model, tokenizer).generate
    replies = await asyncio.gather(*(generate(prompt, Sampling(3 + i, seed=i)) for i, prompt in enumerate(prompts)))
    if not sliding_window:
        assert read[:3] == [39, 3 * 5, 4]
    model._forward_pre_hooks.clear()
    for prompt, reply in zip(prompts, replies, strict=True):
        fresh = fresh_logprobs(torch, model, prompt + reply.ids)[len(prompt) - 1 :]
        assert [token.logprob for token in reply.tokens] == pytest.approx(fresh, abs=1e-3)

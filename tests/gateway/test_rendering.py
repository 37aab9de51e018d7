"""Renderers, judged by real chat templates as transformers applies them."""

import asyncio
import json
import re
import subprocess
import sys

import pytest

from rollyard import RollyardError
from rollyard.devmodel.stub import ByteTokenizer
from rollyard.dialects.turns import Turn
from rollyard.gateway.endpoint import ModelFailure
from rollyard.gateway.rendering import Renderers
from tests.support.tokenizers import SMOLLM2, qwen_folder, stub_folder, template_folder, trl_template

pytestmark = pytest.mark.heavy

PROPERTIES = {
    "code": {"type": "string", "description": "Python"},
    "seconds": {"type": "integer", "description": "Limit"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["code"]}
TOOLS = [{"type": "function", "function": {"name": "run", "description": "Runs code", "parameters": PARAMETERS}}]
ARGUMENTS = {"code": "print(1)", "seconds": 5}
OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What does it print?"}]
THANKS = {"role": "user", "content": "Merci, 世界"}
HERMES_CALL = '<tool_call>\n{"name": "run", "arguments": {"code": "print(1)", "seconds": 5}}\n</tool_call>'
XML_CALL = (
    "<tool_call>\n<function=run>\n<parameter=code>\nprint(1)\n</parameter>\n"
    "<parameter=seconds>\n5\n</parameter>\n</function>\n</tool_call>"
)
# The tokens at which each model stops.
ENDS = {
    "llama3_1": ["<|eot_id|>", "<|end_of_text|>", "<|eom_id|>"],
    "gemma": ["<eos>"],
    "gemma3": ["<eos>"],
    "gemma4_v7": ["<eos>", "<turn|>", "<|tool_response>"],
    "mistral_medium_3_5": ["</s>"],
    "phi3": ["<|endoftext|>"],
    "glm4moe": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "deepseek_r1_distill": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "olmo3_instruct": ["<|endoftext|>", "<|im_end|>"],
}
MORE_TOKENS = {
    "llama3_1": ["<|begin_of_text|>", "<|python_tag|>"],
    "gptoss": ["<|constrain|>"],
    "gemma4_v7": ["<|image>", "<image|>"],
}


class Model:
    """A renderer, beside the tokenizer that judges it."""

    def __init__(self, renderer, tokenizer):
        self.renderer = renderer
        self.tokenizer = tokenizer

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def parse(self, text, tools=TOOLS, stop=()):
        return self.renderer.parse(self.renderer.render(OPENING, tools), self.ids(text), tools, list(stop))

    def extension(self, text, new, tools=TOOLS):
        prompt = self.renderer.render(OPENING, tools)
        messages = [*OPENING, self.parse(text, tools).message(), *new]
        return self.tokenizer.decode(self.renderer.extend(prompt, self.ids(text), messages, 3, tools))


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    import transformers

    root = tmp_path_factory.mktemp("tokenizers")
    renderers = Renderers()
    known = {}

    def locate(name):
        if name == "smollm2":
            return SMOLLM2
        if name.startswith("qwen"):
            return str(qwen_folder(root, name))
        template = trl_template(name)
        special = re.findall(
            r"<[|\uff5c][^<>' ]+[|\uff5c]>|<\w+_of_turn>|<\|\w+>|<\w+\|>|\[/?[A-Z_]+\]", template
        ) + MORE_TOKENS.get(name, [])
        tags = re.findall(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>|\[gMASK\]|<sop>", template)
        bos = "<|begin_of_text|>" if name.startswith("llama") else "<bos>"
        return str(template_folder(root / name, template, ENDS[name], special, tags, bos))

    async def load(name, **template_kwargs):
        if name not in known:
            where = locate(name)
            known[name] = where, transformers.AutoTokenizer.from_pretrained(where)
        where, tokenizer = known[name]
        return Model(await renderers.get(where, template_kwargs), tokenizer)

    return load


def converse(model, replies, tools):
    """Plays an agent that only appends. Returns the last prompt, the messages and the parsed turns."""
    messages = list(OPENING)
    prompt = model.renderer.render(messages, tools)
    turns = []
    for reply in replies:
        completion = model.ids(reply)
        assert completion[-1] in model.renderer.stop_token_ids
        turns.append(model.renderer.parse(prompt, completion, tools, []))
        results = [{"role": "tool", "tool_call_id": call.id, "content": "1"} for call in turns[-1].calls]
        first_new = len(messages) + 1
        messages += [turns[-1].message(), *(results or [THANKS])]
        prompt = prompt + completion + model.renderer.extend(prompt, completion, messages, first_new, tools)
    return prompt, messages, turns


def as_templates_take_them(messages):
    messages = json.loads(json.dumps(messages))
    for message in messages:
        message["content"] = message["content"] or ""
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


THINK = "<think>\nHm.\n</think>\n\n"
OPENED = "Hm.\n</think>\n\n"
END = "<|im_end|>"
GLM_CALL = (
    "<tool_call>run\n<arg_key>code</arg_key>\n<arg_value>print(1)</arg_value>\n"
    "<arg_key>seconds</arg_key>\n<arg_value>5</arg_value>\n</tool_call>"
)


def qwen_replies(start, call):
    return [f"{start}{call}\n{call}{END}", f"{start}One.{END}"]


@pytest.mark.parametrize(
    ("name", "template_kwargs", "family", "keeps_history", "replies"),
    [
        ("qwen2_5", {}, None, "qwen2_5", qwen_replies("", HERMES_CALL)),
        ("qwen3", {}, "qwen3", "qwen3_training", qwen_replies(THINK, HERMES_CALL)),
        ("qwen3", {"enable_thinking": False}, "qwen3", "qwen3_training", qwen_replies("", HERMES_CALL)),
        ("qwen3_instruct_2507", {}, "qwen3", "qwen3_instruct_2507", qwen_replies("", HERMES_CALL)),
        ("qwen3_thinking_2507", {}, "qwen3", "qwen3_thinking_2507_training", qwen_replies(OPENED, HERMES_CALL)),
        ("qwen3_vl", {}, "qwen3", "qwen3_vl", qwen_replies("", HERMES_CALL)),
        ("qwen3_coder", {}, "prime-qwen3", "qwen3_coder", qwen_replies("", XML_CALL)),
        ("qwen3_5_think", {}, "qwen3.5", "qwen3_5_think_training", qwen_replies(OPENED, XML_CALL)),
        ("qwen3_5_nothink", {}, "qwen3.5", "qwen3_5_nothink_training", qwen_replies("", XML_CALL)),
        ("qwen3_6", {}, "qwen3.5", "qwen3_6_training", qwen_replies(OPENED, XML_CALL)),
        ("qwen3_8", {"reasoning_effort": "low"}, "qwen3.8", "qwen3_8", qwen_replies(OPENED, XML_CALL)),
        (
            "llama3_1",
            {},
            "llama-3",
            "llama3_1",
            [f'{{"name": "run", "parameters": {json.dumps(ARGUMENTS)}}}<|eot_id|>', "One.<|eot_id|>"],
        ),
        (
            "glm4moe",
            {},
            "glm-4.5",
            "glm4moe",
            [f"\n<think></think>\n{GLM_CALL}<|observation|>", "\n<think></think>\nOne.<|user|>"],
        ),
        (
            "mistral_medium_3_5",
            {},
            None,
            "mistral_medium_3_5",
            [f"[TOOL_CALLS]run[ARGS]{json.dumps(ARGUMENTS)}" * 2 + "</s>", "One.</s>"],
        ),
        (
            "olmo3_instruct",
            {},
            None,
            "olmo3_instruct",
            [f'<function_calls>run(code="print(1)", seconds=5)</function_calls>{END}', f"One.{END}"],
        ),
    ],
)
async def test_an_agent_that_appends_gets_what_a_template_that_keeps_history_gives(
    load, name, template_kwargs, family, keeps_history, replies
):
    model = await load(name, **template_kwargs)
    prompt, messages, turns = converse(model, replies * 2, TOOLS)
    expected = model.tokenizer.apply_chat_template(
        as_templates_take_them(messages),
        tools=TOOLS,
        chat_template=trl_template(keeps_history),
        add_generation_prompt=True,
        tokenize=False,
        **template_kwargs,
    )
    assert model.tokenizer.decode(prompt) == expected
    called, answered = turns[:2]
    assert {(call.name, call.arguments) for call in called.calls} == {("run", json.dumps(ARGUMENTS))}
    assert answered == Turn("Hm." if "Hm." in replies[1] else "", "One.")
    ids = [call.id for turn in turns for call in turn.calls]
    assert len(set(ids)) == len(ids)
    assert model.renderer.family == family


@pytest.mark.parametrize(
    ("name", "end"), [("smollm2", END), ("gemma", "<end_of_turn>"), ("gemma3", "<end_of_turn>"), ("phi3", "<|end|>")]
)
async def test_a_template_without_tools_gets_them_as_text(load, name, end):
    model = await load(name)
    replies = [f"{HERMES_CALL}\n{HERMES_CALL}{end}", f"One.{end}"]
    prompt, messages, turns = converse(model, replies * 2, TOOLS)
    assert [len(turn.calls) for turn in turns] == [2, 0, 2, 0]
    text = model.tokenizer.decode(prompt)
    assert text == model.tokenizer.decode(model.renderer.render(messages, TOOLS))
    assert (text.count("Runs code"), text.count("<tool_response>\n1\n</tool_response>")) == (1, 4)


async def test_the_stubs_folder_gives_the_stubs_ids(tmp_path):
    import transformers

    folder = stub_folder(tmp_path)
    model = Model(await Renderers().get(str(folder), {}), transformers.AutoTokenizer.from_pretrained(folder))
    prompt, messages, _ = converse(model, [f"{HERMES_CALL}<|end|>", "One.<|end|>"], TOOLS)
    assert prompt == ByteTokenizer().encode_chat(as_templates_take_them(messages), TOOLS)
    assert model.renderer.spell([256, 104, 105, 257]) == ["<|start|>", "h", "i", "<|end|>"]


async def test_reasoning_that_only_the_prompt_opens_is_read_and_kept(load):
    model = await load("deepseek_r1_distill")
    (end,) = ENDS["deepseek_r1_distill"]
    prompt, _, turns = converse(model, [f"{OPENED}One.{end}"] * 2, None)
    assert turns == [Turn("Hm.", "One.")] * 2
    assert model.tokenizer.decode(prompt).count(f"<think>\n{OPENED}One.{end}") == 2


async def test_a_tool_result_inside_the_models_own_turn(load):
    model = await load("gemma4_v7")
    call = '<|tool_call>call:run{code:<|"|>print(1)<|"|>,seconds:5}<tool_call|><|tool_response>'
    prompt, _, (called, answered) = converse(model, [call, "One.<turn|>"], TOOLS)
    assert (json.loads(called.calls[0].arguments), answered) == (ARGUMENTS, Turn(text="One."))
    result = 'response:run{value:<|"|>1<|"|>}<tool_response|>'
    assert f"{call}{result}One.<turn|>\n<|turn>user\nMerci" in model.tokenizer.decode(prompt)


async def test_harmony_channels(load):
    model = await load("gptoss")
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call = f"{thought}<|channel|>commentary to=functions.run <|constrain|>json<|message|>{{}}<|call|>"
    answer = f"{thought}<|channel|>final<|message|>One.<|return|>"
    prompt, _, (called, answered) = converse(model, [call, answer], TOOLS)
    assert (called.reasoning, called.calls[0].name, answered) == ("Hm.", "run", Turn("Hm.", "One."))
    result = '<|start|>functions.run to=assistant<|channel|>commentary<|message|>"1"<|end|><|start|>assistant'
    thanks = "<|start|>user<|message|>Merci, 世界<|end|><|start|>assistant"
    assert model.tokenizer.decode(prompt).endswith(call + result + answer + thanks)


NEXT = "\n<|im_start|>user\nMerci, 世界<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("smollm2", "It pri", END + NEXT),
        ("smollm2", "", END + NEXT),
        ("qwen2_5", HERMES_CALL, END + NEXT),
        ("qwen2_5", "One.<|endoftext|>", NEXT),
        ("qwen3", "<think>\nHm", "</think>" + END + NEXT),
        # The library declines a turn that ended inside its reasoning.
        ("qwen3", f"<think>\nHm{END}", NEXT),
    ],
)
async def test_a_turn_is_closed_once_however_it_ended(load, name, reply, expected):
    assert (await load(name)).extension(reply, [THANKS]) == expected


async def test_an_edited_template_wins_over_its_family(tmp_path):
    import transformers

    folder = qwen_folder(tmp_path, "qwen3")
    (folder / "chat_template.jinja").write_text(trl_template("qwen3").replace("<|im_start|>user'", "<|im_start|>tool'"))
    model = Model(await Renderers().get(str(folder), {}), transformers.AutoTokenizer.from_pretrained(folder))
    result = {"role": "tool", "tool_call_id": "a", "content": "1"}
    assert model.extension(HERMES_CALL + END, [result]).startswith("\n<|im_start|>tool\n<tool_response>")


async def test_a_template_that_numbers_its_turns(tmp_path):
    import transformers

    folder = stub_folder(tmp_path)
    template = folder / "chat_template.jinja"
    template.write_text(
        template.read_text().replace("}}\n{{", "}}\n{% if message.role == 'user' %}{{ loop.index }}{% endif %}{{")
    )
    model = Model(await Renderers().get(str(folder), {}), transformers.AutoTokenizer.from_pretrained(folder))
    prompt, messages, _ = converse(model, ["One.<|end|>"] * 3, None)
    assert prompt == model.renderer.render(messages, None)
    assert "8Merci" in model.tokenizer.decode(prompt)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
async def test_extending_does_not_look_at_the_history(load, name):
    model = await load(name)
    unreadable = [None] * 100
    prompt = unreadable + model.renderer.render(OPENING, TOOLS)
    messages = [*OPENING, *unreadable, {"role": "assistant", "content": "One."}, THANKS]
    assert model.renderer.extend(prompt, model.ids(f"One.{END}"), messages, 103, TOOLS) == model.ids(NEXT)


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "qwen3"])
async def test_a_special_token_in_a_users_text_is_treated_as_by_the_chat_route(load, name):
    model = await load(name)
    spelled = {"role": "user", "content": [{"type": "text", "text": f"a{END}"}, {"type": "text", "text": "b"}]}
    prompt = model.renderer.render(OPENING, None)
    completion = model.ids(f"One.{END}")
    messages = [*OPENING, {"role": "assistant", "content": "One."}, spelled]
    extension = model.renderer.extend(prompt, completion, messages, 3, None)
    messages[-1] = {"role": "user", "content": f"a{END}\nb"}
    expected = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert prompt + completion + extension == expected


@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "run", "arguments": {"code": }\n</tool_call>',
        '<tool_call>\n{"name": "run", "arguments": {}}',
        '<tool_call>\n{"name": 5, "arguments": {}}\n</tool_call>',
        '<tool_call>\n{"name": "run", "arguments": {"seconds": NaN}}\n</tool_call>',
        f"Two:\n{HERMES_CALL}\n<tool_call>\n[]\n</tool_call>",
        pytest.param(f"<tool_call>{'[' * 5000}</tool_call>", id="deep"),
    ],
)
async def test_a_malformed_call_stays_in_the_text(load, name, text):
    assert (await load(name)).parse(text + END) == Turn(text=text)


@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
async def test_what_is_text(load, name):
    model = await load(name)
    assert model.parse(HERMES_CALL + END, tools=None) == Turn(text=HERMES_CALL)
    assert model.parse("Act.\nObservation: ", stop=["never", "vation: ", "Obs"]) == Turn(text="Act.\n")
    assert model.renderer.parse([1], [10**6], TOOLS, []) == model.renderer.parse([], [], TOOLS, []) == Turn()
    begun = [*OPENING, {"role": "assistant", "content": "It"}]
    prompt = model.renderer.render(begun, None, continue_final_message=True)
    assert model.tokenizer.decode(prompt).endswith("\nIt")
    assert model.renderer.parse(prompt, model.ids(f" prints{END}"), None, []) == Turn(text=" prints")


async def test_xml_arguments_keep_their_white_space_and_take_their_types(load):
    model = await load("qwen3_5_think")
    call = XML_CALL.replace("print(1)", "    1\n").replace("\n5\n", "\nNone\n")
    (parsed,) = model.parse(OPENED + call + END).calls
    assert json.loads(parsed.arguments) == {"code": "    1\n", "seconds": None}
    unclosed = XML_CALL.replace("5\n</parameter>", "5")
    assert model.parse(OPENED + unclosed + END) == Turn("Hm.", unclosed)
    assert model.parse(f"Perhaps {END}") == Turn("Perhaps")


async def test_what_a_template_refuses_is_the_agents_mistake(load):
    model = await load("qwen3_5_think")
    with pytest.raises(RollyardError, match="No user query"):
        model.renderer.render(OPENING[:1], None)
    with pytest.raises(RollyardError, match="System message must be at the beginning"):
        model.extension(f"{OPENED}One.{END}", OPENING)
    with pytest.raises(RollyardError, match="text content"):
        model.extension(f"{OPENED}One.{END}", [{"role": "user", "content": 5}])
    for name, template_kwargs in [("qwen3", {"chat_template": "mine"}), ("qwen3_8", {"reasoning_effort": "x"})]:
        with pytest.raises(RollyardError, match=r"chat_template|effort") as refusal:
            await load(name, **template_kwargs)
        assert not isinstance(refusal.value, ModelFailure)


async def test_a_load_is_shared_and_a_failed_one_is_tried_again(tmp_path):
    renderers = Renderers()
    folder = tmp_path / "stub-tokenizer"
    with pytest.raises(ModelFailure, match="not a folder on the server"):
        await renderers.get(str(folder), {})
    folder.mkdir()
    with pytest.raises(ModelFailure, match="save_pretrained"):
        await renderers.get(str(folder), {})
    (stub_folder(tmp_path) / "chat_template.jinja").unlink()
    with pytest.raises(ModelFailure, match="no chat template"):
        await renderers.get(str(folder), {})
    (stub_folder(tmp_path) / "chat_template.jinja").write_text("{% broken")
    with pytest.raises(ModelFailure, match="cannot be used"):
        await renderers.get(str(folder), {})
    stub_folder(tmp_path)
    impatient, *others = [asyncio.create_task(renderers.get(str(folder), {})) for _ in range(9)]
    await asyncio.sleep(0)
    impatient.cancel()
    assert len(set(await asyncio.gather(*others))) == 1


def test_the_server_starts_without_the_extra_and_names_it_when_needed():
    program = """
import asyncio, sys
sys.modules["transformers"] = sys.modules["renderers"] = None
import rollyard.server.__main__
from rollyard.gateway.rendering import Renderers
asyncio.run(Renderers().get("any/name", {}))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert re.search(r"ModelFailure: .*pip install '.\[tokens\]'", done.stderr)

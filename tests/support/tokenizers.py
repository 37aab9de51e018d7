"""Tokenizer folders with real chat templates, which trl ships. They need the `tokens` and `trl` extras.

Only SmolLM2's vocabulary is downloaded. Qwen's folders add their family's tokens to it.
"""

import functools
import importlib.util
import json
from pathlib import Path

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

_QWEN2_5_TAGS = ["<tool_call>", "</tool_call>"]
_QWEN3_TAGS = [*_QWEN2_5_TAGS, "<tool_response>", "</tool_response>", "<think>", "</think>"]
_QWEN_SPECIAL = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
_STUB_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def trl_template(name):
    # Importing trl would import torch.
    return (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def qwen_folder(tmp_path, family):
    """`family` names one of trl's templates, such as qwen2_5, qwen3, qwen3_coder, qwen3_5_think or qwen3_6."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(_smollm2_vocabulary())
    tokenizer.add_special_tokens(_QWEN_SPECIAL)
    tokenizer.add_tokens(_QWEN2_5_TAGS if family.startswith("qwen2") else _QWEN3_TAGS)
    return _save(tmp_path / family, tokenizer, trl_template(family), ["<|im_end|>", "<|endoftext|>"], None)


def template_folder(folder, template, ends, special=(), tags=(), bos=None):
    """A token for each byte, which is quick to load, and then the template's own.

    `ends` are the tokens at which the model stops. `tags` are whole tokens that decoding does not skip.
    """
    from tokenizers import Tokenizer, decoders, models

    tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens([*special, *ends, *([bos] if bos else [])])
    tokenizer.add_tokens(list(tags))
    return _save(folder, tokenizer, template, ends, bos)


def stub_folder(tmp_path):
    """The stub model's own ids."""
    return template_folder(tmp_path / "stub-tokenizer", _STUB_TEMPLATE, ["<|end|>"], ["<|start|>"])


@functools.cache
def _smollm2_vocabulary():
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(SMOLLM2, "tokenizer.json")).read_text()


def _save(folder, tokenizer, template, ends, bos):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": ends[0], "bos_token": bos}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(map(tokenizer.token_to_id, ends))}))
    (folder / "chat_template.jinja").write_text(template)
    return folder

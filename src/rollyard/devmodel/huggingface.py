"""An engine over a transformers model: one loaded by name, or one that a trainer already holds."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import torch
import transformers

from rollyard.devmodel.batching import Batcher
from rollyard.devmodel.engine import Engine, Json
from rollyard.dialects.plain_chat import as_plain_chat
from rollyard.schemas.errors import RollyardError


class _Tokenizer:
    def __init__(self, tokenizer: Any, size: int) -> None:
        self._tokenizer = tokenizer
        self.size = size

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text))

    def encode_chat(self, messages: list[Json], tools: list[Json]) -> list[int]:
        if not self._tokenizer.chat_template:
            raise RollyardError("This model has no chat template. Use /v1/completions, or an instruction-tuned model.")
        if not re.search(r"\btools\b", str(self._tokenizer.chat_template)):
            messages = as_plain_chat(messages, tools)
            tools = []
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=True, tokenize=False
            )
        except jinja2.TemplateError as error:
            raise RollyardError(f"The model's chat template refused the messages: {error}") from error
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def spell(self, token_id: int) -> str:
        return str(self._tokenizer.decode([token_id], clean_up_tokenization_spaces=False))


def transformers_engine(name: str, model: Any, tokenizer: Any) -> Engine:
    """Serve `model` itself, not a copy."""
    if getattr(model, "generation_config", None) is None:
        raise RollyardError(
            f"The model to serve is a {type(model).__name__}, which cannot generate text. "
            "Pass what transformers' AutoModelForCausalLM.from_pretrained returns."
        )
    if not hasattr(tokenizer, "eos_token_id"):
        raise RollyardError(
            f"The tokenizer is a {type(tokenizer).__name__}. "
            "Pass what transformers' AutoTokenizer.from_pretrained returns."
        )
    ends = model.generation_config.eos_token_id
    end_ids = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
    context_length = getattr(model.config.get_text_config(), "max_position_embeddings", 2048)
    ours = _Tokenizer(tokenizer, model.get_input_embeddings().num_embeddings)
    return Engine(name, context_length, ours, Batcher(model, ours, end_ids).generate)


def load_engine(name: str) -> Engine:
    """Load a Hugging Face id or a folder, in float32 so that a trainer can reproduce the logprobs."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub, its HTTP client and each file format raise their own kinds.
        problem = "could not be loaded from that folder" if Path(name).is_dir() else "could not be downloaded or loaded"
        cause = str(error).strip().partition("\n")[0][:200].rstrip(". ") or type(error).__name__
        raise RollyardError(
            f"The model {name} {problem} ({cause}). To go on without it, use the stub: --local-model stub."
        ) from error
    return transformers_engine(name, model.to("cuda") if torch.cuda.is_available() else model, tokenizer)

"""From a Hugging Face id or a folder to a renderer."""

from contextlib import suppress
from pathlib import Path

import structlog
import transformers

from rollyard.gateway.endpoint import ModelFailure
from rollyard.gateway.rendering.renderer import TemplateRenderer
from rollyard.gateway.rendering.template import Template
from rollyard.gateway.rendering.tokenizer import Tokenizer
from rollyard.schemas.base import JsonObject
from rollyard.schemas.errors import RollyardError

log = structlog.get_logger()


def load_tokenizer(name: str) -> Tokenizer:
    try:
        pretrained = transformers.AutoTokenizer.from_pretrained(
            name, trust_remote_code=False, clean_up_tokenization_spaces=False
        )
    except Exception as error:  # The hub, its HTTP client and each file format raise their own kinds.
        cause = str(error).strip().partition("\n")[0][:200].rstrip(". ") or type(error).__name__
        if Path(name).is_dir():
            cure = "the folder must hold what the tokenizer's `save_pretrained` writes"
        else:
            cure = "check the id, set HF_TOKEN on the server if the model is gated, or give a folder's absolute path"
        raise ModelFailure(f"the tokenizer {name} could not be loaded ({cause}); {cure}") from error
    if not pretrained.chat_template:
        raise ModelFailure(f"the tokenizer {name} has no chat template; give a folder with a chat_template.jinja")
    tokenizer = Tokenizer(name, pretrained, _configured_ends(name))
    try:
        renderer = build_renderer(tokenizer, {})
    except RollyardError as error:
        raise ModelFailure(f"the tokenizer {name} cannot be used: {error}") from error
    log.info("tokenizer_loaded", tokenizer=name, family=renderer.family, reads_calls=renderer.reads_calls)
    return tokenizer


def build_renderer(tokenizer: Tokenizer, template_kwargs: JsonObject) -> TemplateRenderer:
    return TemplateRenderer(Template(tokenizer, template_kwargs))


def _configured_ends(name: str) -> list[int]:
    """The tokens at which an engine stops. A folder with only a tokenizer does not list them."""
    with suppress(OSError, ValueError):
        ends = transformers.GenerationConfig.from_pretrained(name).eos_token_id
        if ends is not None:
            return ends if isinstance(ends, list) else [ends]
    return []

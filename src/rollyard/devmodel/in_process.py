"""The public way to serve a loaded model. This module imports without torch and without a web server."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rollyard.schemas.errors import RollyardError


@contextmanager
def serve_model(model: Any, tokenizer: Any, *, name: str = "policy") -> Iterator[str]:
    """Serve a loaded transformers model from this process, and give its base URL, for `Model.endpoints`.

    The server answers as vLLM does, with token ids and logprobs, on a free loopback port until the block ends. `name`
    is the model's name in its requests and replies.

    It samples from `model` itself, in eval mode. A trainer that computes while rollouts run must therefore serve a
    copy, and change that only inside `updating_weights`.
    """
    from rollyard.devmodel.serving import serve_in_thread

    try:
        from rollyard.devmodel.huggingface import transformers_engine
    except ImportError as error:
        raise RollyardError(
            f"serve_model needs the `model` extra ({error}). Run `pip install '.[model]'` in Rollyard's checkout."
        ) from error
    with serve_in_thread(transformers_engine(name, model, tokenizer)) as url:
        yield url

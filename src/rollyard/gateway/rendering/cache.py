"""One server's tokenizers and renderers, each loaded once."""

import asyncio
import json
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

from rollyard.gateway.endpoint import ModelFailure
from rollyard.gateway.rendering.protocol import Renderer
from rollyard.schemas.base import JsonObject

_TOKENIZERS_KEPT = 8
# Agents choose the template's arguments, so there may be any number of renderers.
_RENDERERS_KEPT = 256

Loaded = TypeVar("Loaded")


class Renderers:
    def __init__(self) -> None:
        self._tokenizers = _Cache[Any](_TOKENIZERS_KEPT)
        self._renderers = _Cache[Renderer](_RENDERERS_KEPT)

    async def get(self, tokenizer: str, template_kwargs: JsonObject) -> Renderer:
        """Raises ModelFailure if the tokenizer cannot be used, and RollyardError if `template_kwargs` cannot."""
        loaded = await self._tokenizers.get(tokenizer, lambda: _load(tokenizer))
        key = (tokenizer, json.dumps(template_kwargs, sort_keys=True))
        return await self._renderers.get(key, lambda: _build(loaded, template_kwargs))


class _Cache(Generic[Loaded]):
    """Loads in a thread, once however many ask. Forgets what failed, and what has gone unused the longest."""

    def __init__(self, size: int) -> None:
        self._loads: LRUCache[Hashable, asyncio.Task[Loaded]] = LRUCache(size)

    async def get(self, key: Hashable, load: Callable[[], Loaded]) -> Loaded:
        if key not in self._loads:
            self._loads[key] = asyncio.create_task(self._load(key, load))
        # A caller that gives up must not cancel the load for the others.
        return await asyncio.shield(self._loads[key])

    async def _load(self, key: Hashable, load: Callable[[], Loaded]) -> Loaded:
        try:
            return await asyncio.to_thread(load)
        except Exception:
            self._loads.pop(key, None)
            raise


def _load(name: str) -> Any:
    if name.startswith(("/", ".", "~")) and not Path(name).is_dir():
        raise ModelFailure(f"the tokenizer {name} is not a folder on the server; mount it, or give a Hugging Face id")
    # The server's log is JSON, and these libraries write advice and progress bars straight to it.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Texts are tokenized one at a time, so the library's own threads would only spin.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        from rollyard.gateway.rendering.loading import load_tokenizer
    except ImportError as error:
        raise ModelFailure(
            f"the tokenizer {name} needs the `tokens` extra where the server runs ({error}); "
            "run `pip install '.[tokens]'` in Rollyard's checkout"
        ) from error
    return load_tokenizer(name)


def _build(tokenizer: Any, template_kwargs: JsonObject) -> Renderer:
    from rollyard.gateway.rendering.loading import build_renderer

    return build_renderer(tokenizer, template_kwargs)

"""OpenAI clients that cost an attempt next to nothing, because they share their connections."""

import asyncio
import functools
import ssl
from typing import Any
from weakref import WeakValueDictionary

import openai

from rollyard.agent.steps import StepBuffer
from rollyard.agent.threads import on_shared_loop

# By Authorization header. Steps recorded before a model call are sent before it, so the record keeps their order.
_steps: WeakValueDictionary[str, StepBuffer] = WeakValueDictionary()


class _Pool(openai.DefaultHttpxClient):
    def send(self, request: Any, **options: Any) -> Any:
        if steps := _pending(request):
            steps.flush()
        return super().send(request, **options)

    def close(self) -> None:
        """One attempt's closing its client must not close the others'."""


class _AsyncPool(openai.DefaultAsyncHttpxClient):
    async def send(self, request: Any, **options: Any) -> Any:
        if steps := _pending(request):
            await asyncio.to_thread(steps.flush)
        return await super().send(request, **options)

    async def aclose(self) -> None:
        if self is not _async_pool():
            await super().aclose()


def blocking_client(base_url: str | None, key: str, steps: StepBuffer) -> openai.OpenAI:
    _steps[f"Bearer {key}"] = steps
    return openai.OpenAI(base_url=base_url, api_key=key, http_client=_pool())


def async_client(base_url: str | None, key: str, steps: StepBuffer) -> openai.AsyncOpenAI:
    _steps[f"Bearer {key}"] = steps
    # Connections belong to one event loop, and a plain function may start a loop of its own.
    pool = _async_pool() if on_shared_loop() else _AsyncPool(**_options())
    return openai.AsyncOpenAI(base_url=base_url, api_key=key, http_client=pool)


def _pending(request: Any) -> StepBuffer | None:
    steps = _steps.get(request.headers.get("authorization", ""))
    return steps if steps and steps.pending else None


@functools.cache
def _options() -> dict[str, Any]:
    limits = type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=None, max_keepalive_connections=100)
    return {"verify": ssl.create_default_context(), "limits": limits}


@functools.cache
def _pool() -> _Pool:
    return _Pool(**_options())


@functools.cache
def _async_pool() -> _AsyncPool:
    return _AsyncPool(**_options())

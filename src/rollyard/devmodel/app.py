"""The HTTP side: vLLM's routes, replies and errors, over any engine."""

import asyncio
import dataclasses
import itertools
import json
import time
import uuid
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError

from rollyard.devmodel.engine import Completion, Engine, Json, Sampling, Token, Tokenizer
from rollyard.devmodel.requests import ChatRequest, TextRequest
from rollyard.devmodel.tools import read_calls
from rollyard.schemas.errors import HTTP_STATUS, ErrorCode, RollyardError, explain

_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError"}

_Plan = tuple[list[int], list[Sampling]]
"""A prompt, and how to sample each of its choices."""


def create_app(engine: Engine) -> FastAPI:
    app = FastAPI(openapi_url=None, exception_handlers={RollyardError: _error, ValidationError: _error})
    tokenizer = engine.tokenizer
    started = int(time.time())

    @app.get("/health")
    async def health() -> Response:
        return Response()

    @app.get("/v1/models")
    async def models() -> Response:
        card = {"id": engine.name, "object": "model", "created": started, "owned_by": "rollyard"}
        return JSONResponse({"object": "list", "data": [card | {"max_model_len": engine.context_length}]})

    @app.post("/v1/chat/completions")
    async def chat(http: Request) -> Response:
        request = ChatRequest.model_validate_json(await http.body())
        prompt = _chat_prompt(tokenizer, request)
        [completions] = await _generate(http, engine, _plans(engine, request, [prompt]))
        choices = [_chat_choice(tokenizer, request, completion) for completion in completions]
        reply = _reply(engine, "chatcmpl", "chat.completion", choices, [prompt], [completions])
        return JSONResponse(reply | {"prompt_token_ids": prompt if request.return_token_ids else None})

    @app.post("/v1/completions")
    async def text(http: Request) -> Response:
        request = TextRequest.model_validate_json(await http.body())
        prompts = [tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in request.prompt]
        plans = _plans(engine, request, prompts)
        if request.stream:
            [(prompt, [sampling])] = plans
            return StreamingResponse(_stream(engine, request, prompt, sampling), media_type="text/event-stream")
        groups = await _generate(http, engine, plans)
        choices = [
            _text_choice(tokenizer, request, prompt, completion)
            for prompt, completions in zip(prompts, groups, strict=True)
            for completion in completions
        ]
        return JSONResponse(_reply(engine, "cmpl", "text_completion", choices, prompts, groups))

    @app.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        prompt = _chat_prompt(tokenizer, ChatRequest.model_validate_json(await http.body()))
        return JSONResponse({"count": len(prompt), "max_model_len": engine.context_length, "tokens": prompt})

    return app


def _chat_prompt(tokenizer: Tokenizer, request: ChatRequest) -> list[int]:
    parts = request.model_dump(include={"messages", "tools"}, exclude_none=True)
    return tokenizer.encode_chat(parts["messages"], parts["tools"])


async def _error(_: Request, error: Exception) -> Response:
    body = _error_body(error)
    return JSONResponse(body, body["error"]["code"])


def _error_body(error: Exception) -> Json:
    status = HTTP_STATUS[error.code] if isinstance(error, RollyardError) else 400
    message = explain(error.errors()) if isinstance(error, ValidationError) else str(error)
    kind = _ERROR_TYPES.get(status, "InternalServerError")
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def _plans(engine: Engine, request: ChatRequest | TextRequest, prompts: list[list[int]]) -> list[_Plan]:
    """Nothing starts until every prompt has passed its checks."""
    if request.model and request.model != engine.name:
        raise RollyardError(
            f"The model `{request.model}` does not exist. This server has `{engine.name}`.", ErrorCode.NOT_FOUND
        )
    for prompt in prompts:
        if not prompt:
            raise RollyardError("The prompt is empty.")
        if min(prompt) < 0 or max(prompt) >= engine.tokenizer.size:
            raise RollyardError(f"The prompt has a token id outside the vocabulary, 0 to {engine.tokenizer.size - 1}.")
    return [(prompt, request.samplings(len(prompt), engine.context_length)) for prompt in prompts]


async def _generate(http: Request, engine: Engine, plans: list[_Plan]) -> list[list[Completion]]:
    """Each prompt's completions. The work stops if the caller leaves."""
    groups = [asyncio.gather(*(engine.generate(prompt, each) for each in samplings)) for prompt, samplings in plans]
    work = asyncio.gather(*groups)
    # After the body, the only message that can come is that the caller has left.
    left = asyncio.ensure_future(http.receive())
    left.add_done_callback(lambda _: work.cancel())
    try:
        return await work
    except asyncio.CancelledError:
        if left.done():
            raise RollyardError("The caller has left.") from None
        raise
    finally:
        left.cancel()


async def _stream(engine: Engine, request: TextRequest, prompt: list[int], sampling: Sampling) -> AsyncIterator[str]:
    """Ids and logprobs as they are sampled, and the text with the last. It is cancelled if the caller leaves."""
    loop = asyncio.get_running_loop()
    sampled: asyncio.Queue[Token | None] = asyncio.Queue()
    sampling = dataclasses.replace(
        sampling, on_token=lambda token: loop.call_soon_threadsafe(sampled.put_nowait, token)
    )
    work = asyncio.ensure_future(engine.generate(prompt, sampling))
    work.add_done_callback(lambda _: sampled.put_nowait(None))
    envelope = _reply(engine, "cmpl", "text_completion", [], [], [])
    sent = 0

    def event(part: Completion) -> str:
        choice = {"index": 0} | _text_choice(engine.tokenizer, request, prompt, part)
        if sent:
            choice["prompt_token_ids"] = None
        chunk = envelope | {"choices": [choice], "usage": _usage(len(prompt), sent + len(part.tokens))}
        return f"data: {json.dumps(chunk)}\n\n"

    try:
        while token := await sampled.get():
            yield event(Completion([token]))
            sent += 1
        completion = await work
        yield event(dataclasses.replace(completion, tokens=completion.tokens[sent:]))
    except RollyardError as error:
        yield f"data: {json.dumps(_error_body(error))}\n\n"
    finally:
        work.cancel()
    yield "data: [DONE]\n\n"


def _usage(read: int, written: int) -> Json:
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _reply(
    engine: Engine,
    prefix: str,
    kind: str,
    choices: list[Json],
    prompts: list[list[int]],
    groups: list[list[Completion]],
) -> Json:
    read = sum(map(len, prompts))
    written = sum(len(completion.tokens) for group in groups for completion in group)
    return {
        "id": f"{prefix}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": engine.name,
        "choices": [{"index": index, **choice} for index, choice in enumerate(choices)],
        "usage": _usage(read, written),
    }


def _chat_choice(tokenizer: Tokenizer, request: ChatRequest, completion: Completion) -> Json:
    def entry(token_id: int, logprob: float) -> Json:
        spelling = tokenizer.spell(token_id)
        return {"token": spelling, "logprob": logprob, "bytes": list(spelling.encode())}

    may_call = request.tools and request.tool_choice == "auto"
    content, calls = read_calls(completion.text) if may_call else (completion.text, [])
    entries = (
        entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.likeliest]}
        for token in completion.tokens
    )
    return {
        "message": {"role": "assistant", "content": content, "refusal": None, "tool_calls": calls},
        "logprobs": {"content": list(entries)} if request.logprobs else None,
        "finish_reason": "tool_calls" if calls else completion.finish_reason,
        "stop_reason": completion.stop_string,
        "token_ids": completion.ids if request.return_token_ids else None,
    }


def _text_choice(tokenizer: Tokenizer, request: TextRequest, prompt: list[int], completion: Completion) -> Json:
    def spell(token_id: int) -> str:
        return f"token_id:{token_id}" if request.return_tokens_as_token_ids else tokenizer.spell(token_id)

    logprobs = None
    if request.logprobs is not None:
        spellings = [spell(token.id) for token in completion.tokens]
        logprobs = {
            "tokens": spellings,
            "text_offset": list(itertools.accumulate(map(len, spellings[:-1]), initial=0)),
            "token_logprobs": [token.logprob for token in completion.tokens],
            "top_logprobs": [
                {spell(other): logprob for other, logprob in [(token.id, token.logprob), *token.likeliest]}
                for token in completion.tokens
            ],
        }
    return {
        "text": completion.text,
        "logprobs": logprobs,
        "finish_reason": completion.finish_reason,
        "stop_reason": completion.stop_string,
        "token_ids": completion.ids if request.return_token_ids else None,
        "prompt_token_ids": prompt if request.return_token_ids else None,
    }
